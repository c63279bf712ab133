"""Files of arrays: one .npz file, or a folder with one for each domain."""

from collections.abc import Sequence
from pathlib import Path
from typing import overload

import numpy as np

from driftwise.data.array_files import ImageArray, array_names, load_array
from driftwise.data.collection import Data
from driftwise.data.corruptions import in_usual_order
from driftwise.data.domain import Domain
from driftwise.data.readers.common import day_or_night, number_classes
from driftwise.data.text import listing
from driftwise.errors import DriftwiseError

_IMAGES = ("images", "x", "data")


class Numbered(Sequence[str]):
    """The names "fog.npz#0", "fog.npz#1" and so on, without storing them."""

    def __init__(self, prefix: str, rows: range) -> None:
        self.prefix, self.rows = prefix, rows

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> "Numbered": ...
    def __getitem__(self, index: int | slice) -> "str | Numbered":
        if isinstance(index, slice):
            return Numbered(self.prefix, self.rows[index])
        return f"{self.prefix}#{self.rows[index]}"


def check_labels(labels: np.ndarray, count: int, where: object) -> np.ndarray:
    """One class number for each of `count` images, as int64."""
    if labels.shape not in ((count,), (count, 1)):
        raise DriftwiseError(
            f"{where} has {count} images, but labels of shape {labels.shape}. Give one class number for each image."
        )
    labels = labels.reshape(count)
    if labels.dtype.kind not in "biuf":
        raise DriftwiseError(f"The labels of {where} are {labels.dtype}. Give class numbers.")
    if (wrong := ~((labels >= 0) & (labels < 2**31) & (labels == np.floor(labels)))).any():
        raise DriftwiseError(
            f"Image {wrong.argmax()} of {where} has the label {labels[wrong.argmax()]}. Give whole numbers from 0."
        )
    return labels.astype(np.int64)


def has_images(path: Path) -> bool:
    return any(name.lower() in _IMAGES for name in array_names(path))


def read_arrays(paths: Sequence[Path]) -> Data:
    """Each file is a domain, with the arrays `images` and `labels` (numbers or names), and perhaps `classes`."""
    by_name = {path.stem: path for path in paths}
    paths = [by_name[name] for name in in_usual_order(by_name)]
    images = [ImageArray(path, _key(path, *_IMAGES)) for path in paths]
    labels = [load_array(path, _key(path, "labels", "y", "targets")) for path in paths]
    named = {tuple(map(str, load_array(path, "classes").ravel())) for path in paths if "classes" in array_names(path)}
    if len(named) > 1:
        raise DriftwiseError(f"The files in {paths[0].parent} differ in their `classes`. Save the same in each.")
    classes = named.pop() if named else None
    if all(each.dtype.kind == "U" for each in labels):
        numbers, classes = number_classes(np.concatenate([each.ravel() for each in labels]).tolist())
        labels = np.split(numbers, np.cumsum([each.size for each in labels])[:-1])
    domains = []
    for path, array, own in zip(paths, images, labels, strict=True):
        own = check_labels(own, len(array), path)
        if classes is not None and own.max() >= len(classes):
            raise DriftwiseError(f"{path} has the label {own.max()}, but {len(classes)} `classes`. Number them from 0.")
        domains.append(Domain(path.stem, own, Numbered(path.name, range(len(own))), array, day_or_night(path.stem)))
    return Data(tuple(domains), classes)


def _key(path: Path, *aliases: str) -> str:
    names = array_names(path)
    found = next((name for alias in aliases for name in names if name.lower() == alias), None)
    if found is None:
        raise DriftwiseError(
            f"{path} has no array '{aliases[0]}', only {listing(names)}. Save it with "
            "numpy.savez(file, images=..., labels=...). In a folder, every .npz file is a domain."
        )
    return found
