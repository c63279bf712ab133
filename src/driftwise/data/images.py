"""Pictures: images and arrays as people have them, and their bands and values as a model takes them."""

import warnings
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from PIL import Image

from driftwise.errors import DriftwiseError, DriftwiseWarning

# RGB or RGBA with 8 bits a band, or a sensor's own values as uint8, uint16 or floats (3 or 4, height, width).
Picture: TypeAlias = Image.Image | torch.Tensor

MAX_PIXELS = 80_000_000
_WHITE = {torch.uint8: 255, torch.uint16: 65535}


def check_size(width: float, height: float, name: object) -> None:
    if width * height > MAX_PIXELS:
        raise DriftwiseError(
            f"{name} has {width:.0f}×{height:.0f} pixels, past the limit of {MAX_PIXELS:,}. Scale it down or tile it."
        )


def to_rgb(image: Image.Image, name: object) -> Picture:
    if image.mode.startswith("I") or image.mode == "F":
        return from_values(np.asarray(image), name)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def from_values(values: np.ndarray, name: object) -> torch.Tensor:
    """From (height, width) or (height, width, bands). Whole numbers that fit are taken to have 16 bits."""
    values = values.reshape(*values.shape[:2], -1)
    if values.shape[2] == 2:
        raise DriftwiseError(f"{name} has 2 bands. Save it with 1, 3 or 4.")
    fits = values.dtype.kind in "ui" and values.min() >= 0 and values.max() <= 65535
    kind = np.uint8 if values.dtype == np.uint8 else np.uint16 if fits else np.float32
    tensor = torch.from_numpy(values.astype(kind)).permute(2, 0, 1)
    return tensor.expand(3, -1, -1) if len(tensor) == 1 else tensor


def to_picture(image: object, name: object) -> Picture:
    """Accept a PIL image, or an array or tensor with its channels first, last or left out."""
    if isinstance(image, Image.Image):
        return to_rgb(image, name)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    values = np.asarray(image)
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim == 3 and values.shape[0] in (1, 3, 4) and values.shape[2] not in (1, 3):
        values = values if values.shape[0] == values.shape[2] else values.transpose(1, 2, 0)
    if values.ndim != 3 or values.shape[2] not in (1, 3, 4) or not values.size or values.dtype.kind not in "uif":
        raise DriftwiseError(
            f"{name} is {values.dtype} of shape {values.shape}, which is no image. "
            "Give height×width, with 1, 3 or 4 channels first or last."
        )
    check_size(values.shape[1], values.shape[0], name)
    if values.dtype not in (np.uint8, np.uint16):
        floating = values.dtype.kind == "f"
        # NaN passes both comparisons on purpose: adapters report such frames themselves.
        finite = values[np.isfinite(values)]
        if (finite < -1e-3).any() or (finite > (1.001 if floating else 255)).any():
            raise DriftwiseError(
                f"{name} has {values.dtype} values from {finite.min():.3g} to {finite.max():.3g}. Give uint8, "
                "or floats in [0, 1] that are not normalised: the model's preprocessing does that."
            )
        values = values if floating else values.astype(np.uint8)
    if values.dtype != np.uint8 or values.shape[2] == 4:
        return from_values(values, name)
    return to_rgb(Image.fromarray(values[..., 0] if values.shape[2] == 1 else values), name)


def for_model(picture: Picture, channels: int, value_range: tuple[float, float] | None) -> Picture:
    """8-bit RGB, or floats in [0, 1]. A fourth band is kept only if the model takes it."""
    if isinstance(picture, Image.Image) and (channels == 4 or value_range):
        picture = from_values(np.asarray(picture), "The image")
    if isinstance(picture, Image.Image):
        if picture.mode == "RGBA" and np.asarray(picture)[..., 3].min() < 255:
            _note_fourth_band("is taken for transparency, and they are laid on white")
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    if len(picture) < channels:
        raise DriftwiseError("The model takes 4 bands, and the image has fewer. Give TIFF or PNG files with all four.")
    low, high = value_range or (0, _WHITE.get(picture.dtype, 1))
    unit = (picture.float() - low) / (high - low)
    if len(unit) == 4 and channels < 4:
        # Transparency is all or nothing in most pixels, and a sensor's band is not.
        is_alpha = float(((unit[3] == 0) | (unit[3] == 1)).float().mean()) > 0.5
        if unit[3].min() < 1:
            _note_fourth_band("is taken for transparency, and they are laid on white" if is_alpha else "is left out")
        unit = unit[:3] * unit[3] + 1 - unit[3] if is_alpha else unit[:3]
    if not value_range and ((unit < -1e-3) | (unit > 1.001)).any():
        finite = unit[unit.isfinite()]
        raise DriftwiseError(
            f"The image has values from {finite.min():g} to {finite.max():g}. Say which stand for 0 and 1 in the "
            "model's training, with --value-range LOW,HIGH."
        )
    return unit.clamp_(0, 1)


def _note_fourth_band(outcome: str) -> None:
    message = f"Some images have a fourth band, which {outcome}. For a model that takes it, give --channels 4."
    warnings.warn(message, DriftwiseWarning, stacklevel=1)


def by_band(picture: Picture, change: Callable[[Image.Image], Image.Image]) -> Picture:
    """One of Pillow's operations. It has no colour image of more than 8 bits, so those go band by band."""
    if isinstance(picture, Image.Image):
        return change(picture)
    bands = [np.asarray(change(Image.fromarray(band))) for band in picture.float().numpy()]
    changed = torch.from_numpy(np.stack(bands))
    return changed if picture.is_floating_point() else changed.round().clamp(0, _WHITE[picture.dtype]).to(picture.dtype)


def size_of(picture: Picture) -> tuple[int, int]:
    """Height and width."""
    return (picture.shape[1], picture.shape[2]) if isinstance(picture, torch.Tensor) else picture.size[::-1]


def to_pil(picture: Picture) -> Image.Image:
    """To show a picture that `for_model` gave."""
    if isinstance(picture, Image.Image):
        return picture
    return Image.fromarray(
        (picture[:3].expand(3, -1, -1).nan_to_num().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy()
    )
