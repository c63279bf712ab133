"""The states of an adapter's streams. Each has its own copy of what a step changes, and shares all else."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from driftwise.core.state.layout import Layout, Scope
from driftwise.core.state.tensors import State, snapshot
from driftwise.errors import DriftwiseError

LONGEST_NAME = 200


class UnknownStream(DriftwiseError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class TooManyStreams(DriftwiseError):
    """A new stream would pass the adapter's limit."""


@dataclass
class StreamState:
    current: State
    healthy: State = field(default_factory=dict)
    """What the guard would go back to."""


class States:
    """The adapter's own tensors hold the active stream's state, which is the unnamed one's between calls."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.initial: State = {}
        """What `reset` returns to, and what new streams begin with."""
        self.healthy: State = {}
        """The active stream's."""
        self.named: dict[str, StreamState] = {}
        self.active: str | None = None
        self.limit = 1000
        self._live: tuple[list[State], State] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy has tensors of its own.
        return {**vars(self), "_live": None}

    def __getitem__(self, name: str) -> StreamState:
        if name not in self.named:
            raise UnknownStream(f"There is no stream {name!r}. A stream begins with its first batch.")
        return self.named[name]

    def current(self) -> State:
        """The active stream's tensors themselves."""
        return self.layout.tensors(Scope.STREAM)

    def copy_of_current(self) -> State:
        return {name: tensor.clone() for name, tensor in self.current().items()}

    def start_from(self, state: State, weights: Iterable[Tensor]) -> None:
        self._live = None
        self.initial = snapshot(state, weights)

    def reset(self) -> None:
        self.layout.restore(self.initial)
        self.named.clear()
        self.healthy = {}

    def start(self, name: str, current: State | None = None, healthy: State | None = None) -> None:
        """Begin a named stream, from the initial state unless another is given."""
        device = self.layout.device
        own = {key: tensor.to(device, copy=True).contiguous() for key, tensor in (current or self.initial).items()}
        self.named[name] = StreamState(own, healthy or {})

    @contextmanager
    def entered(self, name: str | None) -> Iterator[None]:
        """Within the block, this stream is the active one. The caller holds the adapter's lock."""
        if name is None:
            yield
            return
        self._exchange(state := self[name])
        self.active = name
        try:
            yield
        finally:
            self.active = None
            self._exchange(state)

    def rows_by_name(self, stream: str | Sequence[str] | None, count: int) -> dict[str | None, list[int]]:
        """Which rows of a batch each stream has. Raises if a name is unfit, or there is no room for it."""
        if stream is None:
            return {None: list(range(count))}
        names: Any = [stream] * count if isinstance(stream, str) else stream
        if not hasattr(names, "__len__") or len(names) != count:
            raise DriftwiseError(
                f"stream= takes one name as text, or a list with a name for each of the {count} images."
            )
        self.admit(names)
        rows: dict[str | None, list[int]] = {}
        for row, name in enumerate(names):
            rows.setdefault(str(name), []).append(row)
        return rows

    def admit(self, names: Sequence[str]) -> None:
        for name in names:
            if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME:
                raise DriftwiseError(
                    f"A stream cannot be called {name!r:.60}. Give text of 1 to {LONGEST_NAME} characters."
                )
        if (new := {name for name in names if name not in self.named}) and len(self.named) + len(new) > self.limit:
            raise TooManyStreams(
                f"There is no room for the stream {min(new)!r}: the limit is {self.limit:,} streams. Drop one that has "
                "ended with adapter.streams.drop(name), or raise adapter.streams.limit."
            )

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._live = None
        for state in self.named.values():
            state.current = {key: convert(tensor) for key, tensor in state.current.items()}

    def _exchange(self, state: StreamState) -> None:
        # By value, since compiled and replayed steps are bound to the memory of the adapter's own tensors.
        groups, growing = self._live or self._find_live()
        if self.layout.trusting:
            self._live = groups, growing
        for key, tensor in growing.items():
            if tensor.numel() or state.current[key].numel():
                tensor.data, state.current[key] = state.current[key], tensor.data
        for live in groups:
            ours, theirs = list(live.values()), [state.current[key] for key in live]
            parked = [torch.empty_like(tensor) for tensor in ours]
            for target, origin in ((parked, ours), (ours, theirs), (theirs, parked)):
                torch._foreach_copy_(target, origin)
        self.healthy, state.healthy = state.healthy, self.healthy

    def _find_live(self) -> tuple[list[State], State]:
        """The tensors of a fixed size, by their type. And those that start empty, which may grow in each stream."""
        found = {key: tensor for key, (_, tensor) in self.layout.find(Scope.STREAM).items()}
        growing = {key: found.pop(key) for key in list(found) if not self.initial.get(key, found[key]).numel()}
        return _by_type({key: tensor.detach() for key, tensor in found.items()}), growing


def _by_type(state: State) -> list[State]:
    """A GPU copies a list of tensors in one launch only if they are of one type."""
    groups: dict[torch.dtype, State] = defaultdict(dict)
    for name, tensor in state.items():
        groups[tensor.dtype][name] = tensor
    return list(groups.values())
