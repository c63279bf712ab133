"""Any torch Dataset whose items are (image, label), or dicts with those keys."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset, TensorDataset

from driftwise.data.collection import Data
from driftwise.data.domain import Domain
from driftwise.data.images import Picture, to_picture
from driftwise.data.readers.arrays import Numbered, check_labels
from driftwise.data.readers.common import day_or_night
from driftwise.errors import DriftwiseError

# Users' datasets are seldom written for threads.
_ONE_AT_A_TIME = threading.RLock()


class _Items:
    def __init__(self, dataset: Any, name: str) -> None:
        self.dataset, self.name = dataset, name

    def pair(self, index: int) -> tuple[Any, Any]:
        with _ONE_AT_A_TIME:
            item = self.dataset[index]
        if isinstance(item, Mapping) and "label" in item and (key := {"image", "img"} & set(item)):
            return item[min(key)], item["label"]
        if isinstance(item, tuple | list) and len(item) >= 2:
            return item[0], item[1]
        raise DriftwiseError(f"Item {index} of '{self.name}' is a {type(item).__name__}. Return (image, label).")

    def __call__(self, index: int) -> Picture:
        return to_picture(self.pair(index)[0], f"Image {index} of '{self.name}'")


def read_datasets(datasets: Mapping[str, Any]) -> Data:
    """One domain for each dataset, or pair of arrays (images, labels)."""
    domains, named = [], set()
    for name, dataset in datasets.items():
        if isinstance(dataset, tuple) and len(dataset) == 2 and hasattr(dataset[0], "shape"):
            numbers = check_labels(np.asarray(dataset[1]), len(dataset[0]), f"'{name}'")
            dataset = list(zip(dataset[0], numbers, strict=True))
        if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, a) for a in ("__len__", "__getitem__")):
            raise DriftwiseError(
                f"Cannot read a {type(dataset).__name__}. Give a path, or a Dataset with a length and items by index."
            )
        if not len(dataset):
            raise DriftwiseError(f"The dataset '{name}' is empty. Give one with images.")
        items = _Items(dataset, name)
        labels = _stored_labels(dataset)
        # `targets` is only a convention: a subclass may relabel its items without changing it.
        spots = np.linspace(0, len(dataset) - 1, 8, dtype=int).tolist()
        if labels is None or not all(np.array_equal(labels[spot], items.pair(spot)[1]) for spot in spots):
            labels = np.array([np.asarray(items.pair(index)[1]) for index in range(len(dataset))])
        else:
            named.add(_stored_classes(dataset))
        labels = check_labels(labels, len(dataset), f"'{name}'")
        domains.append(Domain(name, labels, Numbered(name, range(len(labels))), items, day_or_night(name)))
    if len(named := named - {None}) > 1 or not domains:
        raise DriftwiseError("Give one dataset or more, all with the same `classes`.")
    classes = named.pop() if named else None
    fits = classes is not None and all(domain.labels.max() < len(classes) for domain in domains)
    return Data(tuple(domains), classes if fits else None)


def _stored_labels(dataset: Any) -> np.ndarray | None:
    """The labels, if they can be had without decoding every image."""
    if isinstance(dataset, Subset):
        labels = _stored_labels(dataset.dataset)
        return None if labels is None else labels[np.asarray(dataset.indices)]
    if isinstance(dataset, TensorDataset) and len(dataset.tensors) > 1:
        return dataset.tensors[1].numpy(force=True)
    targets = getattr(dataset, "targets", None)
    if targets is None or len(targets) != len(dataset) or getattr(dataset, "target_transform", None):
        return None
    return np.asarray(targets)


def _stored_classes(dataset: Any) -> tuple[str, ...] | None:
    if isinstance(dataset, Subset):
        return _stored_classes(dataset.dataset)
    classes = getattr(dataset, "classes", ())
    return tuple(name if isinstance(name, str) else ", ".join(map(str, np.ravel(name))) for name in classes) or None
