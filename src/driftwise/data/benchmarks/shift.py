"""SHIFT-C: the objects of SHIFT's front camera, by time of day and weather."""

import io
import os
import zipfile
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat
from pydantic.dataclasses import dataclass

from driftwise.data.benchmarks.base import Benchmark, first_existing, noting_parts
from driftwise.data.collection import Data
from driftwise.data.domain import Domain
from driftwise.data.downloads import Download
from driftwise.data.image_files import open_image
from driftwise.data.images import Picture
from driftwise.data.preprocessing import Preprocessing
from driftwise.data.readers.coco import read_json
from driftwise.data.readers.common import day_or_night
from driftwise.data.readers.crops import SMALLEST_AREA, Box, Window, crop_domain
from driftwise.errors import DriftwiseError

_WEATHERS = ("clear", "cloudy", "overcast", "rainy", "foggy")
_SOURCE = "daytime_clear"
SIZES = {
    f"{time}_{weather}": size
    for time, sizes in {
        "daytime": (57_039, 41_253, 20_497, 59_457, 38_590),
        "dawn_dusk": (29_543, 19_985, 9_901, 26_677, 20_258),
        "night": (28_639, 18_068, 9_471, 32_864, 25_464),
    }.items()
    for weather, size in zip(_WEATHERS, sizes, strict=True)
}


# Dataclasses with slots, since the training split has a million boxes.
@dataclass(slots=True)
class _Corners:
    x1: FiniteFloat
    y1: FiniteFloat
    x2: FiniteFloat
    y2: FiniteFloat


@dataclass(slots=True)
class _Label:
    category: str
    box2d: _Corners


@dataclass(slots=True)
class _Conditions:
    weather_coarse: str
    timeofday_coarse: str


@dataclass(slots=True)
class _Frame:
    name: str
    videoName: str
    attributes: _Conditions
    labels: list[_Label] | None = None


class _Category(BaseModel):
    name: str


class _Config(BaseModel):
    categories: list[_Category | str]


class _Detections(BaseModel):
    config: _Config
    frames: list[_Frame]


class _Frames:
    """The images in img.zip. Each process opens it for itself, since forked ones would share a position in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._archives: dict[int, zipfile.ZipFile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Frames, (self.path,)

    @property
    def archive(self) -> zipfile.ZipFile:
        if os.getpid() not in self._archives:
            try:
                self._archives[os.getpid()] = zipfile.ZipFile(self.path)
            except (OSError, zipfile.BadZipFile) as error:
                raise DriftwiseError(f"Cannot read {self.path}: {error}. Download it, and leave it zipped.") from error
        return self._archives[os.getpid()]

    def __call__(self, file: str) -> Picture:
        try:
            return open_image(io.BytesIO(self.archive.read(file)), f"{file} in {self.path}")
        except (OSError, zipfile.BadZipFile, zlib.error) as error:
            raise DriftwiseError(f"Cannot read {file} in {self.path}: {error}. Download it again.") from error


def shift_window(box: Box, width: int, height: int) -> Window:
    half = min((max(box.width, box.height) + 10) // 2, 400)

    def span(centre: float, size: int) -> tuple[float, float]:
        start = max(centre - half, 0)
        end = start + 2 * half
        # At the far edge the published crop comes out two pixels short of a square.
        return (start - (end - size - 1), size - 1) if end >= size else (start, end)

    (left, right), (top, bottom) = span(box.x + box.width // 2, width), span(box.y + box.height // 2, height)
    return left, top, right, bottom


def _training_file(path: Path) -> Path | None:
    """From the top of the official tree, or from any folder on the way down."""
    parts = ("discrete", "images", "train", "front", "det_2d.json")
    return first_existing(path.joinpath(*parts[skipped:]) for skipped in range(len(parts)))


def _read_split(file: Path) -> tuple[dict[str, Domain], tuple[str, ...]]:
    detections = read_json(file, _Detections, "SHIFT's annotation file")
    classes = tuple(each if isinstance(each, str) else each.name for each in detections.config.categories)
    frames = _Frames(file.with_name("img.zip"))
    present = set(frames.archive.namelist())
    boxes = defaultdict(list)
    for frame in detections.frames:
        member = f"{frame.videoName}/{frame.name}"
        name = f"{frame.attributes.timeofday_coarse.replace('/', '_')}_{frame.attributes.weather_coarse}"
        for number, label in enumerate(frame.labels or () if member in present else ()):
            if label.category not in classes:
                raise DriftwiseError(f"{member} has the unknown class '{label.category}' in {file}. Download it again.")
            x, y = label.box2d.x1, label.box2d.y1
            box = Box(member, number, classes.index(label.category), x, y, label.box2d.x2 - x, label.box2d.y2 - y)
            if box.width * box.height >= SMALLEST_AREA:
                boxes[name].append(box)
    return {
        name: crop_domain(name, boxes[name], frames, shift_window, day_or_night(name.partition("_")[0]))
        for name in SIZES
        if boxes[name]
    }, classes


def _read(path: Path) -> Data:
    file = (_training_file(path) or path).absolute()
    domains, classes = _read_split(file)
    source = domains.pop(_SOURCE, None)
    held_out = file.parents[2] / "val" / "front" / file.name if file.parts[-3:-1] == ("train", "front") else None
    validation = None
    if held_out and held_out.is_file() and held_out.with_name("img.zip").is_file():
        validation = _read_split(held_out)[0].get(_SOURCE)
    data = Data(
        tuple(domains.values()),
        classes,
        source,
        validation and replace(validation, name="validation"),
        benchmark="SHIFT-C",
        preprocessing=Preprocessing(size=(224, 224), mode="squash", antialias=False),
    )
    return noting_parts(data, {name: size for name, size in SIZES.items() if name != _SOURCE})


SHIFTC = Benchmark(
    "SHIFT-C",
    "shift",
    lambda path: _training_file(path) is not None,
    _read,
    tuple(
        Download(f"https://dl.cv.ethz.ch/{folder}/{name}", None, folder)
        for folder in ("shift/discrete/images/train/front", "shift/discrete/images/val/front")
        for name in ("img.zip", "det_2d.json")
    ),
)
