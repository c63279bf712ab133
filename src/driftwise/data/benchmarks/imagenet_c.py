"""ImageNet-C, whole or as RobustBench's 5,000 images, with ImageNet's training set as source data."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from driftwise.data.benchmarks.base import (
    LISTS_URL,
    Benchmark,
    beside,
    check_severity,
    image_names,
    noting_parts,
    read_list,
)
from driftwise.data.classes import imagenet_classes
from driftwise.data.collection import Data
from driftwise.data.corruptions import CORRUPTIONS, GROUPS
from driftwise.data.domain import Domain
from driftwise.data.downloads import Download
from driftwise.data.images import Picture
from driftwise.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from driftwise.data.readers.common import entries, file_domain
from driftwise.errors import DriftwiseError

_SUBSET = Download(
    f"{LISTS_URL}/robustbench/data/imagenet_test_image_ids.txt",
    "sha256:41859fb6c645b32e24c698de00fd5867d7a25c886ddc41e78eaa087cb75e41a2",
    "ImageNet-C",
)
_MD5 = {
    "noise": "e80562d7f6c3f8834afb1ecf27252745",
    "blur": "2d8e81fdd8e07fef67b9334fa635e45c",
    "weather": "33ffea4db4d93fe4a428c40a6ce0c25d",
    "digital": "89157860d7b10d5797849337ca2e5c03",
}
_TRAINING_FOLDERS = ("imagenet/train", "ImageNet/train", "ILSVRC2012/train", "imagenet2012/train")
_SOURCE_CROP = Preprocessing(size=(224, 224), resize=(256, 256))


def _corruption_folders(path: Path) -> dict[str, Path]:
    if path.name in CORRUPTIONS:
        return {path.name: path}
    # Each archive may have been unpacked into a folder of its own name.
    places = [
        (name, folder / name) for group, names in GROUPS.items() for name in names for folder in (path / group, path)
    ]
    return {name: folder for name, folder in places if folder.is_dir()}


def _matches(path: Path) -> bool:
    # Tiny ImageNet-C has the same layout, but its own 200 labels and files.
    return any(any(folder.glob("[1-5]/n[0-9]*/ILSVRC2012_val_*")) for folder in _corruption_folders(path).values())


def _class_files(folder: Path) -> list[str]:
    return [f"{entry.name}/{name}" for entry in entries(folder) for name in image_names(Path(entry.path))]


def _domain(name: str, root: Path, folder: Path, files: list[str]) -> Domain:
    """A label is the rank among all 1,000 ids, since a part may lack some classes."""
    ranks = {wnid: rank for rank, wnid in enumerate(imagenet_classes())}
    if stray := next((file for file in files if file.partition("/")[0] not in ranks), None):
        raise DriftwiseError(f"{folder / stray} is in no class of ImageNet-1k. Move its folder elsewhere.")
    prefix = folder.relative_to(root).as_posix()
    labels = [ranks[file.partition("/")[0]] for file in files]
    return file_domain(name, root, [f"{prefix}/{file}" for file in files], labels)


def _read(path: Path, severity: int = 5, subset: bool | str | os.PathLike[str] = False) -> Data:
    check_severity(severity)
    root = path.parent if path.name in CORRUPTIONS else path
    listed = _subset(root, subset) if subset else None
    domains = []
    for name, corruption in _corruption_folders(path).items():
        if (folder := corruption / str(severity)).is_dir():
            files = [file for file in listed if (folder / file).is_file()] if listed else _class_files(folder)
            domains += [_domain(name, root, folder, files)] if files else []
    if not domains:
        raise DriftwiseError(
            f"{path} has no images at severity {severity}{' that the subset lists' if listed else ''}. "
            "Choose a severity whose folders are there."
        )
    data = Data(
        tuple(domains),
        tuple(imagenet_classes()),
        source=_source(root),
        benchmark="ImageNet-C",
        preprocessing=Preprocessing(mean=IMAGENET_MEAN, std=IMAGENET_STD),
        order="shuffled",
    ).noting(f"Only the listed subset of ImageNet-C is used ({len(listed):,} images)." if listed else None)
    return noting_parts(data, dict.fromkeys(CORRUPTIONS, 5000 if listed else 50_000))


def _subset(root: Path, subset: bool | str | os.PathLike[str]) -> list[str]:
    file = beside(root, _SUBSET.name) if isinstance(subset, bool) else Path(subset).expanduser()
    if file is None:
        raise DriftwiseError(
            f"The list of ImageNet-C's subset is missing. Put {_SUBSET.url} in {root}, or give --subset-list."
        )
    return [name for (name,) in read_list(file, r"(n\d{8}/\S+)", "n01440764/ILSVRC2012_val_00000293.JPEG")]


def _source(root: Path) -> Domain | None:
    folder = beside(root, *_TRAINING_FOLDERS)
    if folder is None or not (files := _class_files(folder)):
        return None
    domain = _domain("train", folder.parent, folder, files)
    return replace(domain, load=partial(_cropped, domain.load))


def _cropped(load: Callable[[int], Picture], index: int) -> Picture:
    """The corrupted images come cropped and are not resized, so the clean ones are brought to match."""
    return _SOURCE_CROP.fit(load(index))


IMAGENETC = Benchmark(
    "ImageNet-C",
    "ImageNet-C",
    _matches,
    _read,
    (
        _SUBSET,
        *(
            Download(
                f"https://zenodo.org/records/2235448/files/{name}.tar", f"md5:{md5}", "ImageNet-C", GROUPS[name][0]
            )
            for name, md5 in _MD5.items()
        ),
    ),
    by_hand="For source data, register at https://image-net.org and unpack ILSVRC2012's training set as "
    "{root}/imagenet/train/<WordNet id>/",
    options=("severity", "subset"),
)
