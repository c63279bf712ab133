"""Finding out where a model lives, and what it takes and gives."""

import warnings
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from driftwise.core.input.intake import shape_remedy
from driftwise.core.model.network import Network
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.tasks import MultiLabel, classification
from driftwise.tasks.outputs import logits_of


@dataclass(frozen=True)
class Shapes:
    """The sizes that are known only once an image has gone through the model."""

    input: tuple[int, ...]
    """One image's shape."""
    outputs: int
    """The model's logits for an image."""
    classes: int
    """What softmax runs over: 2 for a one-logit or multi-label head."""
    features: int
    """0 unless the method sets `uses_features`."""
    dtype: torch.dtype
    device: torch.device

    def zeros(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        """New state, of the adapter's type and on its device."""
        return torch.zeros(size, dtype=dtype or self.dtype, device=self.device)

    def as_model_logits(self, logits: Tensor) -> Tensor:
        """Undo a network's widening of each yes-or-no logit to two."""
        return logits if logits.shape[1:] == (self.outputs,) else MultiLabel().answer(logits.view(len(logits), -1, 2))

    @classmethod
    def unknown(cls, network: Network, empty: Tensor) -> Self:
        """For an empty batch that comes first of all."""
        outputs = probe(network, empty, False).outputs if empty.ndim > 1 and all(empty.shape[1:]) else 0
        return cls(tuple(empty.shape[1:]), outputs, outputs, 0, empty.dtype, empty.device)


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and type of the model's largest weight."""
    if not isinstance(model, nn.Module):
        raise DriftwiseError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise DriftwiseError("The model has lazy layers without weights. Load its weights, or run it once, first.")
    weights = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
    if not weights:
        raise DriftwiseError("The model has no floating-point weights. Pass a trained model that is not quantised.")
    if len({weight.device for weight in weights}) > 1:
        raise DriftwiseError("The model is spread over several devices. Move it to one with model.to(device).")
    largest = max(weights, key=Tensor.numel)
    return largest.device, largest.dtype


@torch.no_grad()
def probe(network: Network, x: Tensor, features: bool) -> Shapes:
    """Run the unadapted model on images of the size of `x`, which changes no state."""
    example = x.new_zeros(2, *x.shape[1:])

    def note_change(_: nn.Module, inputs: tuple[Tensor, ...], output: object) -> None:
        # A model that normalises in place would spoil the batch for the next network, and for the caller.
        network.running.changes_input |= bool(inputs[0].ne(0.5).any())

    try:
        with network.model.register_forward_hook(note_change):
            output = network.output(example + 0.5, "stored")
    except DriftwiseError:
        raise
    except (RuntimeError, ValueError, AssertionError, IndexError, TypeError) as error:
        if network.running.channels_last:
            # Models that call view() on their activations need the usual layout.
            network.running.channels_last = False
            return probe(network, x, features)
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise DriftwiseError(f"The model fails on shape {tuple(x.shape)} ({cause}). {shape_remedy(x)}") from error
    task = network.running.task or classification(output)
    logits = logits_of(output).to(x.dtype)
    if len(logits) != len(example):
        raise DriftwiseError(f"The model does not give one row of logits an image. {shape_remedy(x)}")
    if logits.shape[1] > 1 and (logits >= 0).all() and torch.allclose(logits.sum(1), logits.new_ones(2), atol=1e-5):
        message = "The model seems to return probabilities. Adaptation needs logits: leave out the final softmax."
        warnings.warn(message, DriftwiseWarning, stacklevel=2)
    network.running.task = task
    outputs, classes = logits.shape[1], task.logits(output).shape[-1]
    width = network.with_features(example, "stored")[0].shape[1] if features else 0
    return Shapes(tuple(x.shape[1:]), outputs, classes, width, x.dtype, x.device)
