"""Folders of images with a mask or an annotation file for each: finding the folders, and pairing the files."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from driftwise.data.readers.common import entries, suffix, walk
from driftwise.data.text import listing, name_key
from driftwise.errors import DriftwiseError

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "leftimg8bit", "rgb anon")
MASK_FOLDERS = ("masks", "segmentationclass", "mask", "gtfine", "gt", "labels", "annotations")
# What data sets add to the names of an image and of its mask.
_ENDING = re.compile(r"_(leftImg8bit|rgb_anon|(gtFine|gt)_labelTrainIds|mask|label|L)$")
_LABEL_IDS = re.compile(r"_(gtFine|gt)_labelIds$")
_IMAGE_ENDING = re.compile(r"\.(jpe?g|png|tiff?|bmp|webp)$", re.IGNORECASE)


def subfolder(folder: Path, names: Sequence[str]) -> Path | None:
    """The first of `names` that `folder` has, in any letter case."""
    found = {name_key(entry.name): Path(entry.path) for entry in entries(folder) if entry.is_dir()}
    return next((found[name] for name in names if name in found), None)


def parts_with_images(root: Path) -> list[Path]:
    """`root` if it has a folder of images, or else its subfolders that have one."""
    if subfolder(root, IMAGE_FOLDERS):
        return [root]
    folders = [Path(entry.path) for entry in entries(root) if entry.is_dir()]
    return [folder for folder in folders if subfolder(folder, IMAGE_FOLDERS)]


def paired(images: Sequence[str], home: Path, folder: Path, suffixes: Collection[str], kind: str) -> list[Path]:
    """For each image below `home`, the file of the same name below `folder`."""
    files: dict[str, list[str]] = {}
    own_images = set(images) if folder.resolve() == home.resolve() else set()
    names = [name for name in walk(folder) if suffix(name) in suffixes and name not in own_images]
    for name in names:
        for key in _keys(name):
            files.setdefault(key, []).append(name)
    found = [next((files[key] for key in _keys(image) if key in files), []) for image in images]
    if missing := [image for image, own in zip(images, found, strict=True) if not own]:
        raise DriftwiseError(
            f"{home / missing[0]} has no {kind} in {folder}"
            + (f", nor have {len(missing) - 1:,} more images" if len(missing) > 1 else "")
            + f". Give each image its {kind}, under the same name, or remove the image. For a part of a Pascal VOC "
            "folder, give its list, such as ImageSets/Segmentation/val.txt."
        )
    owners: dict[str, str] = {}
    for image, own in zip(images, found, strict=True):
        if len(own) > 1 or owners.setdefault(own[0], image) != image:
            clashing = own if len(own) > 1 else [owners[own[0]], image]
            raise DriftwiseError(f"The {kind} of {home / image} is unclear: {listing(clashing)} share a name.")
    return [folder / own[0] for own in found]


def is_named_as_mask(name: str) -> bool:
    """As in Roboflow's export, where each lies beside its image."""
    return name.rpartition(".")[0].lower().endswith("_mask")


def _keys(name: str) -> Iterator[str]:
    """From the closest match to the loosest. `predict` calls the mask of a.jpg a.jpg.png."""
    stem = name.rpartition(".")[0]
    plain = _ENDING.sub("", _IMAGE_ENDING.sub("", stem))
    yield from (f"exact/{stem}", f"plain/{name_key(plain)}", f"raw/{name_key(_LABEL_IDS.sub('', plain))}")
