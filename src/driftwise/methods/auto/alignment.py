"""One layer's statistics on the stream and on the source, and how much of the difference to undo."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from driftwise.core.model.normalization import moments
from driftwise.core.state import Stored
from driftwise.methods.auto.evidence import Evidence, unexplained_share

# Without source data, how far one image lies from the rest is learnt from at least this many.
_FEWEST_FOR_SPREAD = 30


@dataclass
class Pass:
    """What the layers share during one forward pass: `evidence`, or else `members` while calibrating."""

    evidence: Evidence | None = None
    members: Tensor | None = None


class Shift(NamedTuple):
    """What to undo in each channel."""

    offset: Tensor
    """How far the mean has moved."""
    log_scale: Tensor
    """The logarithm of the factor by which the spread has grown."""


def _image_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    if x.ndim == 2:
        return values, torch.zeros_like(values)
    dims = tuple(range(2, x.ndim))
    mean = values.mean(dims, keepdim=True)
    return mean.flatten(1), (values - mean).square().mean(dims)


def _merge(mean: Tensor, var: Tensor, new_mean: Tensor, new_var: Tensor, rate: Tensor) -> None:
    """Make `mean` and `var` those of a mixture, in which the new ones have the share `rate`."""
    gap = new_mean - mean
    mean.addcmul_(gap, rate)
    var.lerp_(torch.addcmul(new_var, gap, new_mean - mean), rate)


def _floor_for(var: Tensor) -> Tensor:
    """What to add to each variance, so that dead channels neither count nor get amplified."""
    return 1e-2 * var.median() + 1e-8


def _distance(difference: Tensor) -> Tensor:
    """Squared, and averaged over the channels."""
    return 2 * difference.square().mean(-1)


def _image_distance(means: Tensor, variances: Tensor, mean: Tensor, var: Tensor, floor: Tensor) -> Tensor:
    """`_distance`, to first order, of the average image from its pool."""
    squared, unit = (means - mean).square(), var + floor
    return (squared / unit + ((variances + squared - var) / (2 * unit)).square()).mean()


class Alignment(nn.Module):
    """Until it is calibrated, `mean` and `var` stand for the source's statistics."""

    stored = Stored(
        "pooled_mean",
        "pooled_var",
        "spreads",
        "distance",
        "undone",
        constant=("source_mean", "source_std", "floor", "class_differences"),
    )

    def __init__(self, mean: Tensor, var: Tensor, shared: Pass, calibrated: bool) -> None:
        super().__init__()
        self.shared, self.calibrated = shared, calibrated
        self.source_mean, self.pooled_mean = nn.Buffer(mean.clone()), nn.Buffer(mean.clone())
        self.floor, self.pooled_var = nn.Buffer(_floor_for(var)), nn.Buffer(var.clone())
        self.source_std = nn.Buffer((var + self.floor).sqrt())
        # The squared distance from the source of the average image, and of the farthest class.
        self.spreads = nn.Buffer(mean.new_ones(2))
        self.class_differences: Tensor = nn.Buffer(mean.new_zeros(0, 2 * len(mean)))
        self.distance = nn.Buffer(mean.new_zeros(()))
        self.undone = nn.Buffer(mean.new_zeros(2 * len(mean)))
        self._groups: list[Tensor] = []
        self._image_distances: list[Tensor] = []

    def _difference(self, mean: Tensor, var: Tensor) -> Tensor:
        """From the source: each channel's offset in standard deviations, then the log of each one's spread."""
        return torch.cat(
            [(mean - self.source_mean).div_(self.source_std), (var + self.floor).sqrt_().div_(self.source_std).log_()],
            -1,
        )

    def shift(self) -> Shift:
        offset, log_scale = self.undone.chunk(2)
        return Shift(offset * self.source_std, log_scale)

    def observe(self, x: Tensor) -> Shift:
        """Take in a batch (rows, channels, ...), and say what to undo."""
        with torch.autocast(x.device.type, enabled=False):
            if self.shared.evidence is None:
                self._record(x)
            else:
                self._weigh(x, self.shared.evidence)
        return self.shift()

    def _weigh(self, x: Tensor, evidence: Evidence) -> None:
        if self.calibrated:
            _merge(self.pooled_mean, self.pooled_var, *moments(x), evidence.rate)
        else:
            self._pool_with_spread(x, evidence)
        difference = self._difference(self.pooled_mean, self.pooled_var)
        if len(self.class_differences):
            # Leave what the predicted classes account for, and no more: a lean that the shift caused then fades.
            expected = evidence.lean @ self.class_differences
            found = (difference @ expected / (expected @ expected)).nan_to_num_(0.0).clamp_(0, 1)
            difference = difference - found * expected
        self.distance.copy_(distance := _distance(difference))
        self.undone.copy_(difference * unexplained_share(distance, self.spreads @ evidence.allowance))

    def _pool_with_spread(self, x: Tensor, evidence: Evidence) -> None:
        """With no source to measure it on, an image's distance comes from the stream, and stands for a class's too."""
        means, variances = _image_moments(x)
        mean, rate = means.mean(0), evidence.rate
        _merge(self.pooled_mean, self.pooled_var, mean, (variances + (means - mean).square()).mean(0), rate)
        spread = _image_distance(means, variances, self.pooled_mean, self.pooled_var, self.floor)
        self.spreads.lerp_(spread, rate.minimum(evidence.new_images / _FEWEST_FOR_SPREAD))

    def _record(self, x: Tensor) -> None:
        members = self.shared.members
        if members is None or len(members) != len(x):
            return
        means, variances = _image_moments(x)
        counts = members.sum(0, dtype=means.dtype)[:, None]
        shares = members.T / counts.clamp(min=1)
        mean = shares @ means
        var = (shares @ (variances + (means - mean[0]).square()) - (mean - mean[0]).square()).clamp(min=0)
        self._groups = self._groups or [torch.zeros_like(part) for part in (counts, mean, var)]
        totals, group_means, group_variances = self._groups
        totals += counts
        _merge(group_means, group_variances, mean, var, counts / totals.clamp(min=1))
        self._image_distances.append(_image_distance(means, variances, mean[0], var[0], _floor_for(var[0])))

    def finish_calibration(self, known_classes: int) -> None:
        """The first `known_classes` had enough images to show in which direction they move the statistics."""
        if not self._groups:
            # The layer never had one row for each image, so nothing is known of it: explain every distance.
            self.spreads.fill_(1e30)
            return
        totals, means, variances = self._groups
        self.source_mean.copy_(means[0])
        self.floor.copy_(_floor_for(variances[0]))
        self.source_std.copy_((variances[0] + self.floor).sqrt())
        differences = self._difference(means, variances)
        self.class_differences = differences[1 : 1 + known_classes].clone()
        self.spreads[0] = torch.stack(self._image_distances).mean()
        self.spreads[1] = _distance(differences)[totals[:, 0] > 0].max()
        if not known_classes > 1:
            self.spreads[1] = self.spreads.max()
        self._groups, self._image_distances = [], []
