"""Undoing a shift in each kind of normalisation layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core import Statistics
from driftwise.core.execution.tracing import is_tracing
from driftwise.core.model.layers import is_batch_norm, is_norm
from driftwise.core.model.normalization import Call

LayerStatistics = Callable[[int, Tensor], tuple[Tensor, Tensor]]
"""From a layer's number and its values (rows, channels, ...) to the mean and variance to normalise them with."""


@dataclass
class Pass:
    """What the layers share: their stored statistics, and whom to ask for others during a forward pass."""

    stored: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    statistics: LayerStatistics | None = None
    rows_are_images: bool = True
    """Whether every layer has so far had one row for each image, so that each image can have statistics of its own."""
    fused: set[int] = field(default_factory=set)
    """The layers whose work the convolutions before them do in this pass."""

    def ask(self, index: int, x: Tensor, call: Call) -> tuple[Tensor, Tensor] | None:
        if not is_tracing() and len(x) != call.images:
            self.rows_are_images = False
        return self.statistics(index, x) if self.statistics else None

    def enrol(self, mean: Tensor, var: Tensor) -> int:
        self.stored.append((mean, var))
        return len(self.stored) - 1

    @contextmanager
    def using(self, statistics: LayerStatistics | None) -> Iterator[None]:
        self.statistics = statistics
        try:
            yield
        finally:
            self.statistics = None


class AlignedBatchNorm(Statistics):
    """Its own `mean` and `var` are filled only for an export, and are no part of the state."""

    def __init__(self, layer: nn.Module, call: Call, shared: Pass) -> None:
        super().__init__(layer, call)
        self.mean, self.var = nn.Buffer(self.mean, persistent=False), nn.Buffer(self.var, persistent=False)
        self.shared, self.index = shared, shared.enrol(self.mean, self.var)

    def adapt(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.index in self.shared.fused:
            return x
        mean, var = self.shared.ask(self.index, x, self.call) or (self.layer.running_mean, self.layer.running_var)
        if mean.ndim == 1:
            return self.normalize(x, mean, var, weight, bias)
        scale = (var + self.eps).rsqrt() * (1 if weight is None else weight)
        return _scaled(x, scale, (0 if bias is None else bias) - mean * scale)


def _scaled(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`x` (rows, channels, ...) with a scale and a shift for each channel, or for each image and channel."""
    size = (*scale.shape, *[1] * (x.ndim - 2))
    return torch.addcmul(shift.view(size), x, scale.view(size)).to(x.dtype)


def has_scale_and_shift(layer: nn.Module) -> bool:
    """Whether this is a GroupNorm, LayerNorm or the like, with a scale and a shift for each channel."""
    parts = [getattr(layer, name, None) for name in ("weight", "bias")]
    return is_norm(layer) and not is_batch_norm(layer) and all(isinstance(p, Tensor) and p.ndim == 1 for p in parts)


class AlignedOutput(nn.Module):
    """Corrects the output of a layer that stores no statistics, as a BatchNorm after it with mean 0 and variance 1."""

    def __init__(self, name: str, layer: Any, call: Call, shared: Pass) -> None:
        super().__init__()
        self.name, self.call, self.width = name, call, len(layer.bias)
        # timm's fused layers pass through `drop` between normalising and activating.
        fused = hasattr(layer, "act") and hasattr(layer, "drop")
        self.patched = f"{name}.drop" if fused else name
        # In a tuple, since the layer belongs to the model.
        self._target = (layer.drop if fused else layer,)
        kind = type(layer).__name__
        self.channels_first = (
            "LayerNorm" not in kind or "2d" in kind or getattr(layer, "data_format", None) == "channels_first"
        )
        self.shared, self.index = shared, shared.enrol(torch.zeros_like(layer.bias), torch.ones_like(layer.bias))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        (target,) = self._target
        output: Tensor = type(target).forward(target, *args, **kwargs)
        if self.call.mode == "stored":
            return output
        first = output.shape[1] == self.width and (self.channels_first or output.shape[-1] != self.width)
        values = output if first else output.movedim(-1, 1)
        if (statistics := self.shared.ask(self.index, values, self.call)) is None:
            return output
        mean, var = statistics
        values = _scaled(values, scale := var.rsqrt(), -mean * scale)
        return values if first else values.movedim(1, -1)

    def fold_into(self, model: nn.Module, mean: Tensor, var: Tensor) -> None:
        layer: Any = model.get_submodule(self.name)
        layer.weight.copy_(layer.weight * var.rsqrt())
        layer.bias.copy_((layer.bias - mean) * var.rsqrt())
