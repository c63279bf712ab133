"""Images with masks: images/ beside masks/, or Pascal VOC's folders."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from driftwise.data.annotations import USUALLY_IGNORED, Legend
from driftwise.data.collection import Data
from driftwise.data.masks import (
    Colours,
    MaskFile,
    Reading,
    is_black_and_white,
    mask_numbers,
    open_mask,
    read_mask_classes,
)
from driftwise.data.readers import cityscapes
from driftwise.data.readers.common import entries

_CLASS_FILES = ("labelmap.txt", "classes.txt", "class_names.txt", "_classes.csv", "classes.csv")
_LOOKED_AT = 50


def with_masks(
    data: Data,
    root: Path,
    files: Sequence[Sequence[Path]],
    mask_classes: str | None,
    ignore: tuple[str, ...],
    from_one: bool,
) -> Data:
    """`data` with the masks in `files`, which has a list for each domain."""
    every = [file for own in files for file in own]
    beside = {entry.name.lower(): entry.path for folder in (every[0].parent, root) for entry in entries(folder)}
    listed = mask_classes or next((beside[name] for name in _CLASS_FILES if name in beside), None)
    names, colours = read_mask_classes(listed) if listed else ({}, {})
    notes = [f"The masks' classes are named in {Path(listed).name}." if listed and not mask_classes else None]
    if cityscapes.has_label_ids(every[0]):
        names, colours = dict(enumerate(cityscapes.scored_classes().values())), {}
        notes = ["The masks hold Cityscapes' label ids, which are read as its 19 training classes."]
    if from_one and 0 in names:
        names = {number + 1: name for number, name in names.items()}
    reading, white_is_one = _reading(every[:: 1 + len(every) // _LOOKED_AT], colours, len(names))
    if reading == "black and white":
        notes.append("The masks have stray grey values, as JPEG leaves them. Those from 128 on are read as white.")
        if {(0, 0, 0), (255, 255, 255)} <= colours.keys():
            names = {0: names[colours[0, 0, 0]], 1: names[colours[255, 255, 255]]}
    legend = Legend(names, ignore, white_is_one=white_is_one, from_one=from_one, lists_objects=False)

    def masks(items: Sequence[str], own: Sequence[Path]) -> list[MaskFile]:
        return [MaskFile(file, legend, colours, reading, root / item) for item, file in zip(items, own, strict=True)]

    pairs = zip(data.domains, files, strict=True)
    domains = tuple(replace(domain, annotations=masks(domain.items, own)) for domain, own in pairs)
    return replace(data, domains=domains).noting(*notes)


def _reading(sample: Sequence[Path], colours: Colours, classes: int) -> tuple[Reading, bool]:
    """And whether white is a class. One mask cannot tell, since it may be all black."""
    greys, numbers = np.zeros(256), set[int]()
    for file in sample:
        mask = open_mask(file)[0]
        if mask.mode in ("1", "L", "LA") or (
            mask.mode in ("RGB", "RGBA") and np.ptp(np.asarray(mask)[..., :3], 2).max() < 32
        ):
            greys += mask.convert("L").histogram()
        elif not colours:
            numbers |= set(np.unique(mask_numbers(mask, colours, file)).tolist())
    seen = greys.nonzero()[0].tolist()
    if seen and seen[-1] >= classes and all((grey,) * 3 in colours for grey in seen):
        return "colours", False
    if is_black_and_white(greys, mask.format == "JPEG"):
        return "black and white", True
    is_one_bit = mask.mode == "1"  # Its white is the number 1 already.
    return "numbers", {*seen, *numbers} - {0} == {USUALLY_IGNORED} and not (colours or is_one_bit)
