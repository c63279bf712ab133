"""YOLO's annotations: a text file of boxes for each image, and a data.yaml with the splits and the class names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from driftwise.data.annotations import Legend, ListedObjects, Objects, object_rows
from driftwise.data.class_files import read_class_table
from driftwise.data.collection import Data
from driftwise.data.readers.common import entries, find_file, find_images, suffix
from driftwise.data.readers.layouts import subfolder
from driftwise.data.text import is_number, listing, name_key, read_text, tidy, whole_number
from driftwise.errors import DriftwiseError

YAML_SUFFIXES = (".yaml", ".yml")
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_NAME_FILES = ("classes.txt", "obj.names")
_SLACK = 0.01
"""By which a rounded fraction may lie outside the image."""
_FORM = "Write each box as its class's number, then its centre's x and y, its width and its height, from 0 to 1."


@dataclass(frozen=True, eq=False)
class RelativeObjects(ListedObjects):
    """The boxes in its `rows` are fractions of the image's sides."""

    def read(self, size: tuple[int, int]) -> Objects:
        found = super().read(size)
        return found._replace(boxes=found.boxes * (size[::-1] * 2))


class DataYaml:
    def __init__(self, path: Path) -> None:
        try:
            # This loader keeps every value as text, so that a class may be called "no" or "007".
            content = yaml.load(read_text(path), _TextLoader)
        except yaml.YAMLError as error:
            raise DriftwiseError(f"Cannot read {path}: {' '.join(str(error).split())}. Mend it.") from error
        self.path = path
        self.fields = {name_key(key): value for key, value in content.items()} if isinstance(content, dict) else {}

    def names(self) -> dict[int, str]:
        given = self.fields.get("names")
        pairs = given.items() if isinstance(given, dict) else enumerate(given) if isinstance(given, list) else ()
        names = {whole_number(str(number)): name for number, name in pairs}
        if not names or None in names or not all(name and isinstance(name, str) for name in names.values()):
            raise DriftwiseError(f"{self.path} does not name its classes. Write them as in names: [car, person].")
        if is_number(count := str(self.fields.get("nc"))) and int(count) != len(names):
            raise DriftwiseError(f"{self.path} says nc: {count}, and names {len(names)} classes. Make them agree.")
        return {number: tidy(name) for number, name in sorted(names.items()) if number is not None}

    def splits(self) -> tuple[dict[str, list[Path]], str | None]:
        """The images of each split that is there, and a note about the others."""
        found, absent = {}, []
        for key, split in _SPLITS.items():
            if (given := self.fields.get(key)) and given not in ("null", "~"):
                places = [self._found(each) for each in (given if isinstance(given, list) else [given])]
                if None in places:
                    absent.append(f"{key}: {given}")
                else:
                    found[split] = [image for place in places if place for image in _listed_images(place)]
        if not found or any(each.startswith("val") for each in absent):
            cause = f"names images that are not there ({listing(absent)})" if absent else "names no images"
            raise DriftwiseError(f"{self.path} {cause}. Give them relative to that file, as in val: images/val.")
        return found, f"{self.path.name} names images that are not there ({listing(absent)})." if absent else None

    def _found(self, given: object) -> Path | None:
        """`path` is often another machine's, and Roboflow writes ../ before what lies beside the file."""
        home, name = self.path.absolute().parent, str(given).replace("\\", "/")
        root = home / Path(str(self.fields.get("path", "")).replace("\\", "/")).expanduser()
        return next(
            (each for each in (root / name, home / name, home / name.removeprefix("../")) if each.exists()), None
        )


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        if len(mapping := super().construct_mapping(node, deep)) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key stands twice", problem_mark=node.start_mark)
        return mapping


def _listed_images(place: Path) -> list[Path]:
    if place.is_dir():
        return [place / name for name in find_images(place, (".txt",))[0]]
    images = []
    for line in filter(None, map(str.strip, read_text(place).splitlines())):
        if not (name := find_file(place.parent, line)):
            raise DriftwiseError(f"{place} lists {line!r}, which is not there. Give paths relative to that file.")
        images.append(place.parent / name)
    if not images:
        raise DriftwiseError(f"{place} lists no images. Give a list of one path a line.")
    return images


def label_files(images: Sequence[Path]) -> list[Path | None]:
    """Each image's: at the same place below labels/ as the image has below images/, or else beside it."""
    folders = {
        folder: _text_files(folder) | _text_files(_labels_of(folder)) for folder in {each.parent for each in images}
    }
    return [folders[image.parent].get(image.stem.casefold()) for image in images]


def _labels_of(folder: Path) -> Path | None:
    home = next((each for each in (folder, *folder.parents) if name_key(each.name) == "images"), None)
    labels = home and subfolder(home.parent, ("labels",))
    return labels / folder.relative_to(home) if home and labels else None


def _text_files(folder: Path | None) -> dict[str, Path]:
    files = [Path(entry.path) for entry in entries(folder)] if folder and folder.is_dir() else []
    return {file.stem.casefold(): file for file in files if suffix(file.name) == ".txt"}


def description_near(label_file: Path) -> Path | None:
    """The data.yaml or the list of names that is nearest above the file. It lies three folders up at most."""
    for folder in list(label_file.parents)[:3]:
        files = [Path(entry.path) for entry in entries(folder) if entry.is_file()]
        described = [file for file in files if suffix(file.name) in YAML_SUFFIXES and _has_names(file)]
        if len(described) > 1 and len({tuple(DataYaml(file).names().items()) for file in described}) > 1:
            raise DriftwiseError(f"{listing(described)} name different classes. Give one of them as the data.")
        if found := described or [file for file in files if file.name.lower() in _NAME_FILES]:
            return found[0]
    return None


def _has_names(file: Path) -> bool:
    return file.stem.lower() == "data" or bool(re.search(rb"(?im)^\W*names\s*:", file.read_bytes()))


def with_yolo_boxes(
    data: Data, files: Mapping[str, Path | None], description: Path | None, ignore: tuple[str, ...]
) -> Data:
    """`data` with the boxes in each item's file. An image without one has no objects."""
    described = DataYaml(description) if description and suffix(description.name) in YAML_SUFFIXES else None
    names = described.names() if described else read_class_table(description) if description else {}
    legend, has_key_points = Legend(names, ignore), bool(described and "kpt shape" in described.fields)
    some_file = next(filter(None, files.values()))

    def objects(item: str) -> RelativeObjects:
        file = files[item]
        return RelativeObjects(
            file or some_file.parent, legend, item, object_rows(_rows(file, has_key_points) if file else [])
        )

    domains = tuple(replace(each, annotations=[objects(item) for item in each.items]) for each in data.domains)
    missing = [item for item, file in files.items() if file is None]
    return replace(data, domains=domains).noting(
        f"Images without a label file count as having no objects: {listing(missing, 3)}." if missing else None,
        None if names else "The labels come without class names, so their numbers are taken as the model's.",
    )


def _rows(file: Path, has_key_points: bool) -> list[list[float]]:
    rows = []
    for number, line in enumerate(map(str.strip, read_text(file).splitlines()), 1):
        # Commas separate the numbers if nothing else does, and are decimal marks otherwise.
        fields = re.findall(r"[^\s;]+", re.sub(r",\s", " ", line).replace('"', ""))
        fields = (
            [field.replace(",", ".") for field in fields] if len(fields) > 1 else re.findall(r"[^,]+", "".join(fields))
        )
        if fields and not line.startswith("#"):
            try:
                rows.append(_row(fields[:5] if has_key_points else fields))
            except ValueError as error:
                raise DriftwiseError(f"Line {number} of {file}, {line[:60]!r}, {error}. {_FORM}") from None
    return rows


def _row(fields: list[str]) -> list[float]:
    """From a box, or from the outline that a segmentation's labels give."""
    if len(fields) < 5 or len(fields) % 2 == 0:
        raise ValueError(f"has {len(fields)} values")
    try:
        label, *values = map(float, fields)
    except ValueError:
        raise ValueError("holds something that is no number") from None
    if not (label.is_integer() and label >= 0):
        raise ValueError("does not begin with a class's number")
    if not all(-_SLACK <= value <= 1 + _SLACK for value in values):
        raise ValueError("has a value outside 0 to 1")
    points = np.reshape(values, (-1, 2))
    points = points if len(points) > 2 else points[0] + np.outer([-0.5, 0.5], points[1])
    return [*points.min(0), *points.max(0), label, 0, 0]
