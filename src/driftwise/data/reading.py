"""Recognising what a path holds, and reading it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from driftwise.data.collection import Data
from driftwise.data.readers.arrays import read_arrays
from driftwise.data.readers.coco import read_coco
from driftwise.data.readers.common import entries, suffix
from driftwise.data.readers.datasets import read_datasets
from driftwise.data.readers.folders import read_folders
from driftwise.data.readers.manifest import MANIFEST_SUFFIXES, read_manifest
from driftwise.errors import DriftwiseError

_LABEL_FILES = ("labels.csv", "manifest.csv", "annotations.json", "_annotations.coco.json")


def read(
    data: Any,
    *,
    domains: str | Sequence[str] | None = None,
    source_domains: str | Sequence[str] | None = None,
    domain_field: str | None = None,
    severity: int | None = None,
    subset: bool | str | os.PathLike[str] = False,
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
    """
    if isinstance(data, str | os.PathLike):
        found = _read_path(existing(data), domain_field, severity, subset)
    else:
        found = read_datasets(data if isinstance(data, Mapping) else {"data": data})
    return found.select(domains, source_domains)


def existing(given: str | os.PathLike[str]) -> Path:
    path = Path(given).expanduser()
    if not str(given) or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on very long text)
        raise DriftwiseError(f"There is no file or folder '{given}'. Check the path; it is relative to {Path.cwd()}.")
    return path


def _read_path(path: Path, domain_field: str | None, severity: int | None, subset: Any) -> Data:
    if path.is_dir():
        inside = entries(path)
        if label_file := next((entry for entry in inside if entry.name.lower() in _LABEL_FILES), None):
            data = _read_path(Path(label_file.path), domain_field, severity, subset)
            return data.noting(f"The labels are taken from {label_file.name}.")
    if suffix(path.name) == ".json" and path.is_file():
        return read_coco(path, domain_field)
    if domain_field:
        raise DriftwiseError(f"A domain field applies to COCO files, and {path} is none. Leave it out.")
    if path.is_dir():
        arrays = [Path(entry.path) for entry in inside if suffix(entry.name) == ".npz"]
        return read_arrays(arrays) if arrays else read_folders(path)
    if suffix(path.name) == ".npz":
        return read_arrays([path])
    if suffix(path.name) in MANIFEST_SUFFIXES:
        return read_manifest(path)
    raise DriftwiseError(
        f"Cannot read labelled images from {path}. Give a folder, a .csv manifest (path,label), an .npz file or a "
        "COCO .json file. Unpack an archive first, and save a spreadsheet as CSV UTF-8."
    )
