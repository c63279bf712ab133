"""The layers' statistics on the stream and on the source, and how much of the difference to undo."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from driftwise.core.model.normalization import moments
from driftwise.core.state import Stored
from driftwise.methods.auto.aligned_layers import LayerStatistics
from driftwise.methods.auto.evidence import CLASS_SHARE, ClassMix
from driftwise.methods.auto.layer_moments import floor_for, image_distance, image_moments, merged
from driftwise.methods.auto.stage import Setting, Stage

_STORED_SLACK = 0.5
"""Stored statistics come from augmented images, so clean ones lie off by this share of one image's distance."""
_LEAST_ALLOWANCE = 0.05
"""What is left of the allowances for those under a shift that is plainly larger than they are."""
_DENSE_ALLOWANCE, _DENSE_STRENGTH = 0.01, 0.25
"""One frame of a segmenter or detector holds many classes and samples, so less is allowed for chance. But much of
what sets the frames apart from the source is their content, so only a part is undone."""
_FEWEST_FOR_SPREAD = 30
"""Without source data, how far one image lies from the rest is learnt from at least this many."""


class Alignment(Stage):
    """The channels of all layers lie end to end. Without source data, stored statistics stand for the source's."""

    name, title = "alignment", "the statistics of the normalisation layers"
    stored = Stored(
        *("acts", "pooled_mean", "pooled_var", "spreads", "distances", "undone", "statistics"),
        constant=("source_mean", "source_std", "floors", "class_differences"),
    )

    @staticmethod
    def suits(setting: Setting) -> bool:
        return bool(setting.layers.stored)

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.layers, self.calibrated, self.dense = setting.layers, setting.has_source, setting.dense
        self.widths = [len(mean) for mean, _ in self.layers.stored]
        mean, var = (torch.cat(parts).detach().to(self.acts.device) for parts in zip(*self.layers.stored, strict=True))
        self.original = nn.Buffer(torch.stack([mean, var]), persistent=False)
        numbers = torch.arange(len(self.widths)).repeat_interleave(torch.tensor(self.widths))
        self.layer_of = nn.Buffer(numbers.to(mean.device), persistent=False)
        self.early = nn.Buffer(mean.new_tensor(self.layers.early)[self.layer_of] > 0, persistent=False)
        self.source_mean, self.pooled_mean = nn.Buffer(mean.clone()), nn.Buffer(mean.clone())
        self.floors = nn.Buffer(torch.stack([floor_for(part) for part in var.split(self.widths)]))
        self.source_std = nn.Buffer((var + self.floors[self.layer_of]).sqrt())
        self.pooled_var = nn.Buffer(var.clone())
        # For each layer, the squared distance from the source of the average image, and of the farthest class.
        self.spreads = nn.Buffer(mean.new_ones(len(self.widths), 2))
        self.class_differences: Tensor = nn.Buffer(mean.new_zeros(0, 2, len(mean)))
        self.distances = nn.Buffer(mean.new_zeros(len(self.widths)))
        self.undone = nn.Buffer(mean.new_zeros(2, len(mean)))
        self.statistics = nn.Buffer(self.original.clone())
        # It makes two candidates: the early layers, and all.
        self.acts = nn.Buffer(self.acts.repeat(2))

    def forget(self, kept: Tensor) -> None:
        self.acts.logical_and_(kept > 0)

    def derive(self) -> None:
        """Stored statistics are moved as the input's have moved from the source's, and not replaced."""
        (offset, log_scale), (mean, var) = self.undone, self.original
        mean = mean + offset * self.source_std + log_scale.expm1() * (mean - self.source_mean)
        self.statistics.copy_(torch.stack([mean, var * (2 * log_scale).exp()]))
        moves = self.undone.abs().sum(0) > 0
        self.acts.copy_(torch.stack([(moves & self.early).any(), (moves & ~self.early).any()]))

    def table(self, whole: Tensor) -> Tensor:
        """The mean and the variance that the layers normalise with. Unless `whole`, only the early ones are moved."""
        return torch.where(self.early | whole, self.statistics, self.original)

    def serving(self, table: Tensor) -> LayerStatistics:
        means, variances = (part.split(self.widths, -1) for part in table)
        return lambda index, _: (means[index], variances[index])

    def allowances(self, mix: ClassMix, chance: Tensor) -> Tensor:
        """For each layer, the squared distance that needs no shift. The plainer the shift, the less is allowed for."""
        (by_image, by_class), (of_image, of_class) = mix.allowance(chance), self.spreads.T

        def fading(explained: Tensor) -> Tensor:
            # A steep fall keeps the allowances whole on unshifted input.
            return (self.distances / (explained + 1e-12)).amax(0).clamp(min=1) ** -3

        if self.calibrated:
            known = mix.prior_shift.flatten()[mix.known]
            unknown = 1 - known.square().sum() / mix.prior_shift.square().sum().clamp(min=1e-12)
            by_class = by_class * (fading(CLASS_SHARE * of_class + by_image * of_image) + unknown).clamp(0.01, 1.0)
        else:
            # The reference, which is the layers' stored statistics, is itself in doubt.
            by_class = CLASS_SHARE * by_class
            slack = _STORED_SLACK * fading(of_image * (by_image + _STORED_SLACK + by_class))
            by_image = by_image + slack.clamp(min=_LEAST_ALLOWANCE)
        return (by_image * of_image + by_class * of_class) * (_DENSE_ALLOWANCE if self.dense else 1.0)


class _Layer(NamedTuple):
    """One layer's part of each table that `Update` reads."""

    mean: Tensor
    var: Tensor
    per_std: Tensor
    less_source: Tensor
    per_var: Tensor
    floor_share: Tensor
    source_mean: Tensor
    source_std: Tensor
    stored_gap: Tensor
    stored_var: Tensor


class Update:
    """One forward pass in which each layer pools its input, and is corrected before the next one sees its own.

    Each operation here runs once for every layer, so whatever can be is computed for all layers beforehand.
    """

    def __init__(self, alignment: Alignment, mix: ClassMix, rate: Tensor, count: Tensor, chance: Tensor) -> None:
        self.alignment, self.rate, self.count = alignment, rate, count
        own, widths = alignment, alignment.widths
        per_std = own.source_std.reciprocal()
        per_var = per_std.square()
        scaling = per_std, -own.source_mean * per_std, per_var, own.floors[own.layer_of] * per_var
        moving = own.source_mean, own.source_std, own.original[0] - own.source_mean, own.original[1]
        tables = own.pooled_mean, own.pooled_var, *scaling, *moving
        self.layers = [_Layer(*parts) for parts in zip(*(table.split(widths) for table in tables), strict=True)]
        self.strength = rate.new_full((), _DENSE_STRENGTH if own.dense else 1.0)
        self.widths = torch.zeros_like(own.floors).index_add(0, own.layer_of, torch.ones_like(per_std))
        self.allowed = (self.strength * (own.allowances(mix, chance) * self.widths + 1e-12).sqrt()).unbind()
        self.undone, self.spreads = list(own.undone.split(widths, 1)), list(own.spreads.unbind())
        self.lengths = list((own.distances * self.widths).sqrt().unbind())
        self.expected = None
        if len(own.class_differences):
            expected = (mix.prior_shift.flatten()[mix.known] @ own.class_differences.flatten(1)).view(2, -1)
            sizes = torch.zeros_like(own.floors).index_add(0, own.layer_of, expected.square().sum(0))
            pairs = (table.split(widths, 1) for table in (expected, expected / (sizes[own.layer_of] + 1e-20)))
            self.expected = list(zip(*pairs, strict=True))

    def __call__(self, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        layer = self.layers[index]
        mean, var = self._pooled(index, x)
        offset = torch.addcmul(layer.less_source, mean, layer.per_std)
        found = torch.stack([offset, torch.addcmul(layer.floor_share, var, layer.per_var).sqrt().log()])
        if self.expected is not None:
            # Leave what the predicted classes account for, and no more: an imbalance that the shift caused fades.
            expected, projection = self.expected[index]
            found = torch.addcmul(found, expected, (found * projection).sum().clamp(0, 1), value=-1)
        self.lengths[index] = length = torch.linalg.vector_norm(found)
        share = torch.addcdiv(self.strength, self.allowed[index], length, value=-1).relu()
        self.undone[index] = offset, log_scale = found * share
        self.layers[index], scale = _Layer(mean, var, *layer[2:]), log_scale.exp()
        mean = torch.addcmul(layer.source_mean, offset, layer.source_std).addcmul(scale, layer.stored_gap)
        return mean, layer.stored_var * scale.square()

    def _pooled(self, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        before, own = self.layers[index][:2], self.alignment
        if own.calibrated:
            return merged(*before, *moments(x), self.rate)
        # With no source to measure it on, an image's distance comes from the stream, and stands for a class's too.
        by_image = own.layers.call.by_image(x)
        means, variances = image_moments(x if by_image is None else by_image)
        centre = means.mean(0)
        mean, var = merged(*before, centre, (variances + (means - centre).square()).mean(0), self.rate)
        spread = image_distance(means, variances, mean, var, own.floors[index])
        self.spreads[index] = self.spreads[index].lerp(spread, self.rate.minimum(self.count / _FEWEST_FOR_SPREAD))
        return mean, var

    def commit(self) -> None:
        own = self.alignment
        own.pooled_mean.copy_(torch.cat([layer.mean for layer in self.layers]))
        own.pooled_var.copy_(torch.cat([layer.var for layer in self.layers]))
        own.undone.copy_(torch.cat(self.undone, 1))
        own.spreads.copy_(torch.stack(self.spreads))
        own.distances.copy_(torch.stack(self.lengths).square() / self.widths)
        own.derive()
