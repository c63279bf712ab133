"""Turning image files and arrays, as people have them, into upright RGB pictures."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
import torch
from PIL import ExifTags, Image

from driftwise.errors import DriftwiseError

# A decoded image: RGB with 8 bits a channel, or a float tensor (3, height, width) in [0, 1].
Picture: TypeAlias = Image.Image | torch.Tensor

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow goes by content, not by name, and would hand a PostScript file to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
# What makes a picture upright, for each EXIF orientation. Only 6 and 8 are not their own inverse.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AS_STORED = _UPRIGHT | {6: _UPRIGHT[8], 8: _UPRIGHT[6]}


def check_size(width: float, height: float, name: object) -> None:
    if width * height > MAX_PIXELS:
        raise DriftwiseError(
            f"{name} has {width:.0f}×{height:.0f} pixels, past the limit of {MAX_PIXELS:,}. Scale it down or tile it."
        )


def open_image(file: str | os.PathLike[str] | IO[bytes], name: object = None, upright: bool = True) -> Image.Image:
    """Decode a file as an image viewer would show it."""
    name = name or file
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that has a quarter turn.
        with (
            Path(file).open("rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as content,
            Image.open(content, formats=_FORMATS) as image,
        ):
            check_size(*image.size, name)
            # Not exif_transpose, which writes all the tags again, and so fails on any that has an unusual type.
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            image.load()
            turns = _UPRIGHT if upright else {}
            if image.format == "TIFF":  # Pillow has turned it already.
                turns = {} if upright else _AS_STORED
            return to_rgb(image.transpose(turns[orientation]) if orientation in turns else image.copy(), name)
    except DriftwiseError:
        raise
    except Image.DecompressionBombError as error:
        raise DriftwiseError(f"{name} is past the limit of {MAX_PIXELS:,} pixels. Scale it down or tile it.") from error
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        cause = "its content is in no known image format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DriftwiseError(f"Cannot read the image {name}: {cause}. Replace the file, or remove it.") from error


def to_rgb(image: Image.Image, name: object) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips these at 255, which turns a 16-bit image white.
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise DriftwiseError(f"{name} has values outside 0 to {white}. Save it with 8 or 16 bits a channel.")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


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
    if values.dtype == np.uint16:
        values = np.rint(values / 257).astype(np.uint8)
    if values.dtype != np.uint8:
        floating = values.dtype.kind == "f"
        # NaN passes both comparisons on purpose: adapters report such frames themselves.
        finite = values[np.isfinite(values)]
        if (finite < -1e-3).any() or (finite > (1.001 if floating else 255)).any():
            raise DriftwiseError(
                f"{name} has {values.dtype} values from {finite.min():.3g} to {finite.max():.3g}. Give uint8, "
                "or floats in [0, 1] that are not normalised: the model's preprocessing does that."
            )
        if floating:
            tensor = torch.from_numpy(values.astype(np.float32)).permute(2, 0, 1)
            return tensor[:3] * tensor[3] + 1 - tensor[3] if len(tensor) == 4 else tensor.expand(3, -1, -1)
        values = values.astype(np.uint8)
    return to_rgb(Image.fromarray(values[..., 0] if values.shape[2] == 1 else values), name)


def size_of(picture: Picture) -> tuple[int, int]:
    """Height and width."""
    return (picture.shape[1], picture.shape[2]) if isinstance(picture, torch.Tensor) else picture.size[::-1]


def to_pil(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    return Image.fromarray((picture.nan_to_num().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy())
