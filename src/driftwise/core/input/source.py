"""Source data: images of the kind that the model was trained on, with or without their labels."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from driftwise.core.execution.context import own_draws
from driftwise.core.input.intake import Intake
from driftwise.core.input.source_forms import FORMS, open_rows
from driftwise.core.learning.random import Random
from driftwise.errors import DriftwiseError
from driftwise.tasks import MultiLabel, SingleLabel, Task

SourceData = Tensor | np.ndarray | Sequence[Any] | Dataset[Any] | DataLoader[Any]
_MOST_SCANNED = 20_000
# Stored states hold digests, so these never change.
_DIGESTED_IMAGES, _DIGESTED_VALUES = 500, 2**26


class Source:
    """Source images by row number, loaded on demand, checked, and moved to the adapter's device."""

    def __init__(self, data: SourceData, intake: Intake, random: Random, multilabel: bool = False) -> None:
        self._intake, self._random = intake, random
        self.task: Task = MultiLabel() if multilabel else SingleLabel()
        self._size, self._fetch, self._known_labels = open_rows(data)
        self.classes: int | None = None
        if not self._size:
            raise DriftwiseError("The source data is empty. Pass some images of the kind that the model knows.")

    def __len__(self) -> int:
        return self._size

    @property
    def labelled(self) -> bool:
        """Whether `load` gives labels. Masks and boxes are not read, so a dense task's source data has none."""
        return not self.task.dense and self._has_labels

    @cached_property
    def _has_labels(self) -> bool:
        with _explained():
            return self._fetch([0])[1] is not None

    def require_labels(self) -> None:
        if not self.labelled:
            remedy = (
                f"those of {self.task.name} are not read. Switch its replay off"
                if self.task.dense
                else "it has images alone. Pass source=(images, labels)"
            )
            raise DriftwiseError(f"This method needs the source data's labels, and {remedy}, or use auto.")

    def images(self, rows: Tensor) -> Tensor:
        """Images that differ in size are cut to the middle part that they all have, so one row comes whole."""
        with _explained():
            return self._converted(self._fetch(rows.tolist())[0])

    def load(self, rows: Tensor) -> tuple[Tensor, Any]:
        """The rows' `images`, and a tensor of their labels, or None unless the data is `labelled`."""
        if not self.labelled:
            return self.images(rows), None
        with _explained():
            images, labels = self._fetch(rows.tolist())
            labels = torch.as_tensor(default_collate(list(labels)) if isinstance(labels, list | tuple) else labels)
            x = self._converted(images)
        return x, self._checked(labels.to(x.device))

    def shuffled(self, limit: int | None = None) -> Tensor:
        """Row numbers in a random order: source data often comes sorted by class."""
        return self._random.permutation(len(self))[:limit]

    def evenly_spaced(self, limit: int) -> Tensor:
        """Row numbers from all over the data, for which no random number is drawn."""
        return torch.linspace(0, len(self) - 1, min(len(self), limit)).long()

    def batches(self, size: int, limit: int | None = None) -> Iterator[tuple[Tensor, Any]]:
        """One pass over at most `limit` images, in a random order."""
        return map(self.load, self.shuffled(limit).split(size))

    def labelled_rows(self) -> tuple[Tensor, Tensor]:
        """Row numbers and their labels. A Dataset that does not list its labels is sampled, not read whole."""
        self.require_labels()
        if self._known_labels is not None:
            labels = self._checked(self._known_labels.to(self._intake.mean.device))
            return torch.arange(len(self), device=labels.device), labels
        rows = self.shuffled(_MOST_SCANNED)
        return rows, torch.cat([self.load(part)[1] for part in rows.split(256)])

    def digest(self) -> str:
        """A name for the content: the size, and evenly spaced images with their labels. Nothing is computed from the
        values, so it is the same on every processor."""
        content = hashlib.sha256(str(len(self)).encode())
        with _explained(), own_draws(0):  # A Dataset may augment its images at random.
            values = math.prod(self._fetch([0])[0][0].shape)
            count = min(len(self), _DIGESTED_IMAGES, math.ceil(_DIGESTED_VALUES / values))
            for number in range(count):
                images, labels = self._fetch([number * len(self) // count])
                for part in (images[0], labels[0]) if self.labelled else (images[0],):
                    plain = part.float().numpy(force=True) if isinstance(part, Tensor) else part
                    content.update(np.asarray(plain, "<f4").tobytes())
        return content.hexdigest()[:32]

    def _converted(self, images: Any) -> Tensor:
        x = self._intake.convert(_stacked(images) if isinstance(images, list | tuple) else images)
        if not x.isfinite().all():
            raise DriftwiseError("The source data has an image with NaN or infinite values. Leave it out.")
        self._intake.allow_range_of(x)
        self._intake.inspect(x)
        return x

    def _checked(self, labels: Tensor) -> Tensor:
        labels = self.task.targets(labels)
        if self.classes is not None and (wrong := labels[(labels < 0) | (labels >= self.classes)]).numel():
            raise DriftwiseError(
                f"The source data has the label {int(wrong[0])}. Number the model's classes 0 to {self.classes - 1}."
            )
        return labels


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except DriftwiseError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise DriftwiseError(f"{FORMS}, with tensors as images and labels as numbers: {error}") from error


def _stacked(images: Sequence[Any]) -> Tensor:
    """Cutting keeps the statistics of the pixels, which resizing would blur."""
    tensors = [torch.from_numpy(image.copy()) if isinstance(image, np.ndarray) else image for image in images]
    if all(isinstance(image, Tensor) and image.ndim >= 3 for image in tensors):
        for axis in (-2, -1):
            side = min(image.shape[axis] for image in tensors)
            tensors = [image.narrow(axis, (image.shape[axis] - side) // 2, side) for image in tensors]
    return torch.stack(tensors)
