"""Watching an adapter without labels."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from driftwise.core.health.estimate import AccuracyEstimator, Answers, answer_copies
from driftwise.core.health.harm import Harm
from driftwise.core.input.source import Source
from driftwise.core.learning.losses import per_image
from driftwise.core.model.features import find_head, logits_and_features
from driftwise.core.model.layers import is_batch_norm, is_norm
from driftwise.core.model.network import Network
from driftwise.core.model.normalization import moments, symmetric_kl
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Buffers, Stored
from driftwise.core.step import Step
from driftwise.tasks import SingleLabel, Task

WINDOW = 200
"""Every value is an average over about this many of the latest images."""
_WATCHED_LAYERS = 4
# Below this `strength`, a method hardly changes an answer.
_STEADY_BELOW = 0.02
COLLAPSED_ABOVE = 0.25
_SOURCE_IMAGES, _DENSE_SOURCE_IMAGES = 256, 16
# The share of the window that 20 images fill. An estimate from fewer would set off alerts by chance.
_FILLED_FOR_ESTIMATE = 0.18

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
    """Of the adapter's answers, in %. It needs a single-label classifier and source data, and is None for a stream's
    first 20 images and while the input is unusable. It leaves out what taught labels add."""
    accuracy_drop: float | None = None
    """By how many points that lies below the same estimate for the source images. It is the number to alert on."""


class Monitor(nn.Module):
    """Compares an adapter's answers with those of the weights it started from.

    Collapse is not judged by how few classes are predicted, since a healthy model on a long run of one class predicts
    one class. It is judged by disagreement with the untrained weights, which see the same images.
    """

    stored = Stored(
        *("untrained", "averages", "referenced", "rollbacks", "reference", "recent", "harm", "unusable"),
        *("estimator", "accuracy"),
    )

    def __init__(self, predictor: Network, trains: bool, model: nn.Module) -> None:
        super().__init__()
        self.trains = trains
        self.seconds = 0.0
        """Time spent watching, so that a method's own cost can be told apart."""
        # With the adapter's kind of statistics, so that only training sets the two apart.
        self.untrained = predictor.untrained_twin(model) if trains else Network(model)
        self._predictor = (predictor,)
        self._head: str | None = None
        norms = [name for name, layer in self.untrained.model.named_modules() if is_norm(layer)]
        self._watched = norms[: min(_WATCHED_LAYERS, max(len(norms) // 3, 1))]
        self.averages = nn.Buffer(torch.zeros(4))  # moved probability, overturned confidence, confidence, filled share
        self.referenced = nn.Buffer(torch.tensor(0))
        self.rollbacks = nn.Buffer(torch.tensor(0))
        self.reference = Buffers([])
        self.recent = Buffers([])
        self.harm = Harm()
        self.unusable = nn.Buffer(torch.tensor(False))
        self.estimator = AccuracyEstimator()
        self.accuracy = nn.Buffer(torch.zeros(2))  # estimate, filled share

    @torch.no_grad()
    def allocate(self, shapes: Shapes, has_source: bool) -> None:
        self._head = find_head(self.untrained, shapes) if has_source else None
        *_, seen = self._frozen_pass(shapes.zeros(2, *shapes.input))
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
    def learn_source(self, source: Source) -> None:
        """Calibrate the estimate of accuracy, and measure drift from these images, which serve better than stored
        statistics of augmented ones. No random draw is used, so a monitor does not change what the method does."""
        most, at_once = (_DENSE_SOURCE_IMAGES, 1) if source.task.dense else (_SOURCE_IMAGES, 32)
        rows, originals = source.evenly_spaced(most), []
        self.referenced.zero_()
        for part in rows.split(at_once):
            x, labels = source.load(part)
            logits, features, seen = self._frozen_pass(x)
            self._add_to_reference(seen, len(x))
            if isinstance(source.task, SingleLabel):
                originals.append(Answers.of(logits, features, labels))
        self.referenced.fill_(WINDOW)
        if originals:
            known = Answers.joined(originals)
            copies = answer_copies(self.untrained, self._head, source, rows, known.labels, most)
            self.estimator.fit(known, copies, self._head is not None)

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

    def _frozen_pass(self, x: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        with self.watching(self.untrained, x) as seen:
            logits, features = logits_and_features(self.untrained, self._head, x, "stored")
        return logits, features, seen

    @property
    def has_reference(self) -> bool:
        return int(self.referenced) >= WINDOW

    @torch.no_grad()
    def read(self, task: Task, x: Tensor, step: Step) -> None:
        """Take in the step of a method that makes frozen passes of its own."""
        if not self.has_reference:
            self.observe(task, x, step.logits)
            return
        if frozen := step.frozen:
            self._compare(task, frozen.adapted, frozen.logits, frozen.moments, frozen.share)
        if (block := step.block) and self.estimator.is_fitted:
            right = self.estimator(block.logits, block.features, block.answers.argmax(1), block.context)
            self._estimate(right[block.usable > 0])

    @torch.no_grad()
    def observe(self, task: Task, x: Tensor, logits: Tensor, guarded: bool = False) -> Tensor:
        """Compare the adapter's logits with those of a frozen pass, which are returned."""
        # Reading a value waits for the device, so the step's own work is not counted here.
        referenced, start = self.has_reference, time.perf_counter()
        frozen, features, seen = self._frozen_pass(x)
        if not referenced:
            # With neither source data nor stored statistics, drift is measured from the stream's start.
            self._add_to_reference(seen, len(x))
        untrained = logits_and_features(self.untrained, self._head, x) if self.trains else None
        self._compare(task, logits, frozen, seen, _rate(len(x)), untrained and untrained[0])
        self.harm.observe(task, logits, frozen)
        if self.estimator.is_fitted:
            (predictor,), holds_back = self._predictor, guarded and bool(self.harm.found)
            if holds_back or not (untrained or predictor.norms):
                judge = frozen, features
            else:
                # Training makes a model sure of its own answers, so weights that it has not touched judge them.
                judge = untrained or self._pass_again(predictor, x)
            self._estimate(self.estimator(*judge, (frozen if holds_back else logits).argmax(1)))
        self.averages.tolist()
        self.seconds += time.perf_counter() - start
        return frozen

    def _pass_again(self, predictor: Network, x: Tensor) -> tuple[Tensor, Tensor]:
        """With the statistics that the step used, which a running average would lag behind. It leaves no trace."""
        kept = [(buffer, buffer.clone()) for buffer in predictor.norms.buffers()]
        output = logits_and_features(predictor, self._head, x, "aside")
        for buffer, before in kept:
            buffer.copy_(before)
        return output

    def _estimate(self, right: Tensor) -> None:
        self.accuracy.lerp_(torch.stack([right.mean(), right.new_ones(())]).to(self.accuracy), _rate(len(right)))

    def _compare(
        self,
        task: Task,
        logits: Tensor,
        frozen: Tensor,
        seen: Sequence[Tensor],
        rate: Tensor | float,
        untrained: Tensor | None = None,
    ) -> None:
        """Take in one batch with the share `rate`."""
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
        right, filled = self.accuracy.tolist()
        accuracy = 100 * right / filled if filled > _FILLED_FOR_ESTIMATE and not self.unusable else None
        at_source = 100 * float(self.estimator.at_source)
        drop = at_source - accuracy if at_source and accuracy is not None else None
        return Health(drift, strength, self.collapse, rejected, int(self.rollbacks), status, accuracy, drop)

    def _status(self, strength: float, guarded: bool) -> Status:
        if self.harm.found:
            return "holding back" if guarded else "doing harm"
        if self.collapse > COLLAPSED_ABOVE:
            return "doing harm"
        return "steady" if strength < _STEADY_BELOW else "adapting"


def _rate(images: int) -> float:
    return 1 - (1 - 2 / WINDOW) ** images


def _gaussian(pair: Tensor) -> tuple[Tensor, Tensor]:
    return pair[0], (pair[1] - pair[0].square()).clamp(min=0)
