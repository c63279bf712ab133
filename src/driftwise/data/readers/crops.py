"""Detection data as a classification stream: a square of real image content around each box."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from driftwise.data.domain import Domain
from driftwise.data.images import Picture, by_band, size_of
from driftwise.errors import DriftwiseError

Window = tuple[float, float, float, float]
SMALLEST_AREA = 1024  # CLAD-C and SHIFT-C leave out smaller boxes.


class Box(NamedTuple):
    file: str
    id: object
    label: int
    x: float
    y: float
    width: float
    height: float


def clad_window(box: Box, width: int, height: int) -> Window:
    """CLAD-C's square: 5 pixels of margin, slid to lie within the frame."""
    half = max(1, min(max(box.width, box.height) // 2 + 5, (min(width, height) - 1) // 2))
    left = max(0, min(box.x + box.width // 2 - half, width - 1 - 2 * half))
    top = max(0, min(box.y + box.height // 2 - half, height - 1 - 2 * half))
    return left, top, left + 2 * half, top + 2 * half


def crop_domain(
    name: str,
    boxes: Sequence[Box],
    open_frame: Callable[[str], Picture],
    window: Callable[[Box, int, int], Window] = clad_window,
    group: str | None = None,
) -> Domain:
    labels = np.array([box.label for box in boxes], dtype=np.int64)
    items = [f"{box.file}#{box.id}" for box in boxes]
    return Domain(name, labels, items, partial(_crop, boxes, open_frame, window), group)


@lru_cache(maxsize=4)
def _frame(open_frame: Callable[[str], Picture], file: str) -> Picture:
    """In time order, a frame's objects follow each other, so it is decoded once."""
    return open_frame(file)


def _crop(
    boxes: Sequence[Box],
    open_frame: Callable[[str], Picture],
    window: Callable[[Box, int, int], Window],
    index: int,
) -> Picture:
    box = boxes[index]
    frame = _frame(open_frame, box.file)
    height, width = size_of(frame)
    if box.x >= width or box.y >= height or box.x + box.width <= 0 or box.y + box.height <= 0:
        raise DriftwiseError(
            f"Box {box.id} lies outside {box.file}, which is {width}×{height}. "
            "Give the images at the size at which they were annotated."
        )
    left, top, right, bottom = map(int, window(box, width, height))
    return by_band(frame, lambda band: band.crop((left, top, right, bottom)))
