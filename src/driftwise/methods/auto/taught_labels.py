"""Learning from a few labelled images: a Gaussian process on the features predicts how the answers err."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.state import Stored
from driftwise.methods.auto.stage import Setting, SourceSummary, Stage, ramp

MOST_LABELS = 256
"""The latest are kept."""
_WIDTH, _RECENT, _NEIGHBOURS = 256, 256, 5
"""Features are folded into the first many numbers. An answer is averaged with its neighbours among recent images."""
_TEMPERATURE = 0.75
"""At most, in standard deviations of the logits. Under a shift, a model is far too sure of itself."""
_NOISE = 0.3
"""The variance of a label, against about 2 of the kernel."""
_LEAST_PROBABILITY = 0.02
_TRUST, _TRUST_PER_ERROR, _MOST_TRUST = 1.0, 0.4, 1.25
"""The correction's weight under a shift, and what each standard error of its gain on the labels adds to that."""
_SHIFT = 0.1, 0.2
"""How far the mean feature must have moved, in the source's standard deviations, for any of that weight and for all.
On images like the source's, the head has learnt from far more labels, and these few must prove their gain."""
_HALF_TRUSTED = 6
"""Labels. Fewer mostly show which classes happened to be drawn."""
_ANSWERED_RIGHT = 0.1, 0.25
"""The share of the labelled images that the stream must have answered rightly, for any trust and for all. Labels only
of mistakes would teach that every answer is wrong."""


class TaughtLabels(Stage):
    """Its tensors are empty until the first label, so that a stream without any pays nothing for them."""

    name, title = "taught", "taught labels"
    export_note = "What auto was taught is left out. `driftwise export --adaptive` keeps it."
    _OF_LABELS = ("points", "logits", "labels", "were_right", "conditions")
    stored = Stored(
        *("acts", *_OF_LABELS, "recent_points", "recent_logits"),
        *("weights", "centre", "coefficients", "temperature", "trust"),
        constant=("source_centre",),
    )

    @staticmethod
    def suits(setting: Setting) -> bool:
        return not setting.dense and len(setting.answer) == 1

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)

        def empty() -> Tensor:
            return nn.Buffer(setting.shapes.zeros(0))

        self.points, self.logits, self.labels, self.were_right, self.conditions = (empty() for _ in self._OF_LABELS)
        self.recent_points, self.recent_logits = empty(), empty()
        self.weights, self.centre, self.coefficients, self.temperature, self.trust = (empty() for _ in range(5))
        self.source_centre: Tensor = empty()

    def calibrate(self, source: SourceSummary) -> None:
        self.source_centre = _folded(source.features).mean(0)

    @property
    def count(self) -> int:
        return len(self.labels)

    @property
    def has_only_mistakes(self) -> bool:
        return self.count > 2 * _HALF_TRUSTED and float(self.were_right.mean()) <= _ANSWERED_RIGHT[0]

    def add(self, logits: Tensor, features: Tensor, labels: Tensor, conditions: Tensor, weights: Tensor) -> None:
        """`weights` say how far each earlier label fits the stream's condition. Call `fit` afterwards."""
        points = _folded(features)
        if not self.count:
            self.recent_points.data = points.new_zeros(_RECENT, points.shape[1])
            self.recent_logits.data = logits.new_zeros(_RECENT, logits.shape[1])
        answers = self._moved(logits, points, weights) if self.count else logits
        rows = points, logits, labels, answers.argmax(1) == labels, conditions
        for name, new in zip(self._OF_LABELS, rows, strict=True):
            held = getattr(self, name)
            held.data = torch.cat([held, new.to(held)])[-MOST_LABELS:].clone()

    def fit(self, weights: Tensor) -> None:
        self.weights.data = weights = weights.clamp(min=1e-4)
        seen = self.recent_points.abs().amax(1).sign()
        images = seen.sum() + weights.sum()
        self.centre.data = (self.recent_points.sum(0) + weights @ self.points) / images
        self.temperature.data = self._calibrated_temperature()[None]
        before = (self.logits / self.temperature).softmax(1)
        truth = F.one_hot(self.labels.long(), before.shape[1]).to(before)
        kernel = self._kernel(self.points, before)
        noise = _NOISE / weights / _credibility(kernel + (_NOISE / weights).diag(), before, truth)
        factor = torch.linalg.cholesky(kernel + noise.diag())
        self.coefficients.data = torch.cholesky_solve(truth - before, factor).contiguous()
        # What the earlier labels alone say of each image, so that each label judges before it teaches.
        after = truth - factor.diag()[:, None] * torch.linalg.solve_triangular(factor, truth - before, upper=False)
        likeness, rows = self._neighbours(self.points, without_same=True)
        after = after + ((self.recent_logits / self.temperature).softmax(1)[rows] * likeness).sum(1)
        after = after / (1 + likeness.sum(1))
        gains = weights * (_margin(after, truth) - _margin(before, truth))
        errors, count = gains.sum() / (gains.square().sum() + _NOISE).sqrt(), weights.sum()
        is_sample = ramp((weights @ self.were_right - 0.5) / count, *_ANSWERED_RIGHT)
        is_many = count.square() / (count.square() + _HALF_TRUSTED**2)
        trust = _TRUST * self._is_shifted(images) + _TRUST_PER_ERROR * errors
        self.trust.data = (trust.clamp(0, _MOST_TRUST) * is_many * is_sample)[None]
        self.acts.copy_(self.trust[0] > 0)

    def forward(self, logits: Tensor, features: Tensor, usable: Tensor, weights: Tensor) -> Tensor:
        points = _folded(features)
        moved = self._moved(logits, points, weights)
        self.recent_points.copy_(torch.cat([self.recent_points, points * usable[:, None]])[-_RECENT:])
        self.recent_logits.copy_(torch.cat([self.recent_logits, logits])[-_RECENT:])
        return torch.where(usable[:, None] > 0, moved, logits)

    def _moved(self, logits: Tensor, points: Tensor, weights: Tensor) -> Tensor:
        trust = self.trust * (weights.minimum(self.weights).sum() / self.weights.sum())

        def corrected(points: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
            before = (logits / self.temperature).softmax(1)
            return before, before + trust * (self._kernel(points, before) @ self.coefficients)

        before, after = corrected(points, logits)
        likeness, rows = self._neighbours(points)
        theirs = corrected(*(each.index_select(0, rows.flatten()) for each in (self.recent_points, self.recent_logits)))
        after = after + trust * (theirs[1].unflatten(0, (-1, _NEIGHBOURS)) * likeness).sum(1)
        ratio = after.clamp(min=_LEAST_PROBABILITY) / before.clamp(min=_LEAST_PROBABILITY)
        return logits + self.temperature * ratio.log()

    def _is_shifted(self, images: Tensor) -> Tensor | float:
        """From 0 to 1. Without source data, the user is taken to label for a reason."""
        if not len(self.source_centre):
            return 1.0
        variance = (1 - self.source_centre.square().sum()).clamp(min=1e-6)
        distance = ((self.centre - self.source_centre).square().sum() / variance - 1 / images).relu().sqrt()
        return ramp(distance, *_SHIFT)

    def _neighbours(self, points: Tensor, without_same: bool = False) -> tuple[Tensor, Tensor]:
        """The weights and the rows of the nearest recent images. Together they count up to twice the image itself."""
        cosines = self._directions(points) @ self._directions(self.recent_points).T
        cosines = cosines * (cosines < 0.999) if without_same else cosines
        cosines, rows = (cosines * self.recent_points.abs().amax(1).sign()).topk(_NEIGHBOURS)
        return 2 / _NEIGHBOURS * cosines.relu()[..., None], rows

    def _calibrated_temperature(self) -> Tensor:
        """The highest at which the model is still as sure as the labels show it to be right."""
        logits, weights = self.logits, self.weights
        # A class that the model rules out is no part of the spread.
        spread = logits.where(logits > logits.amax(1, keepdim=True) - 90, logits.median()).std(1).mean()
        tried = _TEMPERATURE * spread * 2 ** torch.linspace(-3, 0, 13).to(logits) + 1e-6
        sure = weights @ (logits[:, None] / tried[:, None]).softmax(2).amax(2) / weights.sum()
        right = (weights @ (logits.argmax(1) == self.labels).to(weights) + 1.4) / (weights.sum() + 2)
        return tried[max(int((sure >= right).sum()) - 1, 0)]

    def _kernel(self, points: Tensor, probabilities: Tensor) -> Tensor:
        """With the labelled images. Its terms learn the mix of classes, a linear head, local errors and confusions."""
        cosines = self._directions(points) @ self._directions(self.points).T
        alike = probabilities @ (self.logits / self.temperature).softmax(1).T
        return 0.1 + cosines + 0.5 * (3 * (cosines - 1)).exp() + 0.7 * alike

    def _directions(self, points: Tensor) -> Tensor:
        return F.normalize(points - self.centre)


def _credibility(covariance: Tensor, probabilities: Tensor, truth: Tensor) -> Tensor:
    """From 0 to 1. A label that both the model and the other labels contradict may be wrong, and counts for less."""
    inverse = torch.linalg.inv(covariance)
    left_out = truth - inverse @ (truth - probabilities) / inverse.diag()[:, None]
    agreement = ((probabilities + left_out) / 2 * truth).sum(1).clamp(0.005, 1)
    return agreement / (agreement + (1 - agreement) / max(truth.shape[1] - 1, 1))


def _folded(features: Tensor) -> Tensor:
    """A count sketch, which keeps angles about as they are."""
    if (width := features.shape[1]) <= _WIDTH:
        return F.normalize(features)
    signs = features.new_tensor(_signs(width))
    return F.pad(F.normalize(features) * signs, (0, -width % _WIDTH)).unflatten(1, (-1, _WIDTH)).sum(1)


@cache
def _signs(width: int) -> tuple[int, ...]:
    """They look random, and are the same on every machine."""
    return tuple(1 - 2 * (place * place * 2654435761 // 8192 % 2) for place in range(width))


def _margin(probabilities: Tensor, truth: Tensor) -> Tensor:
    """From -1 for a clearly wrong answer to 1 for a clearly right one. Being surer of a right answer is no gain."""
    return (5 * ((probabilities * truth).sum(1) - (probabilities - 9 * truth).amax(1))).tanh()
