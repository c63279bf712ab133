"""Labelled source data, however the caller holds it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from driftwise.core.input.intake import Intake
from driftwise.core.learning.random import Random
from driftwise.errors import DriftwiseError
from driftwise.tasks import MultiLabel, SingleLabel, Task

SourceData = tuple[Any, Any] | Dataset[Any] | DataLoader[Any]
_MOST_STREAMED_BYTES = 2**31
_MOST_SCANNED = 20_000
_FORMS = "source must be a pair (images, labels), or a Dataset or DataLoader of such pairs"


class Source:
    """Source images by row number, loaded on demand, checked, and moved to the adapter's device."""

    def __init__(self, data: SourceData, intake: Intake, random: Random, multilabel: bool = False) -> None:
        self._intake, self._random = intake, random
        self.task: Task = MultiLabel() if multilabel else SingleLabel()
        self._size, self._fetch, self._known_labels = _open(data)
        self.classes: int | None = None
        if not self._size:
            raise DriftwiseError("The source data is empty. Pass some labelled images of the kind the model knows.")

    def __len__(self) -> int:
        return self._size

    def load(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        try:
            images, labels, *_ = self._fetch(rows.tolist())
            labels = torch.as_tensor(labels)
        except DriftwiseError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            raise DriftwiseError(f"{_FORMS}, with tensors of one size and numbers as labels: {error}") from error
        x = self._intake.convert(images)
        if not x.isfinite().all():
            raise DriftwiseError("The source data has an image with NaN or infinite values. Leave it out.")
        self._intake.allow_range_of(x)
        self._intake.inspect(x)
        return x, self._checked(labels.to(x.device))

    def shuffled(self, limit: int | None = None) -> Tensor:
        """Row numbers in a random order: source data often comes sorted by class."""
        return self._random.permutation(len(self))[:limit]

    def batches(self, size: int, limit: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over at most `limit` images, in a random order."""
        return map(self.load, self.shuffled(limit).split(size))

    def labelled_rows(self) -> tuple[Tensor, Tensor]:
        """Row numbers and their labels. A Dataset that does not list its labels is sampled, not read whole."""
        if self._known_labels is not None:
            labels = self._checked(self._known_labels.to(self._intake.mean.device))
            return torch.arange(len(self), device=labels.device), labels
        rows = self.shuffled(_MOST_SCANNED)
        return rows, torch.cat([self.load(part)[1] for part in rows.split(256)])

    def _checked(self, labels: Tensor) -> Tensor:
        labels = self.task.targets(labels)
        if self.classes is not None and (wrong := labels[(labels < 0) | (labels >= self.classes)]).numel():
            raise DriftwiseError(
                f"The source data has the label {int(wrong[0])}. Number the model's classes 0 to {self.classes - 1}."
            )
        return labels


def _open(data: Any) -> tuple[int, Callable[[list[int]], Sequence[Any]], Tensor | None]:
    """The number of images, a function from row numbers to a batch, and all labels if they come cheaply."""
    if isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Tensor | np.ndarray):
        images, labels = data[0], _as_labels(data[1])
        if labels is None or labels.shape[:1] != images.shape[:1]:
            raise DriftwiseError(f"The source data has {len(images)} images. Give as many labels, as numbers.")
        return len(images), lambda rows: (images[rows], labels[rows]), labels
    if isinstance(data, DataLoader):
        if isinstance(data.dataset, IterableDataset) or data.batch_size is None:
            return _open(_gather(data))
        return _open_dataset(data.dataset, sorted(data.sampler), data.collate_fn)
    if isinstance(data, IterableDataset):
        return _open(_gather(DataLoader(data, batch_size=64)))
    if isinstance(data, Dataset | list) and hasattr(data, "__len__"):
        return _open_dataset(data, range(len(data)), default_collate)
    raise DriftwiseError(f"{_FORMS}, not a {type(data).__name__}.")


def _open_dataset(
    dataset: Any, members: Sequence[int], collate: Callable[[list[Any]], Any]
) -> tuple[int, Callable[[list[int]], Sequence[Any]], Tensor | None]:
    labels = _as_labels(getattr(dataset, "labels", getattr(dataset, "targets", None)))
    listed = labels is not None and len(labels) == len(dataset) and not getattr(dataset, "target_transform", None)
    known = labels[list(members)] if labels is not None and listed else None
    return len(members), lambda rows: collate([dataset[members[row]] for row in rows]), known


def _as_labels(labels: Any) -> Tensor | None:
    array = labels if isinstance(labels, Tensor) else np.array(labels)
    return torch.as_tensor(array) if array.ndim and (isinstance(array, Tensor) or array.dtype.kind in "fiub") else None


def _gather(batches: Iterable[Any]) -> tuple[Tensor, Tensor]:
    images, labels, size = [], [], 0
    for batch in batches:
        images.append(batch[0])
        labels.append(batch[1])
        if (size := size + batch[0].nbytes) > _MOST_STREAMED_BYTES:
            raise DriftwiseError("Source data that cannot be indexed is limited to 2 GiB. Pass a part, or a Dataset.")
    return (torch.cat(images), torch.cat(labels)) if images else (torch.empty(0), torch.empty(0))
