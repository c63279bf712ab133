"""Following each class to its new place among the features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.health.source_features import IMAGES_A_CLASS, can_vote
from driftwise.core.state import Stored
from driftwise.methods.auto.stage import AnswerStage, Setting, SourceSummary, ramp
from driftwise.methods.auto.window import CHANCE_MARGIN

_MOST = 256
"""Classes, and components of the features. It bounds a stream's means at 256 kB."""
_SHRINKAGE = 0.7
"""Towards the identity. A few hundred source images cannot fill a covariance matrix."""
_CLASS_PRIOR, _SHIFT_PRIOR = 3.0, 20.0
"""Images' worth by which a class's mean, and the shift that all classes share, are held to the source's."""
_HORIZON, _SHIFT_HORIZON = 200, 50
"""Images after which the means, and the latest shift that they share, have mostly forgotten."""
_WEIGHT = 0.9
"""The discriminant's largest share in the answer. The rest keeps what the head learnt from more data."""
_GAIN = 0.03, 0.1
"""The `gain` needed for any of that share, and for all. Unshifted streams stay below the first."""
_COVERAGE = 0.5, 0.75
"""The same for the share of the classes that occur. The mean of an absent class settles on the model's mistakes."""


class _Totals(NamedTuple):
    """Sums over the recent images."""

    logit_power: Tensor
    discriminant_power: Tensor
    distance_saved: Tensor
    source_distance: Tensor
    feature_length: Tensor
    images: Tensor


class ClassMeans(AnswerStage):
    """A linear discriminant whose class means start at the source's, and move with the model's soft answers.

    Its own answers are never fed back, since it would then drift into a few classes.
    """

    name, title = "class_means", "class means"
    export_note = "auto's class means are folded into the last linear layer only roughly, if it has a bias."
    stored = Stored(
        *("acts", "sums", "counts", "recent_sum", "recent_count", "totals", "squared_gain", "weight", "slopes", "bias"),
        constant=("classes", "centre", "whitening", "source_means"),
    )

    @staticmethod
    def suits(setting: Setting) -> bool:
        return setting.has_source and not setting.dense and len(setting.answer) == 1

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        shapes, self.head, self.outputs = setting.shapes, setting.head, setting.shapes.classes
        self.classes: Tensor = nn.Buffer(shapes.zeros(0, dtype=torch.long))
        self.centre: Tensor = nn.Buffer(shapes.zeros(0))
        self.whitening: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.source_means: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.sums: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.counts: Tensor = nn.Buffer(shapes.zeros(0))
        self.recent_sum: Tensor = nn.Buffer(shapes.zeros(0))
        self.recent_count = nn.Buffer(shapes.zeros())
        self.totals = nn.Buffer(shapes.zeros(6))
        self.squared_gain = nn.Buffer(shapes.zeros())
        self.weight = nn.Buffer(shapes.zeros())
        self.slopes: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.bias: Tensor = nn.Buffer(shapes.zeros(0))

    def calibrate(self, source: SourceSummary) -> None:
        features, labels = source.features, source.labels
        if not can_vote(labels):
            return
        counts = labels.bincount()
        commonest = counts.argsort(descending=True, stable=True)[:_MOST]
        classes = commonest[counts[commonest] >= IMAGES_A_CLASS].sort().values
        if len(classes) < 2:
            return
        members = labels[:, None] == classes
        members, unit = members[members.any(1)].cpu().double(), F.normalize(features[members.any(1)]).cpu().double()
        centre = unit.mean(0)
        components = torch.linalg.svd(unit - centre, full_matrices=False).Vh[:_MOST].T
        points = (unit - centre) @ components
        means = (members / members.sum(0)).T @ points
        within = points - members @ means
        variances, axes = torch.linalg.eigh(within.T @ within / len(within))
        mean_variance = variances.sum() / min(len(centre), _MOST) + 1e-12
        whitening = axes * variances.clamp(min=0).lerp(mean_variance, _SHRINKAGE).rsqrt()
        self.classes, self.centre = classes, centre.to(features)
        self.whitening, self.source_means = (components @ whitening).to(features), (means @ whitening).to(features)
        self.sums, self.slopes = torch.zeros_like(self.source_means), torch.zeros_like(self.source_means)
        self.counts, self.bias = features.new_zeros(len(classes)), features.new_zeros(len(classes))
        self.recent_sum = torch.zeros_like(self.source_means[0])

    def forget(self, kept: Tensor) -> None:
        for evidence in (self.sums, self.counts, self.recent_sum, self.recent_count, self.totals):
            evidence.mul_(kept)
        self.squared_gain.mul_(kept.square())
        self.acts.logical_and_(kept > 0)

    def learn(self, logits: Tensor, features: Tensor, novelty: Tensor, usable: Tensor) -> None:
        if not len(self.classes):
            return
        weights, points, slow = novelty, self._points(features), self._slow_means()
        own, shares = logits[:, self.classes], logits.softmax(1)[:, self.classes] * weights[:, None]
        moved, unmoved = (_squared_distances(points, at) for at in (slow + self._recent_shift(), self.source_means))
        centred, discriminant = own - own.mean(1, keepdim=True), (moved.mean(1, keepdim=True) - moved) / 2

        decay, faster = ((-weights.sum() / span).exp() for span in (_HORIZON, _SHIFT_HORIZON))
        sizes = [weights @ scores.square().sum(1) for scores in (centred, discriminant)]
        gains = (shares * (unmoved - moved)).sum(1)
        distances = [gains.sum(), (shares * unmoved).sum()]
        self.totals.mul_(decay).add_(torch.stack([*sizes, *distances, weights @ features.norm(dim=1), weights.sum()]))
        self.squared_gain.mul_(decay.square()).add_(gains.square().sum())
        self.sums.mul_(decay).add_(shares.T @ points)
        self.counts.mul_(decay).add_(shares.sum(0))
        self.recent_sum.mul_(faster).add_(shares.sum(1) @ points - shares.sum(0) @ slow)
        self.recent_count.mul_(faster).add_(shares.sum())
        self.derive()

    def gain(self) -> Tensor:
        """The share of the distance from the source's means that the new ones have saved, beyond doubt."""
        totals = _Totals(*self.totals)
        return (totals.distance_saved - CHANCE_MARGIN * self.squared_gain.sqrt()) / (totals.source_distance + 1e-6)

    def derive(self) -> None:
        if not len(self.classes):
            return
        mix = self.counts / (self.counts.sum() + 1e-12)
        perplexity = (-mix @ (mix + 1e-12).log()).exp()
        coverage = (perplexity - 1) / max(len(self.classes) - 1, 1)
        self.weight.copy_(_WEIGHT * ramp(self.gain(), *_GAIN) * ramp(coverage, *_COVERAGE))
        self.acts.copy_(self.weight > 0)
        means = self._slow_means() + self._recent_shift()
        totals = _Totals(*self.totals)
        scale = self.weight * (totals.logit_power / totals.discriminant_power.clamp(min=1e-12)).sqrt()
        self.slopes.copy_(scale * means)
        self.bias.copy_(scale * means.square().sum(1) / -2)

    def forward(self, logits: Tensor, features: Tensor, usable: Tensor, foreign: Tensor) -> Tensor:
        if not len(self.classes):
            return logits.clone()
        own = logits.index_select(1, self.classes)
        blended = F.linear(self._points(features), self.slopes, self.bias).addcmul(own, 1 - self.weight)
        # Together, these classes stay as likely as they were against those that have no mean.
        blended = blended.log_softmax(1) + own.logsumexp(1, keepdim=True)
        return torch.where(foreign[:, None], logits, logits.index_copy(1, self.classes, blended))

    def fold_into(self, model: nn.Module) -> None:
        """Blend the discriminant into the layer that gives the logits, for features of the usual length."""
        totals = _Totals(*self.totals)
        head, length = model.get_submodule(self.head or ""), totals.feature_length / totals.images
        if isinstance(head, nn.Linear) and head.bias is not None and head.out_features == self.outputs and length > 0:
            directions = self.slopes @ self.whitening.T
            theirs = torch.cat([directions / length, (self.bias - directions @ self.centre)[:, None]], 1)
            change = theirs - self.weight * torch.cat([head.weight, head.bias[:, None]], 1)[self.classes].to(theirs)
            change = change - change.mean(0)
            head.weight[self.classes] += change[:, :-1].to(head.weight)
            head.bias[self.classes] += change[:, -1].to(head.bias)

    def _points(self, features: Tensor) -> Tensor:
        return (F.normalize(features) - self.centre) @ self.whitening

    def _slow_means(self) -> Tensor:
        """The source's, plus a shift that all classes share, plus each one's own."""
        counts = self.counts[:, None]
        residuals = self.sums - counts * self.source_means
        shared = residuals.sum(0) / (counts.sum() + _SHIFT_PRIOR)
        return self.source_means + shared + (residuals - counts * shared) / (counts + _CLASS_PRIOR)

    def _recent_shift(self) -> Tensor:
        """It follows a change of domain that the raw input does not show."""
        return self.recent_sum / (self.recent_count + _SHIFT_PRIOR)


def _squared_distances(points: Tensor, means: Tensor) -> Tensor:
    return points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)
