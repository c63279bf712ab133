"""A stream: images of several domains in one order, loaded in the background."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch

from driftwise.data.domain import Domain, Scene
from driftwise.data.preprocessing import Preprocessing
from driftwise.errors import DriftwiseError

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Segment:
    """A stretch that no batch crosses: one visit to a domain. `rows` count through the stream's domains in turn."""

    name: str
    rows: np.ndarray
    lap: int = 0

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True, eq=False)
class Batch:
    """`images` are in [0, 1]. `domain` names the segment, `origins` each image's own domain (mixed orders differ)."""

    images: torch.Tensor
    labels: torch.Tensor
    domain: str
    items: tuple[str, ...]
    origins: tuple[str, ...]
    segment: int
    lap: int
    scenes: tuple[Scene, ...] = ()
    """The masks or boxes, if the domains have annotations."""


@dataclass(frozen=True, eq=False)
class Stream:
    domains: tuple[Domain, ...]
    segments: tuple[Segment, ...]

    def __len__(self) -> int:
        """The number of images."""
        return sum(map(len, self.segments))

    @cached_property
    def starts(self) -> np.ndarray:
        """The row at which each domain begins."""
        return np.cumsum([0, *map(len, self.domains)])

    @cached_property
    def labels(self) -> np.ndarray:
        """The label of each row, so a segment's are `labels[segment.rows]`."""
        return np.concatenate([domain.labels for domain in self.domains])

    def count_batches(self, batch_size: int) -> int:
        check_batch_size(batch_size)
        return sum(-(-len(segment) // batch_size) for segment in self.segments)

    def batches(self, batch_size: int, preprocessing: Preprocessing, start: int = 0) -> Generator[Batch, None, None]:
        """The batches from number `start` on. A segment's last one may be short."""
        check_batch_size(batch_size)
        jobs = (
            partial(self._batch, number, segment.rows[first : first + batch_size], preprocessing)
            for number, segment in enumerate(self.segments)
            for first in range(0, len(segment), batch_size)
        )
        return in_background(itertools.islice(jobs, start, None))

    def _batch(self, number: int, rows: np.ndarray, preprocessing: Preprocessing) -> Batch:
        which = np.searchsorted(self.starts, rows, side="right") - 1
        places = [(self.domains[k], int(row - self.starts[k])) for k, row in zip(which, rows, strict=True)]
        items = tuple(domain.items[index] for domain, index in places)
        images, scenes = zip(*(domain.sample(index, preprocessing) for domain, index in places), strict=True)
        origins = tuple(domain.name for domain, _ in places)
        segment = self.segments[number]
        labels, known = torch.from_numpy(self.labels[rows]), tuple(filter(None, scenes))
        return Batch(stack(images, items), labels, segment.name, items, origins, number, segment.lap, known)


def check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise DriftwiseError(f"The batch size is {batch_size}. Give 1 or more.")


def stack(images: Sequence[torch.Tensor], items: Sequence[str]) -> torch.Tensor:
    for image, item in zip(images, items, strict=True):
        if image.shape != images[0].shape:
            raise DriftwiseError(
                f"The images differ in size: {items[0]} is {images[0].shape[2]}×{images[0].shape[1]} and {item} "
                f"{image.shape[2]}×{image.shape[1]}. Give the model's input size with --size, or use --batch-size 1."
            )
    # NumPy, since torch would start a second pool of threads beside the model's.
    return torch.from_numpy(np.stack([image.numpy() for image in images]))


def in_background(jobs: Iterable[Callable[[], T]], workers: int | None = None) -> Generator[T, None, None]:
    """The jobs' results in order. Only a few are done ahead, so memory stays flat."""
    workers = workers or min(4, max(1, (os.cpu_count() or 1) // 2))
    pool = ThreadPoolExecutor(workers, thread_name_prefix="driftwise-load")
    ahead: deque[Future[T]] = deque()
    try:
        for job in jobs:
            ahead.append(pool.submit(job))
            if len(ahead) > workers + 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
