"""Finding out where a model lives, and what it takes and gives."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from driftwise.core.input.intake import shape_remedy
from driftwise.core.model.activation import with_activation
from driftwise.core.model.black_box import BlackBox
from driftwise.core.model.fidelity import UsersModel, expect_same_output, find_caches, watched_pass
from driftwise.core.model.network import Network
from driftwise.errors import DriftwiseError, DriftwiseWarning, UnfitSize
from driftwise.tasks import Detection, MultiLabel, nested
from driftwise.tasks.score_choice import choice_note


@dataclass(frozen=True)
class Shapes:
    """The sizes that are known only once an image has gone through the model."""

    input: tuple[int, ...]
    """One image's shape."""
    outputs: int
    """The model's logits for an image, or for one of its pixels or boxes."""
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
    def unknown(cls, network: Network, empty: Tensor, users: UsersModel | None = None) -> Self:
        """For an empty batch that comes first of all."""
        outputs = probe(network, empty, False, users).outputs if empty.ndim > 1 and all(empty.shape[1:]) else 0
        return cls(tuple(empty.shape[1:]), outputs, outputs, 0, empty.dtype, empty.device)


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and type of the model's largest weight."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise DriftwiseError("The model has lazy layers without weights. Load its weights, or run it once, first.")
    weights = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
    if not weights:
        raise DriftwiseError(
            "The model has no floating-point weights. If it is quantised, pass it as a function: lambda x: model(x)."
        )
    if len({weight.device for weight in weights}) > 1:
        raise DriftwiseError("The model is spread over several devices. Move it to one with model.to(device).")
    largest = max(weights, key=Tensor.numel)
    return largest.device, largest.dtype


@torch.no_grad()
def probe(network: Network, x: Tensor, features: bool, users: UsersModel | None = None) -> Shapes:
    """Run the unadapted model on images of the size of `x`, which changes no state.

    The first time, this also settles the task, and checks the copy against the user's model.
    """
    running, users = network.running, users or UsersModel()
    grey = x.new_full((2, *x.shape[1:]), 0.5)
    output = _tried(network, x, grey, users)
    task = running.task or running.expected.task(network.model, grey, output)
    scores = task.scores(output)
    if len(scores) != len(grey):
        raise DriftwiseError(f"The model does not give one row of logits an image. {shape_remedy(x)}")
    if running.task is None:
        # Not a flat image, on which a wrong copy could agree by chance.
        pattern = 0.5 + 0.25 * torch.arange(grey.numel(), device=x.device).sin().view_as(grey).to(x.dtype)
        expect_same_output(network, users, pattern)
        running.caches = find_caches(network, pattern)
        if isinstance(network.model, BlackBox) and not task.dense and getattr(output, "ndim", None) != 2:
            task = replace(task, carries_more=True)
        if task.place is not None and running.expected.choice is None and not isinstance(task, Detection):
            warnings.warn(choice_note(output, task.place, task.carries_more), DriftwiseWarning, stacklevel=2)
        elif len(nested.tensors(output)) > 1 and not task.carries_more and running.expected.choice is None:
            message = "The model has several outputs. The answer holds its logits, and leaves the others out."
            warnings.warn(message, DriftwiseWarning, stacklevel=2)
        running.task = task = with_activation(task, network, grey, output)
    width = network.with_features(grey, "stored")[0].shape[1] if features else 0
    return Shapes(tuple(x.shape[1:]), scores.shape[-1], task.logits(output).shape[-1], width, x.dtype, x.device)


def _tried(network: Network, x: Tensor, grey: Tensor, users: UsersModel) -> Any:
    running = network.running

    def note_change(_: nn.Module, inputs: tuple[Tensor, ...], output: object) -> None:
        # A model that normalises in place would spoil the batch for the next network, and for the caller.
        running.changes_input |= bool(inputs[0].ne(0.5).any())

    def note_use(name: str, *_: Any) -> None:
        network.layers_in_use.add(name)

    try:
        with ExitStack() as hooks:
            hooks.enter_context(network.model.register_forward_hook(note_change))
            if running.task is not None:
                return network.output(grey.clone(), "stored")
            for name in network.patched_layers:
                layer = network.model.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(note_use, name)))
            return watched_pass(network, users, grey.clone())
    except DriftwiseError:
        raise
    except (RuntimeError, ValueError, AssertionError, IndexError, TypeError) as error:
        if running.channels_last:
            # Models that call view() on their activations need the usual layout.
            running.channels_last = False
            return _tried(network, x, grey, users)
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise UnfitSize(f"The model fails on shape {tuple(x.shape)} ({cause}). {shape_remedy(x)}") from error
