"""`adapter.streams`: listing, inspecting, resetting, dropping, saving and loading an adapter's streams."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from driftwise.core.health.monitor import Health
from driftwise.core.state.saving import StateFiles
from driftwise.errors import DriftwiseError


class Active(Protocol):
    """What an adapter says of the stream that is active."""

    @property
    def health(self) -> Health: ...

    def export(self) -> nn.Module: ...


@dataclass(frozen=True)
class NamedStream:
    """One stream of an adapter, as `adapter.streams[name]` gives it."""

    name: str
    _active: Active = field(repr=False)
    _files: StateFiles = field(repr=False, compare=False)

    @property
    def health(self) -> Health:
        """As `adapter.health`, for this stream."""
        with self._files.exclusive(), self._files.states.entered(self.name):
            return self._active.health

    def reset(self) -> None:
        """Start this stream afresh."""
        with self._files.exclusive():
            self._files.states[self.name]
            self._files.states.start(self.name)

    def save(self, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Write this stream alone, atomically, for `adapter.streams.load`. It holds nothing that streams share."""
        self._files.stream_writer(self.name, path, extra or {})()

    def export(self) -> nn.Module:
        """As `adapter.export()`, for this stream."""
        with self._files.exclusive(), self._files.states.entered(self.name):
            return self._active.export()


class Streams(Mapping[str, NamedStream]):
    """An adapter's named streams, in the order in which they began. The stream without a name is not among them."""

    def __init__(self, active: Active, files: StateFiles) -> None:
        self._active, self._files, self._states = active, files, files.states

    def __getitem__(self, name: str) -> NamedStream:
        self._states[name]
        return NamedStream(name, self._active, self._files)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._states.named))

    def __len__(self) -> int:
        return len(self._states.named)

    def __repr__(self) -> str:
        return f"Streams({list(self)})"

    @property
    def limit(self) -> int:
        """The most streams, 1,000 unless you set it. One more is refused; none is ever dropped unasked."""
        return self._states.limit

    @limit.setter
    def limit(self, limit: int) -> None:
        if not isinstance(limit, int) or limit < len(self):
            raise DriftwiseError(f"The limit cannot be {limit!r}. Give a whole number, {len(self)} or more.")
        self._states.limit = limit

    def drop(self, name: str) -> None:
        """Forget a stream, and free its memory."""
        with self._files.exclusive():
            del self._states.named[self[name].name]

    def load(self, name: str, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Make the stream `name` go on from a file, and return the `extra` that was saved with it.

        The file is from a stream's `save`, or from the `save` of an adapter with the same model, method, settings
        and source data.
        """
        return self._files.load_stream(name, path)
