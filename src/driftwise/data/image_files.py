"""Decoding image files, with all their bits and bands."""

import io
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from driftwise.data.images import MAX_PIXELS, Picture, by_band, check_size, from_values, to_rgb
from driftwise.errors import DriftwiseError, DriftwiseWarning

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow goes by content, not by name, and would hand a PostScript file to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_AT = 24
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


def open_image(file: str | os.PathLike[str] | IO[bytes], name: object = None, upright: bool = True) -> Picture:
    """Turned as an image viewer would show it, unless it is not to be `upright`."""
    picture, orientation = open_as_stored(file, name)
    return turned(picture, orientation) if upright else picture


def open_as_stored(file: str | os.PathLike[str] | IO[bytes], name: object = None) -> tuple[Picture, int]:
    """The picture, and its EXIF orientation."""
    name = name or file
    try:
        content = Path(file).read_bytes() if isinstance(file, str | os.PathLike) else file.read()
        if found := _sensor_tiff(content, name):
            return found
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            check_size(*image.size, name)
            if image.format == "PNG" and content[_PNG_BIT_DEPTH_AT] == 16 and image.mode.startswith("RGB"):
                import imagecodecs  # Pillow keeps only 8 bits of a colour image.

                return from_values(imagecodecs.png_decode(content), name), loaded(image)[1]
            stored, orientation = loaded(image)
            return to_rgb(stored, name), orientation
    except DriftwiseError:
        raise
    except Image.DecompressionBombError as error:
        raise DriftwiseError(f"{name} is past the limit of {MAX_PIXELS:,} pixels. Scale it down or tile it.") from error
    except Exception as error:  # The decoders raise many kinds on damaged files.
        cause = "its content is in no known image format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DriftwiseError(f"Cannot read the image {name}: {cause}. Replace the file, or remove it.") from error


def loaded(image: Image.Image) -> tuple[Image.Image, int]:
    """An open file's pixels as they are stored, and its orientation."""
    # Not exif_transpose, which writes all the tags again, and so fails on any that has an unusual type.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    image.load()
    if image.format == "TIFF" and orientation in _UPRIGHT:  # Pillow has turned it already.
        return image.transpose(_AS_STORED[orientation]), orientation
    return image.copy(), orientation


def turned(picture: Picture, orientation: int) -> Picture:
    return by_band(picture, lambda band: band.transpose(_UPRIGHT[orientation])) if orientation in _UPRIGHT else picture


def orientation_of(path: Path) -> int:
    with suppress(OSError), Image.open(path, formats=_FORMATS) as image:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def note_unclear_turn() -> None:
    warnings.warn(
        "Some images have an EXIF turn that their size does not show. Their masks or boxes are taken to be drawn on "
        "the upright picture. If they were drawn on the pixels as stored, remove the images' orientation tag.",
        DriftwiseWarning,
        stacklevel=1,
    )


def stored_size(content: bytes) -> tuple[int, int]:
    """Height and width, from the header alone. Raises if that is damaged."""
    if content.startswith(_TIFF_MARKS):
        import tifffile

        page = tifffile.TiffFile(io.BytesIO(content)).pages.first
        return page.imagelength, page.imagewidth
    return Image.open(io.BytesIO(content), formats=_FORMATS).size[::-1]


def _sensor_tiff(content: bytes, name: object) -> tuple[Picture, int] | None:
    """A TIFF of more than 8 bits or 3 bands, which Pillow would round, cut short or refuse."""
    if not content.startswith(_TIFF_MARKS):
        return None
    import tifffile

    page = tifffile.TiffFile(io.BytesIO(content)).pages.first
    is_plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
    if not is_plain or (page.bitspersample <= 8 and page.samplesperpixel <= 3 and page.planarconfig == 1):
        return None
    check_size(page.imagewidth, page.imagelength, name)
    if page.samplesperpixel > 4 or page.imagedepth > 1:
        raise DriftwiseError(f"{name} has more than 4 bands. Save those that the model takes, or adapt in Python.")
    values = np.moveaxis(page.asarray(), 0, -1) if page.axes.startswith("S") else page.asarray()
    if 8 < page.bitspersample < 16:
        values = np.rint(values * (65535 / (2**page.bitspersample - 1))).astype(np.uint16)
    return from_values(values, name), int(page.tags.valueof("Orientation", 1))
