"""The images to assess, as batches, however the caller holds them. Labels that come with them are dropped unread."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, SequentialSampler, Subset
from torchvision.datasets import DatasetFolder

from driftwise.data.text import name_key
from driftwise.errors import DriftwiseError

_FORMS = "data must be a tensor of images, or a Dataset, a DataLoader or a list of images or of batches"
_ARRAY = Tensor | np.ndarray


def batches_of(data: Any, size: int) -> Iterator[tuple[Tensor, Sequence[int]]]:
    """Each batch, with the positions of its images in `data`. A DataLoader keeps its own batches."""
    if isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], _ARRAY) and data[0].ndim > 3:
        data = data[0]
    if isinstance(data, _ARRAY) and data.ndim:
        for start in range(0, len(data), size):
            yield _tensor(data[start : start + size]), range(start, min(start + size, len(data)))
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        yield from _stacked(((row, _images(data[row])) for row in _order(data)), size)
    elif isinstance(data, DataLoader) and _goes_class_by_class(data):
        order = _order(data.dataset)
        shuffled = DataLoader(
            data.dataset, data.batch_size, sampler=order, num_workers=data.num_workers, collate_fn=data.collate_fn
        )
        yield from ((batch, [order[row] for row in rows]) for batch, rows in _from_iterable(shuffled, size))
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping):
        yield from _from_iterable(data, size)
    else:
        remedy = " For files, use `driftwise assess`." if isinstance(data, str | os.PathLike) else ""
        raise DriftwiseError(f"{_FORMS}, not a {type(data).__name__}.{remedy}")


def _order(data: Any) -> Sequence[int]:
    return np.random.default_rng(0).permutation(len(data)).tolist() if _has_class_folders(data) else range(len(data))


def _has_class_folders(data: Any) -> bool:
    """Such a Dataset lists one class after the other, an order that would give the labels away."""
    if isinstance(data, Subset):
        return _has_class_folders(data.dataset)
    if isinstance(data, ConcatDataset):
        return any(map(_has_class_folders, data.datasets))
    # A single folder is the usual way to load images without labels.
    return isinstance(data, DatasetFolder) and len(data.classes) > 1


def _goes_class_by_class(loader: DataLoader[Any]) -> bool:
    has_own_batches = loader.batch_size is None and loader.batch_sampler is not None
    return isinstance(loader.sampler, SequentialSampler) and not has_own_batches and _has_class_folders(loader.dataset)


def _from_iterable(data: Iterable[Any], size: int) -> Iterator[tuple[Tensor, Sequence[int]]]:
    batched, done = isinstance(data, DataLoader) and data.batch_sampler is not None, 0
    entries = (_images(entry, batched) for entry in data)
    for are_batches, run in groupby(entries, lambda entry: batched or isinstance(entry, list) or entry.ndim > 3):
        groups: Iterable[Any] = run if are_batches else [run]  # noqa: B031 (it is used once)
        for entry in groups:
            for batch, rows in _stacked(enumerate(entry, done), len(entry) if are_batches else size):
                yield batch, rows
                done = rows[-1] + 1


def _images(entry: Any, batched: bool = False) -> Any:
    """The image or images of one entry, without what comes beside them."""
    if isinstance(entry, Mapping):
        entry = next((entry[key] for key in ("pixel_values", "image", "images") if key in entry), None)
    elif isinstance(entry, tuple | list) and entry and not (_are_images(entry) and (batched or len(entry) > 1)):
        entry = entry[0]
    if isinstance(entry, tuple | list) and all(isinstance(each, _ARRAY) for each in entry):
        return [_tensor(each) for each in entry]
    if not isinstance(entry, _ARRAY):
        raise DriftwiseError(f"{_FORMS}, with tensors as images. It holds a {type(entry).__name__}: add a transform.")
    return _tensor(entry)


def _are_images(entry: Sequence[Any]) -> bool:
    """Whether this is a detector's batch, and not an image with its mask."""
    return all(
        isinstance(each, Tensor) and each.ndim == 3 and (len(each), each.dtype) == (len(entry[0]), entry[0].dtype)
        for each in entry
    )


def _tensor(images: Tensor | np.ndarray) -> Tensor:
    return images if isinstance(images, Tensor) else torch.from_numpy(images.copy())


def _stacked(images: Iterable[tuple[int, Tensor]], size: int) -> Iterator[tuple[Tensor, Sequence[int]]]:
    """Neighbours of one size make a batch."""
    for _, alike in groupby(images, lambda pair: pair[1].shape):
        while pairs := list(islice(alike, size)):
            yield torch.stack([image for _, image in pairs]), [row for row, _ in pairs]


def in_class_folders(items: Sequence[str], classes: Iterable[str]) -> bool:
    """Whether most of the images lie in folders that are named after classes."""
    known = set(map(name_key, classes))
    return 2 * sum(name_key(PurePosixPath(item).parent.name) in known for item in items) > len(items)


def without_class_order(items: Sequence[str], seed: int) -> list[str]:
    """Shuffled within each folder of class folders, in an order that no image's class folder has a say in."""
    places = {folder: place for place, folder in enumerate(dict.fromkeys(folder_of(item, True) for item in items))}
    names = [os.fsencode(PurePosixPath(item).name) for item in items]
    # Files of one name, as in cat/1.jpg and dog/1.jpg, must not become neighbours in the order of their classes.
    draws = np.random.default_rng(seed).integers(2**63, size=len(items)).tolist()
    seen = Counter(names)
    keys = [
        (places[folder_of(item, True)], hashlib.sha256(b"%d %d %s" % (seed, draw * (seen[name] > 1), name)).digest())
        for item, name, draw in zip(items, names, draws, strict=True)
    ]
    return [item for _, item in sorted(zip(keys, items, strict=True))]


def folder_of(item: str, in_class_folder: bool) -> str:
    folder = PurePosixPath(item).parent
    return str(folder.parent if in_class_folder else folder)
