"""How a picture becomes a model's input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from driftwise.data.images import MAX_PIXELS, Picture, by_band, for_model, size_of
from driftwise.errors import DriftwiseError
from driftwise.tasks.placement import Placement

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_SIZE = 8192
# A strip that is more times as long as it is wide is cut first: resizing all of it could take gigabytes.
_LONGEST_STRIP = 32
_MODES = ("center", "squash", "border", "letterbox", "within")
_LETTERBOX_GREY = 114
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")


@dataclass(frozen=True)
class Preprocessing:
    """Resize, centre-crop and scale to [0, 1], pixel for pixel as timm and torchvision do; then `normalize`.

    Attributes:
        size: The model's input as (height, width); one number means a square. None leaves images as they are.
        crop_fraction: Images are resized to `size / crop_fraction` before the crop.
        resize: That size in pixels instead, as torchvision and transformers state it.
        mode: "center" fits the shorter side, "border" the longer one (and pads), "squash" both. "within" keeps the
            whole image and its shape, as detectors do: the two numbers of `size` limit its shorter and longer side.
            "border" pads with the mean, and "letterbox" with YOLO's grey.
        antialias: False resizes as torch does without antialiasing.
        mean: Subtracted from the image: one number for each channel, or one for all.
        std: What the image is then divided by, in the same form.
        channels: 1 for grey, 3, or 4 for a model that takes a fourth band.
        value_range: The values in the files that stand for 0 and 1. By default, all that their type can hold.
    """

    size: tuple[int, int] | None = None
    crop_fraction: float = 1.0
    resize: tuple[int, int] | None = None
    mode: str = "center"
    interpolation: str = "bilinear"
    antialias: bool = True
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: int = 3
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name, kinds in (("crop_fraction", int | float), ("channels", int), ("antialias", int)):
            if not isinstance(getattr(self, name), kinds | np.generic):
                raise DriftwiseError(
                    f"{name} is {getattr(self, name)!r}: give one value, such as {getattr(Preprocessing, name)}."
                )
        # Numbers and lists, as flags and JSON give them, become tuples.
        lists = ("size", 2, int), ("resize", 2, int), ("mean", 0, float), ("std", 0, float), ("value_range", 2, float)
        for name, count, kind in lists:
            if (value := getattr(self, name)) is not None:
                try:
                    values = tuple(kind(number) for number in np.ravel(value))
                except (TypeError, ValueError, OverflowError):
                    values = ()
                count = count or self.channels
                values = values[:1] * count if len(set(values)) == 1 else values
                if len(values) != count:
                    raise DriftwiseError(f"{name} is {value}: give one number, or {count}.")
                object.__setattr__(self, name, values)
        sides = (*(self.size or ()), *(self.resize or ()))
        for name, valid, remedy in (
            ("channels", self.channels in (1, 3, 4), "1, 3 or 4"),
            ("value_range", 0 < np.diff(self.value_range or (0, 1))[0] < math.inf, "the lowest and the highest value"),
            ("size", all(1 <= side <= MAX_SIZE for side in sides), f"sizes from 1 to {MAX_SIZE} pixels"),
            ("resize", self.resize is None or self.size is not None, "a size as well"),
            ("crop_fraction", 0.1 <= self.crop_fraction <= 2, "a number from 0.1 to 2, such as 0.875"),
            ("mode", self.mode in _MODES, " or ".join(_MODES)),
            ("interpolation", self.interpolation in _INTERPOLATIONS, " or ".join(_INTERPOLATIONS)),
            ("mean", all(abs(value) <= 1 for value in self.mean), "the mean of images in [0, 1] (divide by 255)"),
            ("std", all(0 < value <= 2 for value in self.std), "the deviation of images in [0, 1], above 0"),
        ):
            if not valid:
                raise DriftwiseError(f"{name} is {getattr(self, name)!r}: give {remedy}.")

    @classmethod
    def from_timm(cls, config: Mapping[str, Any]) -> "Preprocessing":
        """From the result of `timm.data.resolve_model_data_config`."""
        channels, height, width = config["input_size"]
        return cls(
            size=(height, width),
            crop_fraction=config["crop_pct"],
            mode=config["crop_mode"],
            interpolation=config["interpolation"],
            mean=config["mean"],
            std=config["std"],
            channels=channels,
        )

    def summary(self) -> str:
        """Every step, in one sentence."""
        steps = [{1: "grey", 3: "RGB", 4: "4 bands"}[self.channels], "at the image's own size"]
        if self.size:
            kind = self.interpolation + ("" if self.antialias else " without antialiasing")
            before = self.resize or tuple(math.floor(side / self.crop_fraction) for side in self.size)
            cut = "" if before == self.size else f", cropped from {before[0]}x{before[1]}"
            steps[1] = f"size {self.size[0]}x{self.size[1]} ({self.mode}, {kind}{cut})"
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        values = " from [{:g}, {:g}]".format(*self.value_range) if self.value_range else ""
        return f"{', '.join(steps)}, scaled{values} to [0, 1], less the mean {mean}, divided by the std {std}."

    def __call__(self, picture: Picture) -> torch.Tensor:
        """The picture as float32 (channels, height, width) in [0, 1]."""
        return self.to_tensor(self.fit(picture))

    def normalize(self, images: torch.Tensor) -> torch.Tensor:
        """What the model takes, from one image or a batch in [0, 1]."""
        return (images - images.new_tensor(self.mean)[:, None, None]) / images.new_tensor(self.std)[:, None, None]

    def to_tensor(self, picture: Picture) -> torch.Tensor:
        if isinstance(picture, torch.Tensor):
            if self.channels > 1:
                return picture
            return (picture * picture.new_tensor([0.299, 0.587, 0.114])[:, None, None]).sum(0, keepdim=True)
        values = np.asarray(picture)[..., :3] if self.channels == 3 else np.asarray(picture.convert("L"))[..., None]
        return torch.from_numpy(values.transpose(2, 0, 1).astype(np.float32, order="C") / np.float32(255))

    def fit(self, picture: Picture) -> Picture:
        """All but `to_tensor`."""
        return self._fitted(for_model(picture, self.channels, self.value_range))

    def _fitted(self, picture: Picture) -> Picture:
        if self.size is None:
            return picture
        height, width = size_of(picture)
        scaled = self._scaled_size(self.size, height, width)
        if math.prod(scaled) > MAX_PIXELS:
            raise DriftwiseError(f"{width}×{height} pixels is too narrow a strip to resize. Crop it.")
        if self.mode == "center" and (middle := self._middle(self.size, height, width)) != (height, width):
            return self._fitted(self._cropped(picture, (height, width), middle))
        if scaled != (height, width):
            picture = self._resized(picture, scaled)
        return picture if self.input_size in (None, scaled) else self._cropped(picture, scaled, self.size)

    @property
    def input_size(self) -> tuple[int, int] | None:
        """None if it depends on the image."""
        return None if self.mode == "within" else self.size

    @property
    def keeps_whole_image(self) -> bool:
        uncropped = self.crop_fraction == 1 and self.resize in (None, self.size)
        return self.size is None or (self.mode != "center" and uncropped)

    def placement(self, picture: Picture) -> Placement:
        """Where the picture lies in the input, if this `keeps_whole_image`."""
        return self.placement_of(size_of(picture))

    def placement_of(self, own: tuple[int, int]) -> Placement:
        scaled = own if self.size is None else self._scaled_size(self.size, *own)
        return Placement(own, self.input_size or scaled, scaled)

    def _middle(self, size: tuple[int, int], height: int, width: int) -> tuple[int, int]:
        target = self.resize or size
        most = _LONGEST_STRIP * min(height, width) * math.ceil(max(target) / min(target))
        # As much is cut from each end, so that the centre stays where it is.
        return min(height, most + height % 2), min(width, most + width % 2)

    def _scaled_size(self, size: tuple[int, int], height: int, width: int) -> tuple[int, int]:
        high, wide = self.resize or (math.floor(side / self.crop_fraction) for side in size)
        if self.mode == "squash":
            return high, wide
        if self.mode == "center" and high == wide:  # torchvision truncates here, where timm rounds below.
            return (int(high * height / width), wide) if width <= height else (high, int(wide * width / height))
        if self.mode == "within":
            factor = min(min(size) / min(height, width), max(size) / max(height, width))
            # Detectors' own code truncates.
            return max(1, int(height * factor + 1e-6)), max(1, int(width * factor + 1e-6))
        ratio = (max if self.mode in ("border", "letterbox") else min)(height / high, width / wide)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def _resized(self, picture: Picture, size: tuple[int, int]) -> Picture:
        if self.interpolation not in ("bilinear", "bicubic") or (isinstance(picture, Image.Image) and self.antialias):
            resized = by_band(
                picture, lambda band: band.resize(size[::-1], Image.Resampling[self.interpolation.upper()])
            )
            return resized.clamp(0, 1) if isinstance(resized, torch.Tensor) else resized
        batch = Preprocessing().to_tensor(picture)[None]
        return functional.interpolate(batch, size, mode=self.interpolation, antialias=self.antialias)[0].clamp(0, 1)

    def _cropped(self, picture: Picture, scaled: tuple[int, int], size: tuple[int, int]) -> Picture:
        top, left = (
            round((has - wanted) / 2) if has >= wanted else -((wanted - has) // 2)
            for has, wanted in zip(scaled, size, strict=True)
        )
        fill = (self.mean if self.mode == "border" else (_LETTERBOX_GREY / 255 * (self.mode == "letterbox"),)) * 4
        if isinstance(picture, torch.Tensor):
            sides = -left, left + size[1] - scaled[1], -top, top + size[0] - scaled[0]
            return torch.stack([functional.pad(band, sides, value=fill[at]) for at, band in enumerate(picture)])
        canvas = Image.new("RGB", size[::-1], tuple(round(255 * value) for value in fill[:3]))
        canvas.paste(picture, (-left, -top))
        return canvas
