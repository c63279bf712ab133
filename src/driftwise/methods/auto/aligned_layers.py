"""Undoing a shift in each kind of normalisation layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core import Statistics
from driftwise.core.model.layers import is_batch_norm, is_norm
from driftwise.core.model.normalization import Call

LayerStatistics = Callable[[int, Tensor], tuple[Tensor, Tensor]]
"""From a layer's number and its values (rows, channels, ...) to the mean and variance to normalise them with."""


@dataclass
class Layers:
    """What the layers share: their stored statistics, and whom to ask for others during a forward pass."""

    stored: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    early: list[bool] = field(default_factory=list)
    """Whether each is in the model's first half."""
    statistics: LayerStatistics | None = None
    call: Call = field(default_factory=Call)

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
    """Its own `mean` and `var` stay the stored ones, and are no part of the state."""

    name: str

    def __init__(self, layer: nn.Module, call: Call, shared: Layers) -> None:
        super().__init__(layer, call)
        self.mean, self.var = nn.Buffer(self.mean, persistent=False), nn.Buffer(self.var, persistent=False)
        self.shared, self.index = shared, shared.enrol(self.mean, self.var)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A short way for the usual layer, whose arithmetic takes less time than Python's calls in a small model."""
        if type(self.layer) is not nn.BatchNorm2d:
            return super().forward(x, *args, **kwargs)
        own, ask = self.layer._parameters, self.shared.statistics
        mean, var = ask(self.index, x) if ask else (self._buffers["mean"], self._buffers["var"])
        if mean is None or mean.ndim > 1 or "weight" not in own:
            return super().forward(x)
        return torch.batch_norm(x, own["weight"], own["bias"], mean, var, False, 0.0, self.eps, True)

    def adapt(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        mean, var = ask(self.index, x) if (ask := self.shared.statistics) else (self.mean, self.var)
        if mean.ndim == 1:
            return self.normalize(x, mean, var, weight, bias)
        scale = (var + self.eps).rsqrt() * (1 if weight is None else weight)
        return _scaled(x, scale, (0 if bias is None else bias) - mean * scale)

    def fold_into(self, model: nn.Module, mean: Tensor, var: Tensor) -> None:
        layer: Any = model.get_submodule(self.name)
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(var)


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

    def __init__(self, name: str, layer: Any, call: Call, shared: Layers) -> None:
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
        if self.call.mode == "stored" or self.shared.statistics is None:
            return output
        first = output.shape[1] == self.width and (self.channels_first or output.shape[-1] != self.width)
        values = output if first else output.movedim(-1, 1)
        mean, var = self.shared.statistics(self.index, values)
        values = _scaled(values, scale := var.rsqrt(), -mean * scale)
        return values if first else values.movedim(1, -1)

    def fold_into(self, model: nn.Module, mean: Tensor, var: Tensor) -> None:
        layer: Any = model.get_submodule(self.name)
        layer.weight.copy_(layer.weight * var.rsqrt())
        layer.bias.copy_((layer.bias - mean) * var.rsqrt())
