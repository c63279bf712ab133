"""Reading source data by row number, however the caller holds it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from driftwise.errors import DriftwiseError

FORMS = "source must be images, or a pair (images, labels), or a Dataset or DataLoader of either"
_MOST_STREAMED_BYTES = 2**31
_ARRAY = Tensor | np.ndarray


class Rows(NamedTuple):
    size: int
    fetch: Callable[[list[int]], tuple[Any, Any]]
    """From row numbers to images and labels, each as a batch or a sequence. The labels are None if there are none."""
    labels: Tensor | None = None
    """All labels, if they come cheaply."""


def open_rows(data: Any) -> Rows:
    if isinstance(data, _ARRAY) and data.ndim:
        return Rows(len(data), lambda rows: (data[rows], None))
    if _is_pair(data):
        return open_rows(data[0]) if data[1] is None else _open_pair(*data)
    if isinstance(data, DataLoader):
        if isinstance(data.dataset, IterableDataset) or data.batch_size is None:
            return _gather(map(_split, data))
        return _open_dataset(data.dataset, sorted(data.sampler), data.collate_fn)
    if isinstance(data, IterableDataset):
        return _gather(_unzip([item]) for item in data)
    if isinstance(data, Dataset | list | tuple) and hasattr(data, "__len__"):
        return _open_dataset(data, range(len(data)), default_collate)
    raise DriftwiseError(f"{FORMS}, not a {type(data).__name__}.")


def _is_pair(data: Any) -> bool:
    """Whether this is (images, labels), and not a list of two images or of two labelled images."""
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return False
    first, second = data
    if isinstance(first, _ARRAY):
        alike = isinstance(second, _ARRAY) and (first.ndim, first.dtype) == (second.ndim, second.dtype)
        return not (alike and (first.ndim == 3 or (first.ndim > 3 and isinstance(data, list))))
    return isinstance(data, tuple) and isinstance(first, list) and all(isinstance(each, _ARRAY) for each in first)


def _open_pair(images: Any, labels: Any) -> Rows:
    if not (isinstance(labels, _ARRAY | Sequence) and getattr(labels, "ndim", 1) > 0 and len(labels) == len(images)):
        labels = _as_labels(labels)
        if labels is None or len(labels) != len(images):
            raise DriftwiseError(f"The source data has {len(images)} images. Give as many labels, as numbers.")
    known = _as_labels(labels)
    return Rows(len(images), lambda rows: (_pick(images, rows), _pick(labels if known is None else known, rows)), known)


def _pick(values: Any, rows: list[int]) -> Any:
    return values[rows] if isinstance(values, _ARRAY) else [values[row] for row in rows]


def _open_dataset(dataset: Any, members: Sequence[int], collate: Callable[[list[Any]], Any]) -> Rows:
    labels = _as_labels(getattr(dataset, "labels", getattr(dataset, "targets", None)))
    listed = labels is not None and len(labels) == len(dataset) and not getattr(dataset, "target_transform", None)

    def fetch(rows: list[int]) -> tuple[Any, Any]:
        items = [dataset[members[row]] for row in rows]
        # The default would fail on images of differing sizes, and on a detector's annotations.
        return _unzip(items) if collate is default_collate else _split(collate(items))

    return Rows(len(members), fetch, labels[list(members)] if labels is not None and listed else None)


def _split(item: Any) -> tuple[Any, Any]:
    """One item or one batch, as its images and its labels."""
    if isinstance(item, Mapping):
        images = next((item[key] for key in ("pixel_values", "image", "images") if key in item), None)
        return images, item.get("labels", item.get("label"))
    if isinstance(item, tuple | list) and item:
        only_images = all(isinstance(each, Tensor) and each.ndim == 3 and each.dtype == item[0].dtype for each in item)
        return (item, None) if only_images else (item[0], item[1] if len(item) > 1 else None)
    return item, None


def _unzip(items: list[Any]) -> tuple[list[Any], list[Any] | None]:
    pairs = [(*item, None)[:2] if isinstance(item, tuple | list) else _split(item) for item in items]
    return [image for image, _ in pairs], None if pairs[0][1] is None else [label for _, label in pairs]


def _as_labels(labels: Any) -> Tensor | None:
    try:
        array = labels if isinstance(labels, Tensor) else np.array(labels)
    except ValueError:  # such as masks of differing sizes
        return None
    return torch.as_tensor(array) if array.ndim and (isinstance(array, Tensor) or array.dtype.kind in "fiub") else None


def _gather(batches: Iterable[tuple[Any, Any]]) -> Rows:
    images: list[Any] = []
    labels: list[Any] = []
    size = 0
    for x, y in batches:
        if not (isinstance(x, Iterable) and all(isinstance(image, _ARRAY) for image in x)):
            raise DriftwiseError(f"{FORMS}, with tensors as images.")
        images.extend(x)
        labels.extend(() if y is None else y)
        if (size := size + sum(image.nbytes for image in x)) > _MOST_STREAMED_BYTES:
            raise DriftwiseError("Source data that cannot be indexed is limited to 2 GiB. Pass a part, or a Dataset.")
    return _open_pair(images, labels) if labels else Rows(len(images), lambda rows: (_pick(images, rows), None))
