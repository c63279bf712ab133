"""The layers' statistics on the stream and on the source, and how much of the difference to undo."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from driftwise.core.model.normalization import Call, moments
from driftwise.core.state import Stored
from driftwise.methods.auto.evidence import Evidence, unexplained_share

# Without source data, how far one image lies from the rest is learnt from at least this many.
_FEWEST_FOR_SPREAD = 30


def image_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mean and variance in each channel."""
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    if x.ndim == 2:
        return values, torch.zeros_like(values)
    dims = tuple(range(2, x.ndim))
    mean = values.mean(dims, keepdim=True)
    return mean.flatten(1), (values - mean).square().mean(dims)


def merged(mean: Tensor, var: Tensor, new_mean: Tensor, new_var: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of a mixture, in which the new ones have the share `rate`."""
    gap = new_mean - mean
    mean = torch.addcmul(mean, gap, rate)
    return mean, var.lerp(torch.addcmul(new_var, gap, new_mean - mean), rate)


def floor_for(var: Tensor) -> Tensor:
    """What to add to each of a layer's variances, so that dead channels neither count nor get amplified."""
    return 1e-2 * var.median() + 1e-8


def difference(mean: Tensor, var: Tensor, source_mean: Tensor, source_std: Tensor, floor: Tensor) -> Tensor:
    """(..., 2, channels): each channel's offset in the source's standard deviations, and the log of its spread."""
    return torch.stack([(mean - source_mean) / source_std, ((var + floor).sqrt() / source_std).log()], -2)


def distance(differences: Tensor) -> Tensor:
    """Squared, and averaged over the channels."""
    return 2 * differences.square().mean((-2, -1))


def image_distance(means: Tensor, variances: Tensor, mean: Tensor, var: Tensor, floor: Tensor) -> Tensor:
    """`distance`, to first order, of the average image from its pool."""
    squared, unit = (means - mean).square(), var + floor
    return (squared / unit + ((variances + squared - var) / (2 * unit)).square()).mean()


def _moved(undone: Tensor, mean: Tensor, var: Tensor, source_mean: Tensor, source_std: Tensor) -> tuple[Tensor, Tensor]:
    """Stored statistics, moved as the input's have moved from the source's. That is not to replace them."""
    offset, log_scale = undone.unbind(-2)
    scale = log_scale.exp()
    return mean + offset * source_std + (scale - 1) * (mean - source_mean), var * scale.square()


class Alignment(nn.Module):
    """The channels of all layers lie end to end. Without source data, stored statistics stand for the source's."""

    stored = Stored(
        "pooled_mean",
        "pooled_var",
        "spreads",
        "distances",
        "undone",
        constant=("source_mean", "source_std", "floors", "class_differences"),
    )

    def __init__(self, stored: Sequence[tuple[Tensor, Tensor]], early: Sequence[bool], calibrated: bool) -> None:
        super().__init__()
        self.calibrated, self.widths = calibrated, [len(mean) for mean, _ in stored]
        mean, var = (torch.cat(parts).detach() for parts in zip(*stored, strict=True))
        self.stored_mean, self.stored_var = nn.Buffer(mean, persistent=False), nn.Buffer(var, persistent=False)
        self.early = nn.Buffer(self.per_channel(mean.new_tensor(early)), persistent=False)
        self.source_mean, self.pooled_mean = nn.Buffer(mean.clone()), nn.Buffer(mean.clone())
        self.floors = nn.Buffer(torch.stack([floor_for(part) for part in var.split(self.widths)]))
        self.source_std = nn.Buffer((var + self.per_channel(self.floors)).sqrt())
        self.pooled_var = nn.Buffer(var.clone())
        # For each layer, the squared distance from the source of the average image, and of the farthest class.
        self.spreads = nn.Buffer(mean.new_ones(len(stored), 2))
        self.class_differences: Tensor = nn.Buffer(mean.new_zeros(0, 2, len(mean)))
        self.distances = nn.Buffer(mean.new_zeros(len(stored)))
        self.undone = nn.Buffer(mean.new_zeros(2, len(mean)))

    def per_channel(self, per_layer: Tensor) -> Tensor:
        return torch.cat([value.expand(width) for value, width in zip(per_layer, self.widths, strict=True)])

    def acts(self) -> Tensor:
        """Whether the early layers have anything to undo, and whether the late ones have."""
        size = self.undone.abs().sum(0)
        return torch.stack([size @ self.early, size @ (1 - self.early)]) > 0

    def statistics(self, early: Tensor, late: Tensor) -> tuple[Tensor, Tensor]:
        """What all layers normalise with, if the early and the late ones are each corrected (1) or not (0)."""
        undone = self.undone * (late + (early - late) * self.early)
        return _moved(undone, self.stored_mean, self.stored_var, self.source_mean, self.source_std)


class Update:
    """One forward pass in which each layer pools its input, and is corrected before the next one sees its own."""

    def __init__(self, alignment: Alignment, evidence: Evidence, call: Call) -> None:
        self.alignment, self.evidence, self.call = alignment, evidence, call
        by_channel = ("pooled_mean", "pooled_var", "undone", "source_mean", "source_std", "stored_mean", "stored_var")
        self.parts = {name: list(getattr(alignment, name).split(alignment.widths, -1)) for name in by_channel}
        self.parts |= {name: list(getattr(alignment, name).unbind()) for name in ("spreads", "distances", "floors")}
        self.expected = None
        if len(alignment.class_differences):
            expected = evidence.prior_shift @ alignment.class_differences.flatten(1)
            self.expected = expected.view(2, -1).split(alignment.widths, -1)

    def __call__(self, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        layer = {name: parts[index] for name, parts in self.parts.items()}
        source = layer["source_mean"], layer["source_std"]
        with torch.autocast(x.device.type, enabled=False):
            mean, var, spreads = self._pooled(layer, x)
            found = difference(mean, var, *source, layer["floors"])
            if self.expected is not None:
                # Leave what the predicted classes account for, and no more: an imbalance that the shift caused fades.
                expected = self.expected[index]
                found = found - expected * ((found * expected).sum() / (expected.square().sum() + 1e-20)).clamp(0, 1)
            far = distance(found)
            share = unexplained_share(far, (spreads * self.evidence.allowance).sum())
            undone = found * (self.evidence.strength * share)
        new = {"pooled_mean": mean, "pooled_var": var, "spreads": spreads, "distances": far, "undone": undone}
        for name, value in new.items():
            self.parts[name][index] = value
        return _moved(undone, layer["stored_mean"], layer["stored_var"], *source)

    def _pooled(self, layer: dict[str, Tensor], x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        before, rate = (layer["pooled_mean"], layer["pooled_var"]), self.evidence.rate
        if self.alignment.calibrated:
            return *merged(*before, *moments(x), rate), layer["spreads"]
        # With no source to measure it on, an image's distance comes from the stream, and stands for a class's too.
        by_image = self.call.by_image(x)
        means, variances = image_moments(x if by_image is None else by_image)
        centre = means.mean(0)
        mean, var = merged(*before, centre, (variances + (means - centre).square()).mean(0), rate)
        spread = image_distance(means, variances, mean, var, layer["floors"])
        return mean, var, layer["spreads"].lerp(spread, rate.minimum(self.evidence.new_images / _FEWEST_FOR_SPREAD))

    def commit(self) -> None:
        for name in ("pooled_mean", "pooled_var", "undone"):
            getattr(self.alignment, name).copy_(torch.cat(self.parts[name], -1))
        for name in ("spreads", "distances"):
            getattr(self.alignment, name).copy_(torch.stack(self.parts[name]))
