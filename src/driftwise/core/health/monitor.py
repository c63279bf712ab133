"""Watching an adapter without labels."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from driftwise.core.health.blackout import Blackout
from driftwise.core.health.harm import Harm
from driftwise.core.learning.losses import per_image
from driftwise.core.model.layers import is_batch_norm, is_norm
from driftwise.core.model.network import Network
from driftwise.core.model.normalization import moments, symmetric_kl
from driftwise.core.state import Buffers, Stored
from driftwise.tasks import Task

WINDOW = 200
"""Every value is an average over about this many of the latest images."""
_WATCHED_LAYERS = 4
# Below this `strength`, a method hardly changes an answer.
_STEADY_BELOW = 0.02
COLLAPSED_ABOVE = 0.25

Status = Literal["steady", "adapting", "holding back", "doing harm", "input unusable"]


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
    status: Status = "steady"
    """steady: there is nothing to correct. adapting: a correction is in use. holding back: one was found not to help,
    so the answers are the frozen model's. doing harm: the method seems worse than the frozen model, and no guard stops
    it. input unusable: the latest frames were blank, stuck, not finite or plain noise."""
    estimated_accuracy: float | None = None
    """Of the adapter's answers, in %. None without source data."""


class Monitor(nn.Module):
    """Compares an adapter's answers with those of the weights it started from.

    Collapse is not judged by how few classes are predicted, since a healthy model on a long run of one class predicts
    one class. It is judged by disagreement with the untrained weights, which see the same images.
    """

    stored = Stored(
        "untrained", "averages", "referenced", "rollbacks", "reference", "recent", "harm", "blackout", "unusable"
    )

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
        self.harm, self.blackout = Harm(), Blackout()
        self.unusable = nn.Buffer(torch.tensor(False))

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

    @contextmanager
    def watching(self, network: Network, x: Tensor) -> Iterator[list[Tensor]]:
        """Around a frozen pass over `x`. The list then has the first two moments of each watched layer's input."""
        seen: dict[str, Tensor] = {}

        def note(name: str, layer: nn.Module | None, inputs: tuple[Tensor, ...]) -> None:
            value = inputs[0]
            if isinstance(layer, nn.LayerNorm) and value.shape[-1:] == layer.normalized_shape:
                value = value.reshape(-1, value.shape[-1])
            mean, var = moments(value)
            seen.setdefault(name, torch.stack([mean, var + mean.square()]))

        found: list[Tensor] = []
        with ExitStack() as hooks:
            for name in self._watched:
                hooks.enter_context(network.model.get_submodule(name).register_forward_pre_hook(partial(note, name)))
            yield found
        if not seen:
            note("input", None, (x,))
        found += seen.values()

    def _frozen_pass(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        with self.watching(self.untrained, x) as seen:
            logits = self.untrained(x, "stored")
        return logits, seen

    @property
    def has_reference(self) -> bool:
        return int(self.referenced) >= WINDOW

    @torch.no_grad()
    def observe(self, task: Task, x: Tensor, logits: Tensor) -> Tensor:
        """Compare the adapter's logits with those of a frozen pass, which are returned."""
        # Reading a value waits for the device, so the step's own work is not counted here.
        referenced, start = self.has_reference, time.perf_counter()
        frozen, seen = self._frozen_pass(x)
        if not referenced:
            # With neither source data nor stored statistics, drift is measured from the stream's start.
            self._add_to_reference(seen, len(x))
        self.compare(
            task, logits, frozen, seen, 1 - (1 - 2 / WINDOW) ** len(x), self.untrained(x) if self.trains else None
        )
        self.harm.observe(task, logits, frozen)
        self.averages.tolist()
        self.seconds += time.perf_counter() - start
        return frozen

    def compare(
        self,
        task: Task,
        logits: Tensor,
        frozen: Tensor,
        seen: Sequence[Tensor],
        rate: Tensor | float,
        untrained: Tensor | None = None,
    ) -> None:
        """Take in one batch with the share `rate`. A method that makes frozen passes of its own calls this itself."""
        confidence, expected = (logits if untrained is None else untrained).softmax(-1).nan_to_num(1.0).max(-1)
        answer = logits.argmax(-1)
        overturned = ((answer != expected) & (answer != frozen.argmax(-1))) | ~logits.isfinite().all(-1)
        # Useful training overturns doubtful answers; the power leaves those out without a model-specific threshold.
        weight = confidence**8
        moved = task.disagreement(logits, frozen).nan_to_num(1.0)
        now = [
            moved.mean(),
            *(per_image(values).mean() for values in (weight * overturned, weight)),
            moved.new_ones(()),
        ]
        self.averages.lerp_(torch.stack(now).to(self.averages.dtype), torch.as_tensor(rate).to(self.averages))
        for recent, pair in zip(self.recent, seen, strict=True):
            recent.lerp_(pair, torch.as_tensor(rate).to(recent))

    @property
    def collapse(self) -> float:
        _, overturned, confidence, filled = self.averages.tolist()
        # Scaled by how full the window is, so that a few first images cannot raise an alarm.
        return overturned / confidence * filled if confidence else 0.0

    def note_rollback(self) -> None:
        self.rollbacks.add_(1)
        self.averages[1] = 0

    def health(self, rejected: int, own_status: Status | None, guarded: bool) -> Health:
        moved, _, _, filled = self.averages.tolist()
        distances = [
            float(symmetric_kl(*_gaussian(recent / filled), *_gaussian(reference), eps=1e-5))
            for recent, reference in zip(self.recent, self.reference, strict=True)
            if filled
        ]
        drift = max(sum(distances) / len(distances), 0.0) if distances else 0.0
        strength = moved / filled if filled else 0.0
        status = "input unusable" if self.unusable else own_status or self._status(strength, guarded)
        return Health(drift, strength, self.collapse, rejected, int(self.rollbacks), status)

    def _status(self, strength: float, guarded: bool) -> Status:
        if self.harm.found:
            return "holding back" if guarded else "doing harm"
        if self.collapse > COLLAPSED_ABOVE:
            return "doing harm"
        return "steady" if strength < _STEADY_BELOW else "adapting"


def _gaussian(pair: Tensor) -> tuple[Tensor, Tensor]:
    return pair[0], (pair[1] - pair[0].square()).clamp(min=0)
