"""CLAD-C: the objects of SODA10M's labelled validation split, in the order in which they were driven past."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from driftwise.data.benchmarks.base import Benchmark, beside, first_existing, noting_parts, read_list
from driftwise.data.collection import Data
from driftwise.data.domain import Domain
from driftwise.data.preprocessing import Preprocessing
from driftwise.data.readers.coco import Coco, CocoImage, coco_boxes, frame_opener, read_json
from driftwise.data.readers.common import day_or_night
from driftwise.data.readers.crops import SMALLEST_AREA, Box, crop_domain
from driftwise.errors import DriftwiseError

CLASSES = ("pedestrian", "cyclist", "car", "truck", "tram", "tricycle")
SEQUENCES = {
    ("20191111", "Daytime"): "source",
    ("20191111", "Night"): "T1",
    ("20191117", "Daytime"): "T2",
    ("20191117", "Night"): "T3",
    ("20191120", "Daytime"): "T4",
    ("20191121", "Night"): "T5",
}
_DATE_REPAIRS = {"201810152": "20181015", "50181015": "20181015"}
_TIME_REPAIRS = {
    "145960": "150000",
    "102360": "102400",
    "1221831": "122131",
    "1420214": "142021",
    "1111523": "111152",
    "10:00": "100000",
    "12:00": "120000",
    "13:00": "130000",
}
_HELD_OUT, _SOURCE_SIZE, _TARGET_SIZE = 1000, 5157, 17_092
_POSITIONS = "clad_val_positions.txt"
_TIMES_URL = "https://cloud.esat.kuleuven.be/index.php/s/SBQ8HPXFJFxrbN7/download/time_annotations.zip"


def _annotation_file(path: Path) -> Path | None:
    # COCO's own files are called instances_..., so the name tells SODA10M apart.
    folders = [path / "labeled", *([path] if path.name == "labeled" else [])]
    return first_existing(folder / "annotations" / "instance_val.json" for folder in folders)


def _repaired(image: CocoImage, field: str, repairs: dict[str, str]) -> str:
    text = str(image.field(field)).replace(" ", "")
    return repairs.get(text, text)


def _moment(image: CocoImage, file: Path) -> tuple[int, list[str]]:
    time = _repaired(image, "time", _TIME_REPAIRS)
    if not re.fullmatch(r"[0-9]{5,6}", time):
        raise DriftwiseError(f"{image.file_name} has the time {time!r} in {file}. Take that file from {_TIMES_URL}.")
    # The benchmark compares these numbers as text, so frame 10 comes before frame 9.
    return int(time), re.findall(r"\d+", re.split(r"[/\\]", str(image.field("file_name_old")))[-1])[:2]


def _read(path: Path) -> Data:
    file = _annotation_file(path) or path
    coco = read_json(file, Coco, "SODA10M's annotation file")
    if not all(image.field(name) is not None for image in coco.images for name in ("date", "time", "period")):
        raise DriftwiseError(f"{file} has no dates and times. Replace it with the file of that name in {_TIMES_URL}.")
    # Dropping the boxes marked as not occluded looks like a slip, but it defines the benchmark.
    kept = [
        each
        for each in coco.annotations
        if (each.bbox[2] * each.bbox[3] if each.area is None else each.area) >= SMALLEST_AREA and each.occluded != 0
    ]
    folder = file.parents[1] / "val"
    present = {image.id: image for image in coco.images if (folder / image.file_name).is_file()}
    if not present:
        raise DriftwiseError(f"The images of {file} are not in {folder}. Unpack labelled SODA10M there.")
    timed: dict[str, list[tuple[tuple[int, list[str]], Box]]] = defaultdict(list)
    for each, box in zip(kept, coco_boxes(file, coco, kept, {id + 1: id for id in range(6)}), strict=True):
        image = present.get(each.image_id)
        if image and (name := SEQUENCES.get((_repaired(image, "date", _DATE_REPAIRS), image.field("period")))):
            timed[name].append((_moment(image, file), box))
    open_frame = frame_opener(folder, coco.images)
    domains = {
        name: crop_domain(
            name,
            [box for _, box in sorted(timed[name], key=lambda pair: pair[0])],
            open_frame,
            group=day_or_night(period),
        )
        for (_, period), name in SEQUENCES.items()
        if timed[name]
    }
    source = domains.pop("source", None)
    preprocessing = Preprocessing(size=(224, 224), mode="squash", interpolation="bicubic")
    data = Data(tuple(domains.values()), CLASSES, source, benchmark="CLAD-C", preprocessing=preprocessing)
    data = noting_parts(data, dict.fromkeys(list(SEQUENCES.values())[1:]), _TARGET_SIZE)
    return _holding_out(data, source, file.parents[2]) if source and len(source) > 1 else data


def _holding_out(data: Data, source: Domain, root: Path) -> Data:
    if file := beside(root, _POSITIONS):
        held = np.unique([int(position) for (position,) in read_list(file, r"([0-9]{1,9})", "14")])
        if held[-1] >= len(source) or len(held) == len(source):
            raise DriftwiseError(f"{file} does not fit the {len(source)} source objects that are here. Remove it.")
    else:
        count = max(1, round(len(source) * _HELD_OUT / _SOURCE_SIZE))
        held = np.sort(np.random.RandomState(0).permutation(len(source))[:count])
        data = data.noting(f"CLAD-C's {count:,} validation objects are a seeded draw, not the AR-TTA authors' own.")
    rest = np.setdiff1d(np.arange(len(source)), held)
    return replace(data, source=source.take(rest), validation=replace(source.take(held), name="validation"))


CLADC = Benchmark(
    "CLAD-C",
    "SSLAD-2D",
    lambda path: _annotation_file(path) is not None,
    _read,
    by_hand="Get the labelled training and validation set from https://soda-2d.github.io/download.html and unpack it "
    "as {root}/SSLAD-2D/labeled/. Then replace annotations/instance_val.json in it with the file of that name in "
    + _TIMES_URL,
)
