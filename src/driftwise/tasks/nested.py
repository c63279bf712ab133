"""The tensors inside an output, however its dicts, lists, tuples and records are nested."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """An output of the form of `first`, with `function` of the outputs' matching tensors in place of each tensor."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, list | tuple):
        items = [map_tensors(function, *group) for group in zip(first, *others, strict=True)]
        return first._make(items) if hasattr(first, "_make") else type(first)(items)
    if isinstance(first, MutableMapping):
        mapping = copy.copy(first)
        for key, value in first.items():
            mapping[key] = map_tensors(function, value, *(other[key] for other in others))
        return mapping
    if isinstance(first, SimpleNamespace) or (is_dataclass(first) and hasattr(first, "__dict__")):
        record = copy.copy(first)
        vars(record).update(map_tensors(function, vars(first), *map(vars, others)))
        return record
    return first


def tensors(output: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, output)
    return found
