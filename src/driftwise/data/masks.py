"""Mask files: grey values, palette indices or listed colours, as class numbers."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from driftwise.data.annotations import USUALLY_IGNORED, Annotation
from driftwise.data.class_files import class_file, read_class_table
from driftwise.data.image_files import loaded, note_unclear_turn, orientation_of, turned
from driftwise.data.images import check_size
from driftwise.data.readers import cityscapes
from driftwise.data.text import read_text, tidy
from driftwise.errors import DriftwiseError

Colours = Mapping[tuple[int, ...], int]
Reading = Literal["numbers", "colours", "black and white"]
"""What the grey values of a data set's masks are. With "colours", they stand in the table of colours."""

_FORMATS = ("PNG", "BMP", "GIF", "PPM", "TIFF", "JPEG")
_VOC_BORDER = (224, 224, 192)
_DARK = 64


@dataclass(frozen=True, eq=False)
class MaskFile(Annotation):
    colours: Colours
    reading: Reading
    image: Path

    def read(self, size: tuple[int, int]) -> np.ndarray:
        stored, orientation = open_mask(self.file)
        mask = _upright(stored, orientation, self.image, size)
        if mask.size[::-1] != size:
            raise DriftwiseError(
                f"The mask {self.file} is {mask.width}×{mask.height}, and its image {size[1]}×{size[0]}. "
                "Save both at one size; resize a mask with nearest-neighbour interpolation."
            )
        if self.reading == "black and white":
            return self.legend.labels(USUALLY_IGNORED * (np.asarray(mask.convert("L")) > 127), self.file)
        if stored.format == "JPEG":
            raise DriftwiseError(
                f"The mask {self.file} is a JPEG file, which changes the values along every border. That is mended "
                "only in black-and-white masks. Export the masks as PNG."
            )
        numbers = mask_numbers(mask.convert("RGB") if self.reading == "colours" else mask, self.colours, self.file)
        return self.legend.labels(
            cityscapes.train_ids(numbers) if cityscapes.has_label_ids(self.file) else numbers, self.file
        )

    def fingerprint(self) -> bytes:
        try:
            return self.file.read_bytes()
        except OSError as error:
            raise DriftwiseError(f"Cannot read the mask {self.file}: {error.strerror}. Check the file.") from error


def open_mask(path: Path) -> tuple[Image.Image, int]:
    """As it is stored, with its EXIF orientation."""
    try:
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            check_size(*image.size, path)
            stored, orientation = loaded(image)
            stored.format = image.format
            return stored, orientation
    except DriftwiseError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        cause = "it is no PNG, BMP, GIF or TIFF file" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DriftwiseError(f"Cannot read the mask {path}: {cause}. Export it as PNG.") from error


def _upright(mask: Image.Image, orientation: int, image: Path, size: tuple[int, int]) -> Any:
    """By its own EXIF turn. Without one, it was drawn on the image as that is shown, unless its size says otherwise."""
    if orientation == 1 and (orientation := orientation_of(image)) != 1 and mask.size[::-1] == size:
        if orientation < 5 or size[0] == size[1]:
            note_unclear_turn()
        return mask
    upright: Any = turned(mask, orientation)
    return upright if upright.size[::-1] == size else mask


def is_black_and_white(greys: np.ndarray, is_jpeg: bool) -> bool:
    """From the count of each grey value: whether they are 0 and 255, with strays from compression or resizing."""
    has_strays = greys[200:].any() if is_jpeg else np.count_nonzero(greys[200:255]) > 2
    return bool(has_strays and greys[:32].sum() + greys[224:].sum() > 0.9 * greys.sum())


def mask_numbers(image: Image.Image, colours: Colours, path: Path) -> np.ndarray:
    """(height, width) class numbers."""
    if len(image.getbands()) == 1 and not (image.mode == "P" and (colours or _is_packed_grey(image))):
        values = np.asarray(image)
        numbers = np.nan_to_num(values).astype(np.int32)
        if (numbers != values).any() or numbers.min() < 0:
            raise DriftwiseError(f"The mask {path} has negative or fractional values. Save class numbers from 0.")
        return numbers
    rgb = np.asarray(image.convert("RGBA"))[..., :3].astype(np.int32)
    if not colours and (rgb == rgb[..., :1]).all():
        return rgb[..., 0]
    present, places = np.unique(rgb @ np.array([1 << 16, 1 << 8, 1], dtype=np.int32), return_inverse=True)
    found = [tuple(code.to_bytes(3)) for code in present.tolist()]
    known = {_VOC_BORDER: USUALLY_IGNORED, **colours} if colours else {}
    if unknown := [colour for colour in found if colour not in known]:
        raise DriftwiseError(
            f"The mask {path} has the colour {unknown[-1]}, which stands for no class. Save masks with class numbers "
            "as grey values or palette indices, or list the colours as name:red,green,blue in a file for "
            "--mask-classes."
        )
    return np.array([known[colour] for colour in found], dtype=np.int32)[places].reshape(rgb.shape[:2])


def _is_packed_grey(image: Image.Image) -> bool:
    """A PNG optimiser turns a mask's few grey values into a palette. No palette that is meant to be seen is so dark."""
    used = np.array(image.getpalette() or [0, 0, 0]).reshape(-1, 3).take(np.unique(np.asarray(image)), 0, mode="clip")
    greys = used[used[:, 0] != USUALLY_IGNORED, 0]
    return bool((used == used[:, :1]).all() and 0 < greys.max(initial=0) < _DARK)


def read_mask_classes(given: str) -> tuple[dict[int, str], Colours]:
    """Names in any form that `--classes` takes, or names and colours as in CVAT's labelmap.txt."""
    file = class_file(given)
    lines = read_text(file[0]).splitlines() if file else []
    lines = [line for line in lines if line.strip() and not line.startswith("#")]
    rows = [re.fullmatch(r"([^:]+):\s*(?:(\d+),\s*(\d+),\s*(\d+))?\s*(?::.*)?", line) for line in lines]
    if not any(row and (row[2] or row[0].count(":") > 1) for row in rows):
        return read_class_table(given), {}
    colours: dict[tuple[int, ...], int] = {}
    for number, (line, row) in enumerate(zip(lines, rows, strict=True)):
        if row is None or (row[2] and colours.setdefault(tuple(map(int, row.groups()[1:])), number) != number):
            raise DriftwiseError(f"In {given}, the line {line!r} is not name:red,green,blue with a colour of its own.")
    return dict(enumerate(tidy(row[1]) for row in rows if row)), colours


def class_colours(labels: ArrayLike) -> np.ndarray:
    """A light RGB colour for each class number. Neighbouring numbers are far apart in hue."""
    numbers = np.asarray(labels)[..., None]
    hues = (0.58 + numbers * 0.381966) * 6
    pure = np.clip(np.abs((hues + np.array([0, 4, 2])) % 6 - 3) - 1, 0, 1)
    saturation, value = 0.9 - 0.4 * (numbers // 5 % 2), 1 - 0.25 * (numbers // 8 % 2)
    return (255 * value * (1 - saturation * (1 - pure))).astype(np.uint8)


def encode_mask(mask: np.ndarray) -> bytes:
    """A PNG file whose values are the class numbers: with a palette, or with 16 bits past 255 classes.

    No class, which is -1, becomes the highest value.
    """
    image = Image.fromarray(mask.astype(np.uint8 if mask.max() < 256 - (mask.min() < 0) else np.uint16))
    if image.mode == "L":
        image.putpalette(class_colours(np.arange(256)).tobytes())
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
