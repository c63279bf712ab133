"""`adapter.streams`: listing, inspecting, resetting, dropping, saving and loading an adapter's streams."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from driftwise.core.health.monitor import Health
from driftwise.core.state import saving, streams
from driftwise.errors import DriftwiseError

if TYPE_CHECKING:
    from driftwise.core.adapter import Adapter


@dataclass(frozen=True)
class NamedStream:
    """One stream of an adapter, as `adapter.streams[name]` gives it."""

    name: str
    _adapter: "Adapter" = field(repr=False)

    @property
    def health(self) -> Health:
        """As `adapter.health`, for this stream."""
        with self._adapter._exclusive(), streams.active(self._adapter, self.name):
            return self._adapter.health

    def reset(self) -> None:
        """Start this stream afresh."""
        with self._adapter._exclusive():
            streams.start(self._adapter, self._adapter.streams[self.name].name)

    def save(self, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Write this stream alone, atomically, for `adapter.streams.load`. It holds nothing that streams share."""
        saving.stream_writer(self._adapter, self.name, path, extra or {})()

    def export(self) -> nn.Module:
        """As `adapter.export()`, for this stream."""
        with self._adapter._exclusive(), streams.active(self._adapter, self.name):
            return self._adapter.export()


class Streams(Mapping[str, NamedStream]):
    """An adapter's named streams, in the order in which they began. The stream without a name is not among them."""

    def __init__(self, adapter: "Adapter") -> None:
        self._adapter, self._states = adapter, adapter._streams

    def __getitem__(self, name: str) -> NamedStream:
        self._states[name]
        return NamedStream(name, self._adapter)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._states))

    def __len__(self) -> int:
        return len(self._states)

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
        with self._adapter._exclusive():
            del self._states[self[name].name]

    def load(self, name: str, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Make the stream `name` go on from a file, and return the `extra` that was saved with it.

        The file is from a stream's `save`, or from the `save` of an adapter with the same model, method, settings
        and source data.
        """
        with self._adapter._exclusive():
            self._states.admit([name])
            return saving.load_stream(self._adapter, name, path)
