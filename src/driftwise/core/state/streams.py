"""Many streams on one adapter. Each has its own copy of what a step changes, and shares all else."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from driftwise.core.state.layout import Scope
from driftwise.core.state.tensors import State
from driftwise.errors import DriftwiseError

if TYPE_CHECKING:
    from driftwise.core.adapter import Adapter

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


class StreamStates(dict[str, StreamState]):
    """The named streams' states. That of the stream without a name is in the adapter's own tensors."""

    limit = 1000
    live: State | None = None
    """The adapter's own tensors, once they have been looked up."""
    active: str | None = None
    """The stream whose state is in the adapter's own tensors for now."""

    def __getstate__(self) -> dict[str, Any]:
        # A copy has tensors of its own.
        return {**vars(self), "live": None}

    def __missing__(self, name: str) -> StreamState:
        raise UnknownStream(f"There is no stream {name!r}. A stream begins with its first batch.")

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
        if (new := {name for name in names if name not in self}) and len(self) + len(new) > self.limit:
            raise TooManyStreams(
                f"There is no room for the stream {min(new)!r}: the limit is {self.limit:,} streams. Drop one that has "
                "ended with adapter.streams.drop(name), or raise adapter.streams.limit."
            )

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        self.live = None
        for state in self.values():
            state.current = {key: convert(tensor) for key, tensor in state.current.items()}


def start(adapter: "Adapter", name: str, current: State | None = None, healthy: State | None = None) -> None:
    """Begin a stream, from the adapter's initial state unless another is given."""
    device = adapter.intake.mean.device
    own = {key: tensor.to(device, copy=True).contiguous() for key, tensor in (current or adapter._initial).items()}
    adapter._streams[name] = StreamState(own, healthy or {})


@contextmanager
def active(adapter: "Adapter", name: str | None) -> Iterator[None]:
    """Within the block, the adapter's own tensors are this stream's. The caller holds the adapter's lock."""
    if name is None:
        yield
        return
    _exchange(adapter, state := adapter._streams[name])
    adapter._streams.active = name
    try:
        yield
    finally:
        adapter._streams.active = None
        _exchange(adapter, state)


def _exchange(adapter: "Adapter", state: StreamState) -> None:
    # By value, since compiled and replayed steps are bound to the memory of the adapter's own tensors.
    live = adapter._streams.live or adapter._layout.tensors(Scope.STREAM)
    if adapter.shares_weights:
        adapter._streams.live = live
    ours, theirs = list(live.values()), [state.current[key] for key in live]
    parked = [tensor.clone() for tensor in ours]
    torch._foreach_copy_(ours, theirs)
    torch._foreach_copy_(theirs, parked)
    if guard := adapter.guard:
        guard.healthy, state.healthy = state.healthy, guard.healthy
