"""Images without labels: a folder, a manifest, one image or a video."""

import itertools
import os
from collections.abc import Container, Generator, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from driftwise.data.image_files import IMAGE_SUFFIXES, open_image
from driftwise.data.preprocessing import Preprocessing
from driftwise.data.readers.common import existing, find_images, suffix
from driftwise.data.readers.manifest import MANIFEST_SUFFIXES, Columns, manifest_paths
from driftwise.data.stream import check_batch_size, in_background, stack
from driftwise.data.video import VIDEO_SUFFIXES, Frame, video_frames
from driftwise.errors import DriftwiseError
from driftwise.tasks.placement import Placement


@dataclass(frozen=True, eq=False)
class UnlabelledBatch:
    """`images` are in [0, 1]. One that cannot be read is all NaN, which adapters leave out, and has an error."""

    images: torch.Tensor
    items: tuple[str, ...]
    seconds: tuple[float | None, ...]
    errors: tuple[str | None, ...]
    placements: tuple[Placement | None, ...] = ()


class Unlabelled:
    """The images at a path, in order. `items` holds their names; None for a video, whose frames are NAME#NUMBER.

    `columns` names a manifest's column of paths, as in "path=photo", if it has none of the usual headings.
    """

    def __init__(self, path: str | os.PathLike[str], *, columns: Columns = None) -> None:
        self.path = existing(path)
        self.name = str(self.path)
        self.items: list[str] | None = None
        self.notes: tuple[str, ...] = ()
        kind = suffix(self.path.name)
        if columns and kind not in MANIFEST_SUFFIXES:
            raise DriftwiseError(f"--columns applies to manifests, and {path} is none. Leave it out.")
        if self.path.is_dir():
            self.items, note = find_images(self.path)
            self.notes = (note,) if note else ()
        elif kind in MANIFEST_SUFFIXES:
            self.items, note = manifest_paths(self.path, columns)
            self.notes = (note,) if note else ()
        elif kind in IMAGE_SUFFIXES:
            self.items = [self.path.name]
        elif kind not in VIDEO_SUFFIXES:
            raise DriftwiseError(
                f"Cannot read images from {path}. Give a folder, a .csv manifest, an image or a video "
                f"({', '.join(sorted(VIDEO_SUFFIXES))})."
            )

    def batches(
        self, batch_size: int, preprocessing: Preprocessing, start: int = 0, skip: Container[str] = ()
    ) -> Generator[UnlabelledBatch, None, None]:
        """From image number `start` on, without those named in `skip`."""
        check_batch_size(batch_size)
        root = self.path if self.path.is_dir() else self.path.parent
        frames: Iterator[Frame] = (
            video_frames(self.path)
            if self.items is None
            else ((item, None, partial(open_image, root / item)) for item in self.items)
        )
        wanted = (frame for frame in itertools.islice(frames, start, None) if frame[0] not in skip)
        # One worker, since the jobs take turns at the same iterator.
        job = partial(next_batches, wanted, batch_size, preprocessing)
        for batches in in_background(itertools.repeat(job), workers=1):
            if not batches:
                return
            yield from batches


def next_batches(frames: Iterator[Frame], size: int, preprocessing: Preprocessing) -> list[UnlabelledBatch]:
    """One, or none at the end. Where the frames change their size, a new batch begins."""
    rows: list[tuple[str, float | None, torch.Tensor | None, str | None, Placement | None]] = []
    for item, seconds, load in itertools.islice(frames, size):
        try:
            rows.append((item, seconds, preprocessing(picture := load()), None, preprocessing.placement(picture)))
        except DriftwiseError as error:
            rows.append((item, seconds, None, str(error), None))
    usual = (preprocessing.channels, *(preprocessing.size or (32, 32)))
    blank = torch.full(next((row[2].shape for row in rows if row[2] is not None), usual), torch.nan)
    filled = [(*row[:2], blank if row[2] is None else row[2], *row[3:]) for row in rows]
    columns = (zip(*alike, strict=True) for _, alike in itertools.groupby(filled, lambda row: row[2].shape))
    return [UnlabelledBatch(stack(images, items), items, times, *rest) for items, times, images, *rest in columns]
