"""What an adapter accepts as input. Everything here happens before a step, so refused input changes nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from driftwise.core.state import Stored
from driftwise.errors import DriftwiseError

Normalization = tuple[float | Sequence[float] | Tensor, float | Sequence[float] | Tensor]

# Noise or resampling may leave [0,1] somewhat; a wrong scale or a second normalisation leaves these bounds.
_LOWEST, _HIGHEST = -1.0, 2.0
# Where the range is not declared: no usual normalisation comes near this, and 0–255 images pass it.
_LARGEST_UNDECLARED = 32.0


class Intake(nn.Module):
    """Converts and checks batches, and maps between the model's input and [0,1] images."""

    stored = Stored("rejected", constant=("largest",))

    def __init__(
        self,
        normalization: Normalization | None,
        needs_images: bool,
        dtype: torch.dtype,
        volumes: bool = False,
        channels_last: bool = False,
    ) -> None:
        """`volumes` says that the model has 3-d convolutions, which take a clip's channels before its frames.
        With `channels_last`, which is the model's own layout then, a batch may come in either."""
        super().__init__()
        self.volumes, self.channels_last = volumes, channels_last
        self.declared = normalization is not None
        self.needs_images = needs_images
        mean, std = _parse(normalization if normalization is not None else (0.0, 1.0))
        self.normalization = [mean.tolist(), std.tolist()] if self.declared else None
        self.mean = nn.Buffer(mean.to(dtype), persistent=False)
        self.std = nn.Buffer(std.to(dtype), persistent=False)
        self.largest = nn.Buffer(torch.tensor(_LARGEST_UNDECLARED))
        self.rejected = nn.Buffer(torch.tensor(0))

    def channel_axis(self, x: Tensor) -> int:
        """1, or 2 for clips that come as (clips, frames, channels, height, width)."""
        if x.ndim != 5:
            return 1
        for channels in (len(self.mean),) if len(self.mean) > 1 else (3, 1):
            if axes := [axis for axis in (1, 2) if x.shape[axis] == channels]:
                return axes[0] if self.volumes else axes[-1]
        return 1 if self.volumes else 2

    def _per_channel(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shape = (-1, *[1] * (x.ndim - 1 - self.channel_axis(x)))
        return self.mean.view(shape), self.std.view(shape)

    def to_unit(self, x: Tensor) -> Tensor:
        mean, std = self._per_channel(x)
        return x * std + mean if self.declared else x

    def from_unit(self, images: Tensor) -> Tensor:
        mean, std = self._per_channel(images)
        return (images - mean) / std if self.declared else images

    def on_frames(self, change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply a function of a batch of images to `x`, or to its frames if it holds clips."""
        if x.ndim != 5:
            return change(x)
        frames = x.movedim(axis := self.channel_axis(x), 2)
        return change(frames.flatten(0, 1)).unflatten(0, (-1, frames.shape[1])).movedim(2, axis)

    def convert(self, batch: Any) -> Tensor:
        """`batch` as a tensor of the adapter's type, on its device."""
        if is_image_list(batch):
            batch = torch.stack(list(batch)) if batch else torch.empty(0)
        if isinstance(batch, np.ndarray) and batch.dtype.kind in "fiub":
            batch = torch.from_numpy(batch.copy())
        if not isinstance(batch, Tensor):
            raise DriftwiseError(f"A batch must be one tensor of images, without labels, not a {type(batch).__name__}.")
        x = batch.detach().clone() if batch.is_inference() else batch.detach()
        if x.shape[:1] == (0,):
            return x.to(self.mean)
        if self.channels_last and _has_channels_last(x):
            x = x.permute(0, 3, 1, 2).contiguous()
        wrong_channels = x.ndim > 1 and len(self.mean) not in (1, x.shape[self.channel_axis(x)])
        if x.ndim < 2 or not x.numel() or wrong_channels or (self.needs_images and x.ndim not in (4, 5)):
            raise DriftwiseError(f"Cannot take a batch of shape {tuple(x.shape)}. {shape_remedy(x)}")
        if x.is_floating_point():
            return x.to(self.mean)
        if x.dtype != torch.uint8 or not self.declared:
            raise DriftwiseError(
                f"The batch holds {x.dtype}. Pass the floats that the model takes; or pass uint8 images and make the "
                "adapter with normalization=(mean, std), which is (0, 1) for a model that takes [0,1] images."
            )
        return self.from_unit(x.to(self.mean) / 255)

    def allow_range_of(self, source_images: Tensor) -> None:
        """The source data shows what the model takes."""
        self.largest.copy_(self.largest.maximum(4 * source_images.abs().max()))

    def inspect(self, x: Tensor) -> list[bool]:
        """Whether each image is finite, with one read from the device. Raises if the values have the wrong range."""
        channels = x.movedim(self.channel_axis(x), 1).flatten(2) if x.ndim > 2 else x[:, None]
        bounds = self.to_unit(torch.stack([channels.amin(2), channels.amax(2)], 2)).flatten(1)
        read = torch.cat([bounds, self.largest.expand(len(x), 1)], 1).cpu().numpy()
        finite = np.isfinite(read).all(1)
        if x.ndim >= 4 and finite.any():
            self._check_range(read[finite, :-1].min(), read[finite, :-1].max(), read[0, -1])
        return finite.tolist()

    def _check_range(self, low: float, high: float, largest: float) -> None:
        found = f"The batch has values from {low:.3g} to {high:.3g}"
        outside = low < _LOWEST or high > _HIGHEST
        if self.declared and outside:
            raise DriftwiseError(
                f"{found} once its normalisation is undone, not 0 to 1. Pass (image − mean) / std for images in [0,1], "
                "or uint8 images."
            )
        if not self.declared and max(-low, high) > largest:
            raise DriftwiseError(
                f"{found}. Divide 0–255 images by 255 and normalise them as in training. If the model does take "
                "0–255, make the adapter with normalization=(0, 1 / 255)."
            )
        if self.needs_images and outside:
            raise DriftwiseError(
                f"{found}, and this method augments images in [0,1]. Make the adapter with normalization=(mean, std) "
                "to say how they were normalised."
            )


def is_image_list(batch: Any) -> bool:
    """Whether this is a batch as torchvision's detectors take it: a list of (channels, height, width)."""
    return isinstance(batch, list | tuple) and all(isinstance(image, Tensor) and image.ndim == 3 for image in batch)


def _has_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[-1] in (1, 3, 4) and x.shape[1] not in (1, 3)


def shape_remedy(x: Tensor) -> str:
    if _has_channels_last(x):
        return "Its channels seem to come last: pass batch.permute(0, 3, 1, 2)."
    if x.ndim == 3 and x.shape[0] in (1, 3):
        return "If it is a single image, pass image[None]."
    return "Pass (images, channels, height, width), with the channels and size that the model was trained on."


def as_mask(overlay: Any) -> Tensor:
    mask = overlay.numpy(force=True) if isinstance(overlay, Tensor) else np.asarray(overlay)
    if mask.ndim != 2 or mask.dtype.kind not in "fiub" or mask.all():
        raise DriftwiseError(
            "overlay= must be an array (height, width) that is true on clocks and logos, and false on the picture."
        )
    return torch.from_numpy(mask != 0)


def _parse(normalization: Normalization) -> tuple[Tensor, Tensor]:
    remedy = "normalization must be (mean, std): numbers, or one number a channel, with std above 0."
    try:
        mean, std = (torch.as_tensor(part, dtype=torch.float64).flatten().cpu() for part in normalization)
        mean, std = torch.broadcast_tensors(mean, std)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DriftwiseError(remedy) from error
    if not (len(std) and (std > 0).all() and (mean + std).isfinite().all()):
        raise DriftwiseError(remedy)
    return mean.clone(), std.clone()
