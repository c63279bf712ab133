"""Watching an adapter without labels."""

import time
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from driftwise.core.learning.losses import per_image
from driftwise.core.model.layers import is_batch_norm, is_norm
from driftwise.core.model.network import Network
from driftwise.core.model.normalization import moments, symmetric_kl
from driftwise.core.state import Buffers, Stored

WINDOW = 200
"""Every value is an average over about this many of the latest images."""
_WATCHED_LAYERS = 4


@dataclass(frozen=True)
class Health:
    """An adapter's condition over the latest few hundred images."""

    drift: float
    """How far the input is from the source: a symmetric KL divergence in the first layers, 0 or more."""
    strength: float
    """How strongly the adapter acts: the share of probability that it moves from the frozen model's answer, 0 to 1."""
    collapse: float
    """The share of confident answers that training has overturned, 0 to 1; so 0 if a method trains nothing."""
    rejected: int
    """Images left out so far for NaN or infinite values."""
    rollbacks: int
    """Times that the guard has gone back to a healthy state."""


class Monitor(nn.Module):
    """Compares an adapter's answers with those of the weights it started from.

    Collapse is not judged by how few classes are predicted, since a healthy model on a long run of one class predicts
    one class. It is judged by disagreement with the untrained weights, which see the same images.
    """

    stored = Stored("untrained", "averages", "referenced", "rollbacks", "reference", "recent")

    def __init__(self, predictor: Network, trains: bool, model: nn.Module) -> None:
        super().__init__()
        self.trains = trains
        self.seconds = 0.0
        """Time spent watching, so that a method's own cost can be told apart."""
        # With the adapter's kind of statistics, so that only training sets the two apart.
        self.untrained = predictor.untrained_twin(model) if trains else Network(model)
        norms = [name for name, layer in self.untrained.model.named_modules() if is_norm(layer)]
        self._watched = norms[: min(_WATCHED_LAYERS, max(len(norms) // 3, 1))]
        self.averages = nn.Buffer(torch.zeros(4))  # moved probability, overturned confidence, confidence, filled share
        self.referenced = nn.Buffer(torch.tensor(0))
        self.rollbacks = nn.Buffer(torch.tensor(0))
        self.reference = Buffers([])
        self.recent = Buffers([])

    @torch.no_grad()
    def allocate(self, example: Tensor) -> None:
        _, seen = self._frozen_pass(example)
        self.recent = Buffers(torch.zeros_like(pair) for pair in seen)
        self.reference = Buffers(torch.zeros_like(pair) for pair in seen)
        layers = [self.untrained.model.get_submodule(name) for name in self._watched]
        stored = [(layer._buffers.get("running_mean"), layer._buffers.get("running_var")) for layer in layers]
        if len(stored) == len(seen) and seen and all(map(is_batch_norm, layers)):
            for reference, (mean, var) in zip(self.reference, stored, strict=True):
                if mean is None or var is None or mean.shape != reference[0].shape:
                    return
                reference.copy_(torch.stack([mean, var + mean.square()]))
            self.referenced.fill_(WINDOW if layers else 0)

    @torch.no_grad()
    def take_reference(self, source_images: list[Tensor]) -> None:
        """Measure drift from these images, which serve better than stored statistics of augmented ones."""
        self.referenced.zero_()
        for x in source_images:
            self._add_to_reference(self._frozen_pass(x)[1], len(x))
        self.referenced.fill_(WINDOW)

    def _add_to_reference(self, seen: list[Tensor], count: int) -> None:
        self.referenced.add_(count)
        for reference, pair in zip(self.reference, seen, strict=True):
            reference.lerp_(pair, count / int(self.referenced))

    def _frozen_pass(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The frozen model's logits, and the first two moments of the input and of each watched layer's input."""
        seen: dict[nn.Module | None, Tensor] = {}

        def note(layer: nn.Module | None, inputs: tuple[Tensor, ...]) -> None:
            value = inputs[0]
            if isinstance(layer, nn.LayerNorm) and value.shape[-1:] == layer.normalized_shape:
                value = value.reshape(-1, value.shape[-1])
            mean, var = moments(value)
            seen.setdefault(layer, torch.stack([mean, var + mean.square()]))

        with ExitStack() as hooks:
            for name in self._watched:
                hooks.enter_context(self.untrained.model.get_submodule(name).register_forward_pre_hook(note))
            logits = self.untrained(x, "stored")
        if not seen:
            note(None, (x,))
        return logits, list(seen.values())

    @torch.no_grad()
    def observe(self, x: Tensor, logits: Tensor) -> None:
        # Reading a value waits for the device, so the step's own work is not counted here.
        unreferenced, start = int(self.referenced) < WINDOW, time.perf_counter()
        frozen, seen = self._frozen_pass(x)
        if unreferenced:
            # With neither source data nor stored statistics, drift is measured from the stream's start.
            self._add_to_reference(seen, len(x))
        moved = 0.5 * (logits.softmax(-1) - frozen.softmax(-1)).abs().sum(-1).nan_to_num(2.0)
        untrained = self.untrained(x) if self.trains else logits
        confidence, expected = untrained.softmax(-1).nan_to_num(1.0).max(-1)
        answer = logits.argmax(-1)
        overturned = ((answer != expected) & (answer != frozen.argmax(-1))) | ~logits.isfinite().all(-1)
        # Useful training overturns doubtful answers; the power leaves those out without a model-specific threshold.
        weight = confidence**8
        now = [per_image(values).mean() for values in (moved, weight * overturned, weight, torch.ones_like(weight))]
        rate = 1 - (1 - 2 / WINDOW) ** len(x)
        self.averages.lerp_(torch.stack(now).to(self.averages.dtype), rate)
        for recent, pair in zip(self.recent, seen, strict=True):
            recent.lerp_(pair, rate)
        self.averages.tolist()
        self.seconds += time.perf_counter() - start

    @property
    def collapse(self) -> float:
        _, overturned, confidence, filled = self.averages.tolist()
        # Scaled by how full the window is, so that a few first images cannot raise an alarm.
        return overturned / confidence * filled if confidence else 0.0

    def note_rollback(self) -> None:
        self.rollbacks.add_(1)
        self.averages[1] = 0

    def health(self, rejected: int) -> Health:
        moved, _, _, filled = self.averages.tolist()
        distances = [
            float(symmetric_kl(*_gaussian(recent / filled), *_gaussian(reference), eps=1e-5))
            for recent, reference in zip(self.recent, self.reference, strict=True)
            if filled
        ]
        drift = max(sum(distances) / len(distances), 0.0) if distances else 0.0
        return Health(drift, moved / filled if filled else 0.0, self.collapse, rejected, int(self.rollbacks))


def _gaussian(pair: Tensor) -> tuple[Tensor, Tensor]:
    return pair[0], (pair[1] - pair[0].square()).clamp(min=0)
