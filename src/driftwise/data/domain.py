"""A domain: labelled images of one kind, loaded one at a time."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import Dataset

from driftwise.data.annotations import Annotation
from driftwise.data.images import Picture
from driftwise.data.preprocessing import Preprocessing
from driftwise.errors import DriftwiseError
from driftwise.tasks.placement import Placement


class Scene(NamedTuple):
    """An image's mask or boxes, and where the image lies in the model's input."""

    truth: Any
    placement: Placement


@dataclass(frozen=True, eq=False)
class Domain:
    """Images in their given order.

    Attributes:
        labels: One int64 for each image.
        items: Each image's name, such as its path below the data's folder.
        load: Decodes the image at an index.
        group: "day" or "night", where the data says so.
        effect: Applied to the resized picture and its name. Corruptions go here: resizing would wash them out.
        annotations: Each image's mask or boxes, for a segmenter or a detector. The labels are then all 0.
    """

    name: str
    labels: np.ndarray = field(repr=False)
    items: Sequence[str] = field(repr=False)
    load: Callable[[int], Picture] = field(repr=False)
    group: str | None = None
    effect: Callable[[Picture, str], Picture] | None = field(default=None, repr=False)
    annotations: Sequence[Annotation] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def image(self, index: int, preprocessing: Preprocessing) -> torch.Tensor:
        """One image in [0, 1], at the model's size."""
        return self._prepared(self.load(index), index, preprocessing)

    def sample(self, index: int, preprocessing: Preprocessing) -> tuple[torch.Tensor, Scene | None]:
        """`image`, and its ground truth if the domain has annotations."""
        picture, scene = self.load(index), None
        if self.annotations is not None:
            placement = preprocessing.placement(picture)
            scene = Scene(self.annotations[index].read(placement.image), placement)
        return self._prepared(picture, index, preprocessing), scene

    def _prepared(self, picture: Picture, index: int, preprocessing: Preprocessing) -> torch.Tensor:
        try:
            picture = preprocessing.fit(picture)
        except DriftwiseError as error:
            raise DriftwiseError(f"{self.items[index]}: {error}") from error
        return preprocessing.to_tensor(self.effect(picture, self.items[index]) if self.effect else picture)

    def take(self, indices: ArrayLike) -> "Domain":
        """The images at these indices, in that order."""
        rows = np.asarray(indices, dtype=np.int64)
        items = [self.items[row] for row in rows.tolist()]
        annotations = self.annotations and [self.annotations[row] for row in rows.tolist()]
        load = partial(_load_row, self.load, rows)
        return replace(self, labels=self.labels[rows], items=items, load=load, annotations=annotations)

    def split(self, seed: int, held_out: float = 0.1) -> tuple["Domain", "Domain"]:
        """Kerssies' training and validation parts: the latter is the end of a seeded permutation."""
        rows = np.random.RandomState(seed).permutation(len(self))
        border = int((1 - held_out) * len(self))
        if not 0 < border < len(self):
            raise DriftwiseError(f"Cannot hold out {held_out:.0%} of the {len(self)} images of '{self.name}'.")
        return self.take(rows[:border]), self.take(rows[border:])

    def dataset(self, preprocessing: Preprocessing, *, normalized: bool = True) -> "DomainDataset":
        """As a torch Dataset of (image, label), such as `adapt(source=...)` takes."""
        return DomainDataset(self, preprocessing, normalized)


class DomainDataset(Dataset[tuple[torch.Tensor, int]]):
    """`labels` (or `targets`, as torchvision calls them) can be read without decoding an image."""

    def __init__(self, domain: Domain, preprocessing: Preprocessing, normalized: bool) -> None:
        self.domain, self.preprocessing, self.normalized = domain, preprocessing, normalized
        self.labels = self.targets = domain.labels

    def __len__(self) -> int:
        return len(self.domain)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        index = range(len(self))[index]
        image = self.domain.image(index, self.preprocessing)
        return self.preprocessing.normalize(image) if self.normalized else image, int(self.targets[index])


def join(domains: Sequence[Domain], name: str | None = None) -> Domain:
    """Several domains, one after the other, as one."""
    if len(domains) == 1:
        return replace(domains[0], name=name or domains[0].name)
    if any(domain.effect for domain in domains):
        raise DriftwiseError("Corrupted domains cannot be joined. Join the clean ones, and corrupt the result.")
    starts = np.cumsum([0, *map(len, domains)])
    return Domain(
        name or "+".join(domain.name for domain in domains),
        np.concatenate([domain.labels for domain in domains]),
        [item for domain in domains for item in domain.items],
        partial(_load_joined, tuple(domains), starts),
        annotations=[each for domain in domains for each in domain.annotations or ()] or None,
    )


def generator(seed: int, *purpose: object) -> np.random.Generator:
    """Random numbers that depend on the seed and the purpose alone, not on what was drawn before."""
    return np.random.default_rng([seed % 2**64, *(zlib.crc32(ascii(part).encode()) for part in purpose)])


def _load_row(load: Callable[[int], Picture], rows: np.ndarray, index: int) -> Picture:
    return load(int(rows[index]))


def _load_joined(domains: Sequence[Domain], starts: np.ndarray, index: int) -> Picture:
    which = int(np.searchsorted(starts, index, side="right")) - 1
    return domains[which].load(index - int(starts[which]))
