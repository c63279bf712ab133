"""Following each class to its new place among the features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.health.source_features import IMAGES_A_CLASS
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.constants import CONSTANTS


class ClassMeans(nn.Module):
    """A linear discriminant whose class means start at the source's, and move with the model's soft answers.

    Its own answers are never fed back, since it would then drift into a few classes.
    """

    stored = Stored(
        *("sums", "counts", "recent_sum", "recent_count", "totals", "squared_gain"),
        constant=("classes", "centre", "whitening", "source_means"),
    )

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.classes: Tensor = nn.Buffer(shapes.zeros(0, dtype=torch.long))
        self.centre: Tensor = nn.Buffer(shapes.zeros(0))
        self.whitening: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.source_means: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.sums: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.counts: Tensor = nn.Buffer(shapes.zeros(0))
        # What the means that come from those two have left over of the latest images, and the number of these.
        self.recent_sum: Tensor = nn.Buffer(shapes.zeros(0))
        self.recent_count = nn.Buffer(shapes.zeros())
        # Over the stream: the squared sizes of the logits and of the discriminant, the squared distance that the moved
        # means save, that to the source's means, the length of the features, and the number of images.
        self.totals = nn.Buffer(shapes.zeros(6))
        self.squared_gain = nn.Buffer(shapes.zeros())

    def calibrate(self, features: Tensor, labels: Tensor) -> None:
        counts = labels.bincount()
        commonest = counts.argsort(descending=True, stable=True)[: CONSTANTS.most_classes]
        classes = commonest[counts[commonest] >= IMAGES_A_CLASS].sort().values
        if len(classes) < 2:
            return
        members = labels[:, None] == classes
        members, unit = members[members.any(1)].double().cpu(), F.normalize(features[members.any(1)]).double().cpu()
        centre = unit.mean(0)
        components = torch.linalg.svd(unit - centre, full_matrices=False).Vh[: CONSTANTS.most_components].T
        points = (unit - centre) @ components
        means = (members / members.sum(0)).T @ points
        within = points - members @ means
        variances, axes = torch.linalg.eigh(within.T @ within / len(within))
        mean_variance = variances.sum() / min(len(centre), CONSTANTS.most_components) + 1e-12
        whitening = axes * variances.clamp(min=0).lerp(mean_variance, CONSTANTS.shrinkage).rsqrt()
        self.classes, self.centre = classes, centre.to(features)
        self.whitening, self.source_means = (components @ whitening).to(features), (means @ whitening).to(features)
        self.sums, self.counts = torch.zeros_like(self.source_means), features.new_zeros(len(classes))
        self.recent_sum = torch.zeros_like(self.source_means[0])

    @property
    def weight(self) -> Tensor:
        """The discriminant's share in the answer.

        It is 0 unless the moved means have foretold new images better, and the stream holds many of the classes.
        """
        gain = (self.totals[2] - CONSTANTS.class_lead * self.squared_gain.sqrt()) / (self.totals[3] + 1e-6)
        mix = self.counts / (self.counts.sum() + 1e-12)
        perplexity = (-mix @ (mix + 1e-12).log()).exp()
        coverage = (perplexity - 1) / max(len(self.classes) - 1, 1)
        return CONSTANTS.class_weight * _ramp(gain, *CONSTANTS.class_gain) * _ramp(coverage, *CONSTANTS.class_coverage)

    def _slow_means(self) -> Tensor:
        """The source's, plus a shift that all classes share, plus each one's own."""
        counts = self.counts[:, None]
        residuals = self.sums - counts * self.source_means
        shared = residuals.sum(0) / (counts.sum() + CONSTANTS.shift_prior)
        return self.source_means + shared + (residuals - counts * shared) / (counts + CONSTANTS.class_prior)

    def _recent_shift(self) -> Tensor:
        """It follows a change of domain that the raw input does not show."""
        return self.recent_sum / (self.recent_count + CONSTANTS.shift_prior)

    def _scale(self) -> Tensor:
        return (self.totals[0] / self.totals[1].clamp(min=1e-12)).sqrt()

    def forward(self, logits: Tensor, features: Tensor, weights: Tensor, kept: Tensor) -> Tensor:
        """The blended logits. Each image is then learnt from, as far as its weight says."""
        for evidence in (self.sums, self.counts, self.recent_sum, self.recent_count, self.totals):
            evidence.mul_(kept)
        points, slow = (F.normalize(features) - self.centre) @ self.whitening, self._slow_means()
        own, shares = logits[:, self.classes], logits.softmax(1)[:, self.classes] * weights[:, None]
        moved, unmoved = (_squared_distances(points, at) for at in (slow + self._recent_shift(), self.source_means))
        centred, discriminant = own - own.mean(1, keepdim=True), (moved.mean(1, keepdim=True) - moved) / 2

        decay, faster = ((-weights.sum() / span).exp() for span in (CONSTANTS.class_horizon, CONSTANTS.shift_horizon))
        sizes = [weights @ scores.square().sum(1) for scores in (centred, discriminant)]
        gains = (shares * (unmoved - moved)).sum(1)
        distances = [gains.sum(), (shares * unmoved).sum()]
        self.totals.mul_(decay).add_(torch.stack([*sizes, *distances, weights @ features.norm(dim=1), weights.sum()]))
        self.squared_gain.mul_((kept * decay).square()).add_(gains.square().sum())
        self.sums.mul_(decay).add_(shares.T @ points)
        self.counts.mul_(decay).add_(shares.sum(0))
        self.recent_sum.mul_(faster).add_(shares.sum(1) @ points - shares.sum(0) @ slow)
        self.recent_count.mul_(faster).add_(shares.sum())

        blended = own + self.weight * (self._scale() * discriminant - centred)
        # Together, these classes stay as likely as they were against those that have no mean.
        blended = blended + (own.logsumexp(1, keepdim=True) - blended.logsumexp(1, keepdim=True))
        return logits.index_copy(1, self.classes, blended)

    def fold_into(self, head: nn.Module, classes: int) -> None:
        """Blend the discriminant into the layer that gives the logits, for features of the usual length."""
        if not (isinstance(head, nn.Linear) and head.bias is not None and head.out_features == classes):
            return
        means, length = self._slow_means() + self._recent_shift(), self.totals[4] / self.totals[5]
        if not length > 0:  # Dead features have no direction.
            return
        directions = means @ self.whitening.T
        theirs = torch.cat([directions / length, -(directions @ self.centre + means.square().sum(1) / 2)[:, None]], 1)
        own = torch.cat([head.weight, head.bias[:, None]], 1).to(theirs)
        change = self.weight * (
            self._scale() * (theirs - theirs.mean(0)) - own[self.classes] + own[self.classes].mean(0)
        )
        head.weight[self.classes] += change[:, :-1].to(head.weight)
        head.bias[self.classes] += change[:, -1].to(head.bias)


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return ((x - start) / (end - start)).clamp(0.0, 1.0)


def _squared_distances(points: Tensor, means: Tensor) -> Tensor:
    return points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)
