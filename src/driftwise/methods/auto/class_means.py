"""Following each class to its new place among the features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.constants import CONSTANTS


class ClassMeans(nn.Module):
    """A linear discriminant whose class means start at the source's, and move with the model's soft answers.

    Its own answers are never fed back, since it would then drift into a few classes.
    """

    stored = Stored("sums", "counts", "totals", constant=("classes", "centre", "whitening", "source_means"))

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.classes: Tensor = nn.Buffer(shapes.zeros(0, dtype=torch.long))
        self.centre: Tensor = nn.Buffer(shapes.zeros(0))
        self.whitening: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.source_means: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.sums: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.counts: Tensor = nn.Buffer(shapes.zeros(0))
        # Over recent images: the squared sizes of the logits and of the discriminant, the squared distances to the
        # moved and to the source's means, the length of the features, and the number of images.
        self.totals = nn.Buffer(shapes.zeros(6))

    def calibrate(self, features: Tensor, labels: Tensor) -> None:
        counts = labels.bincount()
        commonest = counts.argsort(descending=True, stable=True)[: CONSTANTS.most_classes]
        classes = commonest[counts[commonest] >= CONSTANTS.images_a_class].sort().values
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

    @property
    def weight(self) -> Tensor:
        """The discriminant's share in the answer: 0 unless the moved means have foretold new images better."""
        gain = 1 - (self.totals[2] + 1e-6) / (self.totals[3] + 1e-6)
        least, full = CONSTANTS.least_class_gain, CONSTANTS.full_class_gain
        return CONSTANTS.class_weight * ((gain - least) / (full - least)).clamp(0, 1)

    def _means(self) -> Tensor:
        """The source's, plus a shift that all classes share, plus each one's own."""
        counts = self.counts[:, None]
        residuals = self.sums - counts * self.source_means
        shared = residuals.sum(0) / (counts.sum() + CONSTANTS.shift_prior)
        return self.source_means + shared + (residuals - counts * shared) / (counts + CONSTANTS.class_prior)

    def _scale(self) -> Tensor:
        return (self.totals[0] / self.totals[1].clamp(min=1e-12)).sqrt()

    def forward(self, logits: Tensor, features: Tensor, weights: Tensor, kept: Tensor) -> Tensor:
        """The blended logits. Each image is then learnt from, as far as its weight says."""
        for evidence in (self.sums, self.counts, self.totals):
            evidence.mul_(kept)
        points = (F.normalize(features) - self.centre) @ self.whitening
        own, shares = logits[:, self.classes], logits.softmax(1)[:, self.classes] * weights[:, None]
        moved, unmoved = (_squared_distances(points, means) for means in (self._means(), self.source_means))
        centred, discriminant = own - own.mean(1, keepdim=True), (moved.mean(1, keepdim=True) - moved) / 2

        decay = (-weights.sum() / CONSTANTS.class_horizon).exp()
        sizes = [weights @ scores.square().sum(1) for scores in (centred, discriminant)]
        distances = [(shares * squared).sum() for squared in (moved, unmoved)]
        self.totals.mul_(decay).add_(torch.stack([*sizes, *distances, weights @ features.norm(dim=1), weights.sum()]))
        self.sums.mul_(decay).add_(shares.T @ points)
        self.counts.mul_(decay).add_(shares.sum(0))

        blended = own + self.weight * (self._scale() * discriminant - centred)
        # Together, these classes stay as likely as they were against those that have no mean.
        blended = blended + (own.logsumexp(1, keepdim=True) - blended.logsumexp(1, keepdim=True))
        return logits.index_copy(1, self.classes, blended)

    def fold_into(self, head: nn.Module, classes: int) -> None:
        """Blend the discriminant into the layer that gives the logits, for features of the usual length."""
        if not (isinstance(head, nn.Linear) and head.bias is not None and head.out_features == classes):
            return
        means, length = self._means(), self.totals[4] / self.totals[5]
        directions = means @ self.whitening.T
        theirs = torch.cat([directions / length, -(directions @ self.centre + means.square().sum(1) / 2)[:, None]], 1)
        own = torch.cat([head.weight, head.bias[:, None]], 1).to(theirs)
        change = self.weight * (
            self._scale() * (theirs - theirs.mean(0)) - own[self.classes] + own[self.classes].mean(0)
        )
        head.weight[self.classes] += change[:, :-1].to(head.weight)
        head.bias[self.classes] += change[:, -1].to(head.bias)


def _squared_distances(points: Tensor, means: Tensor) -> Tensor:
    return points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)
