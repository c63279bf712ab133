"""Which tensors make up an adapter's state, what they are called in a file, and which of them a stream changes."""

import weakref
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core.state.tensors import Constant, State


class Scope(Enum):
    WEIGHTS = auto()
    """The model's own, which no method writes to. They are held once, and never stored."""
    CONSTANT = auto()
    """Set once, as from source data. Streams and copies share them."""
    STREAM = auto()
    """Changed by a step. Each stream has its own."""


class Stored:
    """Declares, as a class's attribute `stored`, the names that its tensors and parts have in a state file.

    Those names are the format, and never change. To rename an attribute or move it into a part, say in `at` where it
    now is: `Stored("average", at={"average": "diversity.mean"})`. Declarations are inherited. What is not declared, as
    in a user's own method, is stored under its attribute's name and belongs to the stream.
    """

    def __init__(self, *changing: str, constant: tuple[str, ...] = (), at: Mapping[str, str] | None = None) -> None:
        paths = {name: (at or {}).get(name, name) for name in (*changing, *constant)}
        self.by_path = {path: (name, name in constant) for name, path in paths.items()}


def declarations(kind: type) -> dict[str, tuple[str, bool]]:
    """For each declared attribute's path: its stored name, and whether it is constant."""
    found = [each for base in reversed(kind.__mro__) if isinstance(each := vars(base).get("stored"), Stored)]
    return {path: entry for declared in found for path, entry in declared.by_path.items()}


def _locate(module: nn.Module, path: str, trusting: bool) -> tuple[str, Scope]:
    """The stored name and the scope of the tensor at `path` below `module`."""
    if path in getattr(module, "_shared_paths", ()):
        return path, Scope.WEIGHTS
    declared = declarations(type(module))
    own = next((each for each in declared if f"{path}.".startswith(f"{each}.")), path.partition(".")[0])
    name, constant = declared.get(own, (own, False))
    rest, scope = path[len(own) + 1 :], Scope.STREAM
    if rest:
        # A model's own hooks may give keys that lead to no module.
        part = module.get_submodule(own) if "." in own else module._modules.get(own)
        rest, scope = (rest, scope) if part is None else _locate(part, rest, trusting)
    if scope is Scope.STREAM and ((constant and trusting) or isinstance(module, Constant)):
        scope = Scope.CONSTANT
    return f"{name}.{rest}" if rest else name, scope


class Layout:
    """The live tensors of an adapter, by their stored names."""

    def __init__(self, root: nn.Module, trusting: bool) -> None:
        """Without `trusting`, a tensor that a base class declares constant may yet be written to by a subclass."""
        # With no cycle through the adapter, its memory is freed with it and not at some later collection.
        self._owner: Any = weakref.ref(root)
        self._places: dict[str, tuple[str, Scope]] = {}
        self.trusting = trusting

    def __reduce__(self) -> tuple[type, tuple[nn.Module, bool]]:
        return Layout, (self._root, self.trusting)

    @property
    def _root(self) -> nn.Module:
        return self._owner()

    @property
    def device(self) -> torch.device:
        return next(self._root.buffers()).device

    def tensors(self, *scopes: Scope) -> State:
        return {name: tensor.detach() for name, (_, tensor) in self.find(*scopes).items()}

    def find(self, *scopes: Scope) -> dict[str, tuple[str, Tensor]]:
        """Each tensor's path in the code, and the parameter or buffer itself."""
        found = {}
        for path, tensor in self._root.state_dict(keep_vars=True).items():
            if path not in self._places:
                self._places[path] = _locate(self._root, path, self.trusting)
            name, scope = self._places[path]
            if scope in scopes and isinstance(tensor, Tensor):
                found[name] = path, tensor
        return found

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Write `saved` back in place, so that captured steps stay valid. Only a tensor that grows is replaced."""
        live = self.find(Scope.STREAM, Scope.CONSTANT)
        for name, tensor in saved.items():
            if (own := live[name][1]).shape == tensor.shape:
                own.detach().copy_(tensor)
            else:
                own.data = tensor.to(own, copy=True)

    def resize_like(self, saved: Mapping[str, Tensor]) -> None:
        """Give each buffer the size and type of the saved one: source data decided those of replay memories."""
        for name, (path, tensor) in self.find(Scope.STREAM, Scope.CONSTANT).items():
            if name in saved and (tensor.shape, tensor.dtype) != (saved[name].shape, saved[name].dtype):
                owner, _, buffer = path.rpartition(".")
                setattr(self._root.get_submodule(owner), buffer, saved[name].to(tensor.device, copy=True))
