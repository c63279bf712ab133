"""Functions that hold on to a model, such as a decorated `forward` or a hook.

`copy.deepcopy` leaves functions as they are, so those of a copy would go on using the original.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

_DEEPEST = 12


class Rebinding:
    """Made before `deepcopy(module, memo)`, it puts a twin of each such function in `memo`; `finish` binds them."""

    def __init__(self, module: nn.Module, memo: dict[int, Any]) -> None:
        self._memo, self._twins = memo, []
        parts = list(module.modules())
        attributes = [value for part in parts for value in vars(part).values()]
        containers = [value for value in attributes if isinstance(value, dict | list | Tensor)]
        self._owned = {id(each) for each in (*parts, *module.parameters(), *module.buffers(), *containers)}
        for function in _reachable(attributes, ()):
            if isinstance(function, FunctionType) and self._holds_model(function):
                cells = [CellType() if self._holds_model(cell) else cell for cell in function.__closure__ or ()]
                uses_globals = any(map(self._holds_model, _globals_of(function).values()))
                names = dict(function.__globals__) if uses_globals else function.__globals__
                memo[id(function)] = twin = FunctionType(function.__code__, names, None, None, tuple(cells))
                self._twins.append((function, twin))

    def finish(self, copied: nn.Module) -> None:
        for function, twin in self._twins:
            for old, new in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
                if new is not old:
                    new.cell_contents = self._following(old.cell_contents)
            if twin.__globals__ is not function.__globals__:
                twin.__globals__.update(self._all_following(_globals_of(function)))
            twin.__defaults__ = tuple(map(self._following, function.__defaults__ or ()))
            twin.__kwdefaults__ = self._all_following(function.__kwdefaults__ or {})
            vars(twin).update(self._all_following(vars(function)))
        for part in copied.modules() if self._twins else ():
            vars(part).update({name: self._with_twin(value) for name, value in vars(part).items()})

    def _holds_model(self, value: Any) -> bool:
        return any(id(each) in self._owned for each in _reachable([value], self._owned))

    def _following(self, value: Any) -> Any:
        return self._with_twin(copy.deepcopy(value, self._memo)) if self._holds_model(value) else value

    def _all_following(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._following(value) for name, value in values.items()}

    def _with_twin(self, value: Any) -> Any:
        """deepcopy gives a method a new owner, but does not look its function up in the memo."""
        if isinstance(value, MethodType) and id(value.__func__) in self._memo:
            return MethodType(self._memo[id(value.__func__)], value.__self__)
        return value


def _reachable(values: list[Any], ends: Collection[int]) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    for _ in range(_DEEPEST):
        values = list({id(value): value for value in values if id(value) not in seen}.values())
        seen |= {id(value): value for value in values}
        yield from values
        values = [inner for value in values if id(value) not in ends for inner in _held_by(value)]


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, CellType):
        with suppress(ValueError):  # it is empty
            return [value.cell_contents]
    if not callable(value) or isinstance(value, nn.Module | type) or is_compiled(value):
        return []
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    held = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, FunctionType):
        held += [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *_globals_of(value).values()]
    return held


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """The global variables that a function reads, as one in a script does. Other modules' functions are left out."""
    names = function.__globals__
    used = {name: names[name] for name in function.__code__.co_names if name in names}
    return {
        name: value
        for name, value in used.items()
        if isinstance(value, nn.Module | Tensor | MethodType | partial)
        or (isinstance(value, FunctionType) and (value.__globals__ is names or value.__closure__))
    }


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")
