"""Which statistics a BatchNorm layer normalises with, changed without losing anything else that the layer does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from driftwise.core.execution.tracing import is_tracing
from driftwise.core.state import Stored

Mode = Literal["observe", "aside", "recall", "stored"]


@dataclass
class Call:
    """How the layers of one network treat the forward pass in progress."""

    mode: Mode = "observe"
    """observe: adapt to this batch. aside: the batch is no test input (a view, exemplars), so it must not show in an
    export. recall: use the statistics kept so far and change nothing. stored: be the original layer."""
    mask: Tensor | None = None
    """Only these rows shape the statistics, as if the others had been dropped."""
    views: int = 1
    """The rows are this many batches end to end, each with statistics of its own."""
    images: int = 1
    """How many images or clips went into the model. A layer may get several rows for each."""

    def by_image(self, x: Tensor) -> Tensor | None:
        """A layer's input (rows, channels, ...) with one row for each image, or None if its rows do not divide so.

        Models fold a clip's frames, or an image's windows or crops, into the batch. They come back as a dimension
        after the channels. An image's rows are taken to be neighbours, as `flatten` and `reshape` leave them.
        """
        if x.shape[0] == self.images:
            return x
        return x.unflatten(0, (self.images, -1)).transpose(1, 2) if len(x) and len(x) % self.images == 0 else None


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def moments(x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance over the rows in `mask`, in float32 or better."""
    precise = torch.promote_types(x.dtype, torch.float32)
    if mask is None and not (x.requires_grad or is_tracing()) and x.dtype == precise:
        # BatchNorm's own kernel: several times faster than var_mean on a CPU, but it has no gradient.
        return torch.batch_norm_update_stats(x, None, None, 0.0)
    x = x.to(precise)
    dims = [0, *range(2, x.ndim)]
    if mask is None:
        mean = x.mean(dims)
        return mean, (x - per_channel(mean, x)).square().mean(dims)
    weights = mask.to(precise).view(-1, *[1] * (x.ndim - 1))
    count = (weights.sum() * x[0, 0].numel()).clamp(min=1)
    mean = (x * weights).sum(dims) / count
    return mean, ((x - per_channel(mean, x)).square() * weights).sum(dims) / count


def symmetric_kl(mean_a: Tensor, var_a: Tensor, mean_b: Tensor, var_b: Tensor, eps: float) -> Tensor:
    """KL(a‖b) + KL(b‖a) between Gaussians, averaged over the channels."""
    a, b, gap = var_a + eps, var_b + eps, (mean_a - mean_b).square()
    return (0.5 * ((a + gap) / b + (b + gap) / a)).mean() - 1


class Statistics(nn.Module):
    """Stands in for the forward pass of one BatchNorm layer. Subclasses say in `adapt` what to normalise with.

    `mean` and `var` start as the layer's stored statistics. They are what "recall" uses and what an export gets.
    """

    layer: Any
    stored = Stored("mean", "var")

    def __init__(self, layer: nn.Module, call: Call) -> None:
        super().__init__()
        # The layer belongs to the model; registering it here too would list its state twice.
        object.__setattr__(self, "layer", layer)
        self.call = call
        # Some detectors have none, but a batch's own variance can be 0.
        self.eps: float = getattr(layer, "eps", 1e-5) or 1e-12
        self.mean = nn.Buffer(self.layer.running_mean.clone())
        self.var = nn.Buffer(self.layer.running_var.clone())

    def adapt(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Normalise `x` (rows, channels, ...), then scale and shift it."""
        raise NotImplementedError

    def normalize(self, x: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if not (mean.requires_grad or var.requires_grad):
            return F.batch_norm(x, mean, var, weight, bias, False, 0.0, self.eps)
        scale = (var + self.eps).rsqrt() if weight is None else (var + self.eps).rsqrt() * weight
        shift = -mean * scale if bias is None else bias - mean * scale
        return torch.addcmul(per_channel(shift, x), x, per_channel(scale, x)).to(x.dtype)

    def keep(self, mean: Tensor, var: Tensor, rate: Any = 1.0) -> None:
        """Move the kept statistics towards these, by a share that is a number or a tensor."""
        self.mean.lerp_(mean.detach(), rate)
        self.var.lerp_(var.detach(), rate)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer, original = self.layer, type(self.layer).forward
        if self.call.mode == "stored":
            return original(layer, x, *args, **kwargs)
        if original in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
            return self._normalized(x, layer.weight, layer.bias)
        if isinstance(layer, _BatchNorm):
            # A subclass does more than normalise (timm's carry an activation), so only that one call is replaced.
            with _ReplaceBatchNorm(self._normalized) as replacement:
                output = original(layer, x, *args, **kwargs)
            if replacement.happened:
                return output
        # The layer does its own arithmetic, so it gets input that has the very statistics which it stores.
        as_stored = self._normalized(x, (layer.running_var + self.eps).sqrt(), layer.running_mean)
        return original(layer, as_stored, *args, **kwargs)

    def _normalized(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.call.mode == "recall":
            # Copies, since a later pass may change the buffers before this one's gradient is taken.
            return self.normalize(x, self.mean.clone(), self.var.clone(), weight, bias)
        return self.adapt(x, weight, bias)


class _ReplaceBatchNorm(TorchFunctionMode):
    def __init__(self, replacement: Callable[[Tensor, Tensor | None, Tensor | None], Tensor]) -> None:
        super().__init__()
        self.replacement = replacement
        self.happened = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        self.happened = True
        # F.batch_norm hands these two on by keyword, however it was called.
        return self.replacement(args[0], kwargs["weight"], kwargs["bias"])


class BatchStatistics(Statistics):
    """This call's own mean and biased variance, with gradients through both. A running average is kept for export."""

    rate = 0.1

    def adapt(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        call = self.call
        values_per_row = x.shape[2:].numel()
        if values_per_row * len(x) <= call.views:
            # One value has no spread, and normalising by it would erase the image.
            return self.normalize(x, self.mean.clone(), self.var.clone(), weight, bias)
        if call.views > 1:
            views = x.unflatten(0, (call.views, -1))
            return self._adapt_views(views, weight, bias).flatten(0, 1)
        if call.mask is not None:
            mask = call.mask[:, None].expand(-1, len(x) // len(call.mask)).flatten()
            mean, var = moments(x, mask)
            enough = mask.sum() * values_per_row > 1
            return self.normalize(x, mean.where(enough, self.mean), var.where(enough, self.var), weight, bias)
        kept_mean, kept_var = (self.mean, self.var) if call.mode == "observe" else (None, None)
        return F.batch_norm(x, kept_mean, kept_var, weight, bias, True, self.rate, self.eps)

    def _adapt_views(self, views: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        precise = views.to(self.mean.dtype)
        dims = [1, *range(3, views.ndim)]
        centred = precise - precise.mean(dims, keepdim=True)
        scale = (centred.square().mean(dims, keepdim=True) + self.eps).rsqrt()
        if weight is not None:
            scale = scale * per_channel(weight, views[0])
        output = centred * scale if bias is None else torch.addcmul(per_channel(bias, views[0]), centred, scale)
        return output.to(views.dtype)
