"""Moving each normalisation layer's statistics back towards those that it sees on source images."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core import Statistics
from driftwise.core.layers import is_batch_norm, is_norm
from driftwise.core.normalization import Call, moments, per_channel
from driftwise.methods.auto.evidence import Evidence, unexplained_share

_LARGEST_LOG_SCALE = 3.0
# Stored statistics come from augmented images and moving weights, so clean images differ from them by about this.
_STORED_SLACK = 0.1
_LEAST_SLACK = 0.005
_CLASS_PER_IMAGE = 0.7


@dataclass
class Pass:
    """What the layers share during one forward pass: either `evidence`, or `members` while calibrating."""

    evidence: Evidence | None = None
    members: Tensor | None = None
    slack: Tensor | None = None


def _image_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    if x.ndim == 2:
        return values, torch.zeros_like(values)
    dims = tuple(range(2, x.ndim))
    mean = values.mean(dims, keepdim=True)
    return mean.flatten(1), (values - mean).square().mean(dims)


def _merge(mean: Tensor, var: Tensor, new_mean: Tensor, new_var: Tensor, rate: Tensor) -> None:
    """Make `mean` and `var` those of a mixture, in which the new ones have the share `rate`."""
    var.lerp_(new_var + (1 - rate) * (new_mean - mean).square(), rate)
    mean.lerp_(new_mean, rate)


class Alignment(nn.Module):
    """One layer's pooled and source statistics, and the correction that follows from them."""

    def __init__(self, mean: Tensor, var: Tensor, shared: Pass, calibrated: bool) -> None:
        super().__init__()
        self.shared, self.calibrated = shared, calibrated
        self.source_mean, self.pooled_mean = nn.Buffer(mean.clone()), nn.Buffer(mean.clone())
        self.source_var, self.pooled_var = nn.Buffer(var.clone()), nn.Buffer(var.clone())
        self.floor = nn.Buffer(self._floor_for(var))
        self.by_image = nn.Buffer(mean.new_ones(()))
        self.by_class = nn.Buffer(mean.new_ones(()))
        self.strength = nn.Buffer(mean.new_zeros(()))
        self._groups: tuple[Tensor, Tensor, Tensor] | None = None
        self._spreads: list[Tensor] = []

    @staticmethod
    def _floor_for(var: Tensor) -> Tensor:
        """Added to each variance, so that dead channels neither count nor get amplified."""
        return 1e-2 * var.median() + 1e-8

    def _difference(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the source: the mean's offset, the log of the spread's ratio, and both as one squared distance."""
        unit = self.source_var + self.floor
        offset = mean - self.source_mean
        log_scale = (((var + self.floor) / unit).log() / 2).clamp(-_LARGEST_LOG_SCALE, _LARGEST_LOG_SCALE)
        return offset, log_scale, (offset.square() / unit + log_scale.square()).mean(-1)

    @staticmethod
    def _image_distance(means: Tensor, variances: Tensor, mean: Tensor, var: Tensor, floor: Tensor) -> Tensor:
        """The same squared distance, to first order, of the average image from its pool."""
        squared, unit = (means - mean).square(), var + floor
        return (squared / unit + ((variances + squared - var) / (2 * unit)).square()).mean()

    def observe(self, x: Tensor) -> None:
        """Take in a batch (rows, channels, ...), and decide how strongly to correct."""
        shared = self.shared
        if shared.evidence is None:
            return self._record(x)
        evidence, slack = shared.evidence, shared.slack
        if self.calibrated:
            _merge(self.pooled_mean, self.pooled_var, *moments(x), evidence.rate)
            explained = evidence.explained(self.by_image, self.by_class)
        else:
            means, variances = _image_moments(x)
            mean = means.mean(0)
            _merge(
                self.pooled_mean, self.pooled_var, mean, (variances + (means - mean).square()).mean(0), evidence.rate
            )
            spread = self._image_distance(means, variances, self.pooled_mean, self.pooled_var, self.floor)
            self.by_image.lerp_(spread, evidence.rate.clamp(max=min(len(x) / 30, 1)))
            explained = evidence.explained(self.by_image, _CLASS_PER_IMAGE * self.by_image) + slack
        self._last = offset, log_scale, distance = self._difference(self.pooled_mean, self.pooled_var)
        self.strength.copy_(unexplained_share(distance, explained))
        return None

    def correction(self) -> tuple[Tensor, Tensor]:
        """(offset, growth): a value v on source images is now v + offset + growth · (v − source mean)."""
        offset, log_scale, _ = self.__dict__.pop("_last", None) or self._difference(self.pooled_mean, self.pooled_var)
        return self.strength * offset, (self.strength * log_scale).expm1()

    def _record(self, x: Tensor) -> None:
        members = self.shared.members
        if members is None or len(members) != len(x):
            return
        means, variances = _image_moments(x)
        counts = members.sum(0, dtype=means.dtype)[:, None]
        shares = members.T / counts.clamp(min=1)
        mean = shares @ means
        var = (shares @ (variances + (means - mean[0]).square()) - (mean - mean[0]).square()).clamp(min=0)
        if self._groups is None:
            self._groups = (torch.zeros_like(counts), torch.zeros_like(mean), torch.zeros_like(var))
        total, *kept = self._groups
        total += counts
        _merge(kept[0], kept[1], mean, var, counts / total.clamp(min=1))
        self._spreads.append(self._image_distance(means, variances, mean[0], var[0], self._floor_for(var[0])))

    def finish_calibration(self) -> None:
        if self._groups is None:
            # The layer never had a row for each image, so nothing is known of it: leave it alone.
            self.by_image.fill_(1e30)
            return
        counts, means, variances = self._groups
        self.source_mean.copy_(means[0])
        self.source_var.copy_(variances[0])
        self.floor.copy_(self._floor_for(variances[0]))
        self.by_image.copy_(torch.stack(self._spreads).mean())
        self.by_class.copy_(self._difference(means, variances)[2][counts[:, 0] > 0].max())
        self._groups, self._spreads = None, []


class AlignedBatchNorm(Statistics):
    """Moves the stored statistics as the input's have moved. It does not replace them with the input's."""

    def __init__(self, layer: nn.Module, call: Call, shared: Pass, calibrated: bool) -> None:
        super().__init__(layer, call)
        self.alignment = Alignment(self.mean, self.var, shared, calibrated)

    def adapt(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        self.alignment.observe(x)
        offset, growth = self.alignment.correction()
        mean, var = self.layer.running_mean, self.layer.running_var
        self.mean.copy_(torch.addcmul(mean + offset, growth, mean - self.alignment.source_mean))
        self.var.copy_(torch.addcmul(var, var + self.eps, growth * (growth + 2)).clamp(min=0))
        return self.normalize(x, self.mean, self.var, weight, bias)


def has_scale_and_shift(layer: Any) -> bool:
    """Whether this is a GroupNorm, LayerNorm or the like, whose output can be corrected and exported."""
    parts = [getattr(layer, name, None) for name in ("weight", "bias")]
    return is_norm(layer) and not is_batch_norm(layer) and all(isinstance(p, Tensor) and p.ndim == 1 for p in parts)


class AlignedOutput(nn.Module):
    """Corrects each channel of the output of a layer that stores no statistics."""

    def __init__(self, name: str, layer: Any, call: Call, shared: Pass) -> None:
        super().__init__()
        self.name, self.call = name, call
        # timm's fused layers pass through `drop` between normalising and activating.
        fused = hasattr(layer, "act") and hasattr(layer, "drop")
        self.patched = f"{name}.drop" if fused else name
        self._target = (layer.drop if fused else layer,)
        kind = type(layer).__name__
        self.channels_first = (
            "LayerNorm" not in kind or "2d" in kind or getattr(layer, "data_format", None) == "channels_first"
        )
        self.alignment = Alignment(torch.zeros_like(layer.bias), torch.ones_like(layer.bias), shared, True)

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        offset, growth = self.alignment.correction()
        scale = 1 / (1 + growth)
        return scale, (growth * self.alignment.source_mean - offset) * scale

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        (target,) = self._target
        output: Tensor = type(target).forward(target, *args, **kwargs)
        if self.call.mode == "stored":
            return output
        width = len(self.alignment.source_mean)
        first = output.shape[1] == width and (self.channels_first or output.shape[-1] != width)
        values = output if first else output.movedim(-1, 1)
        self.alignment.observe(values)
        scale, shift = self.scale_and_shift()
        if first:
            scale, shift = per_channel(scale, output), per_channel(shift, output)
        return torch.addcmul(shift, output, scale).to(output.dtype)
