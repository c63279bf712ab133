"""What the source images teach: the accuracy estimator, and the limits within which it has been tried."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from driftwise.core import Adapter
from driftwise.core.health.estimate import AccuracyEstimator, Answers, answer_copies
from driftwise.core.input.source import Source, SourceData
from driftwise.core.learning.random import Random
from driftwise.core.model.features import find_head, logits_and_features

_SOURCE_IMAGES, _BATCH = 640, 32
_UNUSUAL = 0.005


@dataclass(frozen=True)
class SourceFacts:
    """What decides how far the estimates can be trusted."""

    images: int
    labelled: bool
    accuracy: float
    """The frozen model's, from 0 to 1."""
    commonest: float
    """The share of the source images that get the commonest answer."""
    copies: int
    mistakes: int
    """The frozen model's, on the copies."""
    classes: tuple[int, ...]
    """Those that the source images have."""


class Calibration:
    @torch.no_grad()
    def __init__(self, frozen: Adapter, data: SourceData, progress: Callable[[int, int], None] | None = None) -> None:
        assert frozen.shapes is not None
        source, network = Source(data, frozen.intake, Random(0)), frozen.predictor
        self.head = find_head(network, frozen.shapes)
        rows = source.evenly_spaced(_SOURCE_IMAGES)
        self.originals = Answers.joined(
            [
                Answers.of(*logits_and_features(network, self.head, x, "stored"), labels)
                for x, labels in map(source.load, rows.split(_BATCH))
            ]
        )
        made = answer_copies(network, self.head, source, rows, self.originals.labels, _SOURCE_IMAGES, progress)
        copies = made.answers
        self.estimator = AccuracyEstimator().to(frozen.shapes.device)
        self.estimator.fit(self.originals, made, self.head is not None)

        features = torch.cat([self.originals.features, copies.features])
        self._mean, variance = features.mean(0), features.var(0, correction=0)
        self._spread = (variance + 0.1 * variance.mean() + 1e-12).sqrt()
        self._usual = self._distances(features).quantile(features.new_tensor([_UNUSUAL, 1 - _UNUSUAL]))

        self.facts = SourceFacts(
            images=len(self.originals.right),
            labelled=source.labelled,
            accuracy=float(self.originals.right.float().mean()),
            commonest=float(self.originals.logits.argmax(1).bincount().max() / len(self.originals.right)),
            copies=len(copies.right),
            mistakes=int((~copies.right).sum()),
            classes=tuple(self.originals.labels.unique().tolist()),
        )

    def is_unfamiliar(self, features: Tensor) -> Tensor:
        """Whether each image lies farther from the middle, or nearer to it, than almost any that was calibrated on."""
        distances = self._distances(features)
        return ~((self._usual[0] <= distances) & (distances <= self._usual[1]))

    def is_less_alike(self, adapted: Tensor, frozen: Tensor) -> Tensor:
        """Whether each image's adapted features lie farther from the nearest source images, beyond rounding."""
        if not (source := self.estimator.source).size:
            return frozen.new_zeros(len(frozen), dtype=torch.bool)
        return source.likeness(adapted) < source.likeness(frozen) - 1e-3

    def _distances(self, features: Tensor) -> Tensor:
        return ((features - self._mean) / self._spread).norm(dim=1)
