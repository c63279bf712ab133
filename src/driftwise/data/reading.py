"""Recognising what a path holds, and reading it."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from driftwise.data.benchmarks import recognise
from driftwise.data.benchmarks.cifar import is_clean_cifar, read_clean_cifar
from driftwise.data.collection import Data
from driftwise.data.domain import Domain
from driftwise.data.readers.arrays import has_images, read_arrays
from driftwise.data.readers.coco import is_coco_file, read_coco
from driftwise.data.readers.common import UnfitOption, entries, existing, suffix
from driftwise.data.readers.datasets import read_datasets
from driftwise.data.readers.folders import read_folders
from driftwise.data.readers.manifest import MANIFEST_SUFFIXES, Columns, is_manifest, read_manifest
from driftwise.data.readers.yolo import YAML_SUFFIXES
from driftwise.data.scenes import read_boxes, read_images, read_masks
from driftwise.data.text import split_names
from driftwise.errors import DriftwiseError

_MANIFESTS = ("labels.csv", "manifest.csv")
_APPLIES_TO = {
    "columns": "CSV manifests",
    "domain_field": "COCO files (for a manifest, write --columns domain=HEADING)",
    "severity": "CIFAR-10-C, CIFAR-100-C and ImageNet-C (for your own images, write a corruption as fog:3)",
    "subset": "ImageNet-C",
    "masks": "a segmenter's data",
    "mask_classes": "a segmenter's data",
    "reduce_labels": "a segmenter's data",
    "ignore": "masks and boxes, for a segmenter or a detector",
}
_DENSE_READERS: dict[str, tuple[Callable[..., Data], tuple[str, ...]]] = {
    "segmentation": (read_masks, ("masks", "mask_classes", "ignore", "domain_field", "reduce_labels")),
    "detection": (read_boxes, ("ignore", "domain_field")),
}


def read(
    data: Any,
    *,
    domains: str | Sequence[str] | None = None,
    source_domains: str | Sequence[str] | None = None,
    domain_field: str | None = None,
    severity: int | None = None,
    subset: bool | str | os.PathLike[str] = False,
    columns: Columns = None,
    task: str = "classification",
    masks: str | os.PathLike[str] | None = None,
    mask_classes: str | None = None,
    ignore: str | int | Sequence[str | int] | None = None,
    reduce_labels: bool = False,
) -> Data:
    """Read labelled images. No image is decoded yet.

    Args:
        data: A path (benchmark, folders, CSV manifest, .npz file or a folder of them, COCO file), a torch Dataset,
            a pair (images, labels), or a dict of those last two by domain.
        domains: The target domains, in the order wanted.
        source_domains: The domains that are the source data, and so no targets unless `domains` names them.
        domain_field: The field of a COCO file's images that names their domain.
        severity: Of CIFAR-10-C, CIFAR-100-C and ImageNet-C; 5 unless given.
        subset: Only RobustBench's 5,000 images of ImageNet-C: True, or the path of their list.
        columns: A manifest's headings, if they are not the usual ones: {"label": "species"} or "label=species".
        task: "segmentation" reads whole images with masks, and "detection" with boxes. Both take a path.
        masks: The folder of masks, if it is not beside that of the images under a usual name.
        mask_classes: The names of the masks' numbers, if those are not the model's: "sky,road", or a file.
        ignore: The classes of masks or boxes that are not scored, by number or name. In masks, 255 is not.
        reduce_labels: The masks number the model's classes from 1, and 0 is not scored.
    """
    reader, takes = _dense_reader(data, task) if task in _DENSE_READERS else _reader(data, columns)
    unscored = (
        None
        if ignore is None
        else tuple(split_names(str(ignore) if isinstance(ignore, str | int) else [*map(str, ignore)]))
    )
    given: dict[str, Any] = {
        "domain_field": domain_field,
        "severity": severity,
        "subset": subset or None,
        "columns": columns or None,
    }
    given |= {"masks": masks, "mask_classes": mask_classes, "ignore": unscored, "reduce_labels": reduce_labels or None}
    options = {name: value for name, value in given.items() if value is not None}
    if unfit := next((name for name in options if name not in takes), None):
        raise UnfitOption(f"The option {unfit} applies to {_APPLIES_TO[unfit]}, not to this data. Leave it out.")
    try:
        found = reader(**options).select(domains, source_domains)
    except PermissionError as error:
        raise DriftwiseError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
    if found.order == "given" and not found.benchmark and any(map(_sorted_by_class, found.domains)):
        return found.noting("The images are listed class by class. Unless they arrive so, use the order 'shuffled'.")
    return found


def read_beside(data: str, columns: Columns, **options: Any) -> Data:
    """Read source or probe images. The `columns` of the main data apply only if these have them too."""
    try:
        return read(data, columns=columns, **options)
    except UnfitOption:
        return read(data, **options)


def read_source_images(path: str, domains: Sequence[str] = (), domain_field: str | None = None) -> Domain:
    """A segmenter's or detector's source data, of which only the images are needed."""
    data = read_images(existing(path), domain_field)
    has_training_split = suffix(str(path)) in YAML_SUFFIXES and any(each.name == "train" for each in data.domains)
    return data.select(domains or ["train"] * has_training_split).joined()


def _dense_reader(data: Any, task: str) -> tuple[Callable[..., Data], tuple[str, ...]]:
    if not isinstance(data, str | os.PathLike):
        raise DriftwiseError(f"Data for {task} is read from files. Give the path of its folder or COCO file.")
    reader, takes = _DENSE_READERS[task]
    return partial(reader, existing(data)), takes


def _sorted_by_class(domain: Domain) -> bool:
    runs = 1 + int(np.count_nonzero(np.diff(domain.labels)))
    return 1 < runs == len(np.unique(domain.labels)) <= len(domain) / 10


def _is_label_file(file: Path, columns: Columns) -> bool:
    return is_coco_file(file) or (file.name.lower() in _MANIFESTS and is_manifest(file, columns))


def _reader(data: Any, columns: Columns = None) -> tuple[Callable[..., Data], tuple[str, ...]]:
    """What reads the data, and the options that it takes."""
    if not isinstance(data, str | os.PathLike):
        return partial(read_datasets, data if isinstance(data, Mapping) else {"data": data}), ()
    path = existing(data)
    inside = [Path(entry.path) for entry in entries(path)] if path.is_dir() else []
    if found := recognise(path):
        return partial(found[0].read, found[1]), found[0].options
    if is_clean_cifar(path):
        return partial(read_clean_cifar, path), ()
    if label_file := next((file for file in inside if _is_label_file(file, columns)), None):
        reader, takes = _reader(label_file)
        return lambda **options: reader(**options).noting(f"The labels are taken from {label_file.name}."), takes
    if path.is_dir():
        arrays = [file for file in inside if suffix(file.name) == ".npz"]
        # Beside class folders, an .npz file may hold anything.
        if arrays and (any(map(has_images, arrays)) or not any(file.is_dir() for file in inside)):
            return partial(read_arrays, arrays), ()
        return partial(read_folders, path), ()
    if suffix(path.name) == ".json":
        return partial(read_coco, path), ("domain_field",)
    if suffix(path.name) == ".npz":
        return partial(read_arrays, [path]), ()
    if suffix(path.name) in MANIFEST_SUFFIXES:
        return partial(read_manifest, path), ("columns",)
    raise DriftwiseError(
        f"Cannot read labelled images from {path}. Give a folder, a .csv manifest (path,label), an .npz file or a "
        "COCO .json file. Unpack an archive first, and save a spreadsheet as CSV UTF-8."
    )
