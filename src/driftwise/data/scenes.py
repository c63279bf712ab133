"""Reading whole images with their masks or boxes, for a segmenter or a detector."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from driftwise.data.collection import Data
from driftwise.data.corruptions import in_usual_order
from driftwise.data.image_files import IMAGE_SUFFIXES
from driftwise.data.readers.coco import is_coco_file
from driftwise.data.readers.coco_scenes import read_scenes
from driftwise.data.readers.common import entries, existing, file_domain, find_images, group_rows, suffix, walk
from driftwise.data.readers.layouts import (
    IMAGE_FOLDERS,
    MASK_FOLDERS,
    is_named_as_mask,
    paired,
    parts_with_images,
    subfolder,
)
from driftwise.data.readers.mask_folders import with_masks
from driftwise.data.readers.voc import with_voc_boxes
from driftwise.data.readers.yolo import YAML_SUFFIXES, DataYaml, description_near, label_files, with_yolo_boxes
from driftwise.data.text import listing, name_key, read_text
from driftwise.errors import DriftwiseError

_FOR_A_SEGMENTER = (
    "a folder with images/ and masks/, a folder of images with --masks, Pascal VOC's folder or a COCO file"
)
_FOR_A_DETECTOR = (
    "a COCO .json file, YOLO's data.yaml or its folder with images/ and labels/, or Pascal VOC's folder with "
    "JPEGImages/ and Annotations/"
)


@dataclass(frozen=True)
class _Images:
    """Images without annotations yet. Their items are paths below `root`."""

    data: Data
    root: Path
    homes: dict[str, Path]
    """For each domain, the folder of images whose layout the folder of annotations repeats."""

    def partners(
        self, given: Path | None, names: Sequence[str], suffixes: Sequence[str], kind: str
    ) -> list[list[Path]]:
        """For each domain, its images' annotation files: in `given`, or in a folder beside that of the images."""
        found: dict[str, Path] = {}
        for home in dict.fromkeys(self.homes.values()):
            folder = given or self.beside(home, names) or home
            items = [item for each in self.data.domains if self.homes[each.name] == home for item in each.items]
            below = [Path(os.path.relpath(self.root / item, home)).as_posix() for item in items]
            found |= zip(items, paired(below, home, folder, suffixes, kind), strict=True)
        return [[found[item] for item in domain.items] for domain in self.data.domains]

    def beside(self, home: Path, names: Sequence[str]) -> Path | None:
        return subfolder(home.parent, names) if name_key(home.name) in IMAGE_FOLDERS else None


def read_masks(
    path: Path,
    masks: str | os.PathLike[str] | None = None,
    mask_classes: str | None = None,
    ignore: tuple[str, ...] = (),
    domain_field: str | None = None,
    reduce_labels: bool = False,
) -> Data:
    given = None if masks is None else existing(masks)
    images = _images(path, domain_field, _FOR_A_SEGMENTER, given)
    folders = [given or images.beside(home, MASK_FOLDERS) for home in images.homes.values()]
    # COCO's own layout has its .json files in a folder called annotations.
    if (file := _coco_file(path)) and not given and (None in folders or file.resolve().parent in _real(folders)):
        return read_scenes(file, "regions", ignore, domain_field)[0]
    if None in folders and not any(is_named_as_mask(name) for name in walk(images.root)):
        raise DriftwiseError(f"There are no masks for the images in {path}. Give {_FOR_A_SEGMENTER}.")
    files = images.partners(given, MASK_FOLDERS, tuple(IMAGE_SUFFIXES), "mask")
    return with_masks(images.data, images.root, files, mask_classes, ignore, reduce_labels)


def read_boxes(path: Path, ignore: tuple[str, ...] = (), domain_field: str | None = None) -> Data:
    if file := _coco_file(path):
        return read_scenes(file, "boxes", ignore, domain_field)[0]
    images = _images(path, domain_field, _FOR_A_DETECTOR)
    if suffix(path.name) in YAML_SUFFIXES or next(images.root.rglob("*.[xX][mM][lL]"), None) is None:
        return _with_text_labels(images, path, ignore)
    files = images.partners(None, ("annotations", "labels"), (".xml",), "annotation")
    return with_voc_boxes(images.data, images.root, files, ignore)


def read_images(path: Path, domain_field: str | None = None) -> Data:
    """The images alone, as source data. Masks beside them are not taken for images."""
    return _images(path, domain_field, "a folder of images, a COCO .json file or YOLO's data.yaml").data


def _with_text_labels(images: _Images, path: Path, ignore: tuple[str, ...]) -> Data:
    items = [item for domain in images.data.domains for item in domain.items]
    files = dict(zip(items, label_files([images.root.absolute() / item for item in items]), strict=True))
    if not (first := next(filter(None, files.values()), None)):
        raise DriftwiseError(f"There are no boxes for the images in {path}. Give {_FOR_A_DETECTOR}.")
    is_described = suffix(path.name) in YAML_SUFFIXES
    labelled = [domain for domain in images.data.domains if any(files[item] for item in domain.items)]
    left_out = [domain.name for domain in images.data.domains if domain not in labelled]
    data = replace(images.data, domains=tuple(labelled))
    data = data.noting(f"There are no label files for {listing(left_out)}, so it is left out." if left_out else None)
    files = {item: files[item] for domain in labelled for item in domain.items}
    data = with_yolo_boxes(data, files, path if is_described else description_near(first), ignore)
    names = [domain.name for domain in data.domains]
    return data.select(source="train") if is_described and "train" in names and len(names) > 1 else data


def _real(folders: Sequence[Path | None]) -> set[Path]:
    return {folder.resolve() for folder in folders if folder}


def _coco_file(path: Path) -> Path | None:
    if not path.is_dir():
        return path if suffix(path.name) == ".json" else None
    return next((file for file in (Path(entry.path) for entry in entries(path)) if is_coco_file(file)), None)


def _images(path: Path, domain_field: str | None, forms: str, masks: Path | None = None) -> _Images:
    if file := _coco_file(path):
        data, root = read_scenes(file, None, (), domain_field)
        first = data.domains[0].items[0].partition("/")[0]
        home = root / first if name_key(first) in IMAGE_FOLDERS else root
        return _Images(data, root, {domain.name: home for domain in data.domains})
    if domain_field:
        raise DriftwiseError(f"--domain-field applies to COCO files, and {path} is none. Leave it out.")
    if suffix(path.name) == ".txt" and path.resolve().parent.parent.name == "ImageSets":
        return _voc_list(path)
    if suffix(path.name) in YAML_SUFFIXES:
        return _yolo_splits(path)
    if not path.is_dir():
        raise DriftwiseError(f"Cannot read whole images from {path}. Give {forms}.")
    domains, homes, notes = [], {}, []
    for part in parts_with_images(path) or [path]:
        home = subfolder(part, IMAGE_FOLDERS) or part
        names, note = find_images(home, beside=(".xml", ".txt"))
        is_shared = masks is not None and masks.resolve() == home.resolve()
        if is_shared and not any(map(is_named_as_mask, names)):
            raise DriftwiseError(f"{masks} holds the images too. Name each mask NAME_mask.png, or keep them apart.")
        stems = {name.rpartition(".")[0] for name in names}
        names = [name for name in names if not _is_mask(home, name, None if is_shared else masks, stems)]
        if not names:
            raise DriftwiseError(f"{home} holds masks and no images. Give {forms}.")
        above = [] if part == path else [part.name]
        rows, _ = group_rows(["/".join([*above, *name.split("/")[:-1]]) or path.resolve().name for name in names])
        for name, own in rows.items():
            items = [(home / names[row]).relative_to(path).as_posix() for row in own]
            domains.append(file_domain(name, path, items, np.zeros(len(items))))
            homes[name] = home
        notes.append(note)
    order = in_usual_order(homes)
    return _Images(Data(tuple(sorted(domains, key=lambda each: order.index(each.name)))).noting(*notes), path, homes)


def _is_mask(home: Path, name: str, masks: Path | None, stems: set[str]) -> bool:
    if is_named_as_mask(name) and name.rpartition("_")[0] in stems:
        return True
    in_given = masks is not None and (home / name).resolve().is_relative_to(masks.resolve())
    return in_given or any(name_key(folder) in MASK_FOLDERS for folder in name.split("/")[:-1])


def _yolo_splits(path: Path) -> _Images:
    """A split that repeats an earlier one's images is left out, and val comes first."""
    (splits, note), root = DataYaml(path).splits(), path.absolute().parent
    names: dict[tuple[str, ...], str] = {}
    for name in sorted(splits, key=("val", "test", "train").index):
        names.setdefault(tuple(Path(os.path.relpath(image, root)).as_posix() for image in splits[name]), name)
    domains = tuple(file_domain(name, root, items, np.zeros(len(items))) for items, name in names.items())
    return _Images(Data(domains).noting(note), root, dict.fromkeys(names.values(), root))


def _voc_list(path: Path) -> _Images:
    """ImageSets/Main/val.txt and its like name a part of the images, without their endings."""
    root = path.resolve().parents[2]
    home = subfolder(root, IMAGE_FOLDERS)
    if home is None:
        raise DriftwiseError(f"{root} has no folder JPEGImages for the images that {path} lists.")
    files = {name.rpartition(".")[0]: name for name in find_images(home)[0]}
    items = []
    for line in filter(None, map(str.strip, read_text(path).splitlines())):
        if line not in files:
            raise DriftwiseError(f"{path} lists {line!r}, which is not in {home}. Give a list of one name a line.")
        items.append(f"{home.name}/{files[line]}")
    if not items:
        raise DriftwiseError(f"{path} lists no images. Give a list of one name a line.")
    return _Images(Data((file_domain(path.stem, root, items, np.zeros(len(items))),)), root, {path.stem: home})
