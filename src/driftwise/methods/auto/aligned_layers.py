"""Undoing a shift in each kind of normalisation layer."""

from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core import Statistics
from driftwise.core.model.layers import is_batch_norm, is_norm
from driftwise.core.model.normalization import Call, per_channel
from driftwise.methods.auto.alignment import Alignment, Pass, Shift


class AlignedBatchNorm(Statistics):
    """Moves the stored statistics as the input's have moved from the source's, which is not to replace them."""

    def __init__(self, layer: nn.Module, call: Call, shared: Pass, calibrated: bool) -> None:
        super().__init__(layer, call)
        self.alignment = Alignment(self.mean, self.var, shared, calibrated)

    def adapt(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        offset, log_scale = self.alignment.observe(x)
        mean, var = self.layer.running_mean, self.layer.running_var
        self.mean.copy_(offset.add_(mean).addcmul_(log_scale.expm1(), mean - self.alignment.source_mean))
        self.var.copy_(log_scale.exp().square_().mul_(var))
        return self.normalize(x, self.mean, self.var, weight, bias)


def has_scale_and_shift(layer: nn.Module) -> bool:
    """Whether this is a GroupNorm, LayerNorm or the like, with a scale and a shift for each channel."""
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
        # In a tuple, since the layer belongs to the model.
        self._target = (layer.drop if fused else layer,)
        kind = type(layer).__name__
        self.channels_first = (
            "LayerNorm" not in kind or "2d" in kind or getattr(layer, "data_format", None) == "channels_first"
        )
        self.alignment = Alignment(torch.zeros_like(layer.bias), torch.ones_like(layer.bias), shared, calibrated=True)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        (target,) = self._target
        output: Tensor = type(target).forward(target, *args, **kwargs)
        if self.call.mode == "stored":
            return output
        width = len(self.alignment.source_mean)
        first = output.shape[1] == width and (self.channels_first or output.shape[-1] != width)
        scale, shift = self._undoing(self.alignment.observe(output if first else output.movedim(-1, 1)))
        if first:
            scale, shift = per_channel(scale, output), per_channel(shift, output)
        return torch.addcmul(shift, output, scale).to(output.dtype)

    def fold_into(self, model: nn.Module) -> None:
        layer: Any = model.get_submodule(self.name)
        scale, shift = self._undoing(self.alignment.shift())
        layer.weight.copy_(layer.weight * scale)
        layer.bias.copy_(layer.bias * scale + shift)

    def _undoing(self, shift: Shift) -> tuple[Tensor, Tensor]:
        scale = (-shift.log_scale).exp()
        return scale, (self.alignment.source_mean * shift.log_scale.expm1() - shift.offset) * scale
