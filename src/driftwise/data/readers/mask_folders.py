"""Images with masks: images/ beside masks/, or Pascal VOC's folders."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from driftwise.data.annotations import USUALLY_IGNORED, Legend
from driftwise.data.collection import Data
from driftwise.data.masks import MaskFile, read_mask, read_mask_classes
from driftwise.data.readers.common import entries

_CLASS_FILES = ("labelmap.txt", "classes.txt", "class_names.txt")
_LOOKED_AT = 50


def with_masks(
    data: Data, root: Path, files: Sequence[Sequence[Path]], mask_classes: str | None, ignore: tuple[str, ...]
) -> Data:
    """`data` with the masks in `files`, which has a list for each domain."""
    beside = {entry.name.lower(): entry.path for entry in entries(root)}
    listed = mask_classes or next((beside[name] for name in _CLASS_FILES if name in beside), None)
    names, colours = read_mask_classes(listed) if listed else ((), {})
    every = [file for own in files for file in own]
    seen: set[int] = set()
    for file in every[:: 1 + len(every) // _LOOKED_AT]:
        if not (seen := seen | set(np.unique(read_mask(file, colours)).tolist())) <= {0, USUALLY_IGNORED}:
            break
    legend = Legend(dict(enumerate(names)), ignore, white_is_one=seen - {0} == {USUALLY_IGNORED} and not colours)
    domains = tuple(
        replace(domain, annotations=[MaskFile(file, legend, colours) for file in own])
        for domain, own in zip(data.domains, files, strict=True)
    )
    note = f"The masks' classes are named in {Path(listed).name}." if listed and not mask_classes else None
    return replace(data, domains=domains).noting(note)
