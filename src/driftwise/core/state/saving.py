"""What goes from an adapter into a state file, and how it comes back."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from driftwise.core.state import streams
from driftwise.core.state.layout import Scope
from driftwise.core.state.storage import read_state, write_state
from driftwise.core.state.tensors import Snapshot, State
from driftwise.errors import DriftwiseError

if TYPE_CHECKING:
    from driftwise.core.adapter import Adapter


def _description(adapter: "Adapter", extra: Mapping[str, Any], whole: bool) -> dict[str, Any]:
    return {
        "method": adapter.name,
        "settings": asdict(adapter.settings),
        "options": adapter._options,
        "had_source": adapter.has_source,
        "custom_augmentation": adapter._augmentation[0] is not None,
        "input_size": adapter.shapes and adapter.shapes.input,
        "extra": dict(extra),
        "whole": whole,
        "streams": list(adapter._streams) if whole else [],
        "stream_limit": adapter._streams.limit,
    }


def save(adapter: "Adapter", path: str | os.PathLike[str], extra: Mapping[str, Any]) -> None:
    with adapter._exclusive():
        groups = {
            "current": adapter._layout.tensors(Scope.CONSTANT, Scope.STREAM),
            "initial": adapter._initial,
            "healthy": adapter.guard.healthy if adapter.guard else {},
        }
        for number, state in enumerate(adapter._streams.values()):
            groups |= {f"current/{number}": state.current, f"healthy/{number}": state.healthy}
        write_state(path, _description(adapter, extra, whole=True), groups, adapter._model_digests)


def save_stream(adapter: "Adapter", name: str, path: str | os.PathLike[str], extra: Mapping[str, Any]) -> None:
    with adapter._exclusive():
        state = adapter._streams[name]
        groups = {"current": {key: tensor.clone() for key, tensor in state.current.items()}, "healthy": state.healthy}
    # Other streams need not wait for the disk.
    write_state(path, _description(adapter, extra, whole=False), groups, adapter._model_digests)


def resume(adapter: "Adapter", header: Mapping[str, Any], groups: Mapping[str, State]) -> None:
    """Make a new adapter take on a saved state, in place of preparing from source data."""
    with adapter._exclusive():
        _allocate(adapter, header)
        layout = adapter._layout
        weights = layout.tensors(Scope.WEIGHTS)
        current = {name: tensor for name, tensor in groups["current"].items() if name not in weights}
        live = layout.tensors(Scope.CONSTANT, Scope.STREAM)
        # A subclass holds its own copy of the weights that a built-in method shares, and so did not store.
        current = {name: tensor for name, tensor in live.items() if ".model." in name} | current
        _expect_names(live, current)
        layout.resize_like(current)
        layout.restore(current)
        adapter._start_from(_changing(adapter, current | groups["initial"]))
        adapter.extra, adapter._streams.limit = header["extra"], header["stream_limit"]
        if adapter.guard:
            adapter.guard.healthy = _changing(adapter, groups["healthy"])
        for number, name in enumerate(header["streams"]):
            own = _changing(adapter, current | groups[f"current/{number}"])
            streams.start(adapter, name, own, _changing(adapter, groups[f"healthy/{number}"]))


def load_stream(adapter: "Adapter", name: str, path: str | os.PathLike[str]) -> dict[str, Any]:
    header, groups = read_state(path, adapter._model_digests, adapter._original[0])
    ours = json.loads(json.dumps(_description(adapter, {}, whole=False)))
    theirs, ours = (
        {"method": h["method"], "source": h["had_source"], **h["settings"], **h["options"]} for h in (header, ours)
    )
    if odd := next((key for key in ours if key != "seed" and theirs.get(key, ours[key]) != ours[key]), None):
        raise DriftwiseError(
            f"{path} was saved with {odd}={theirs[odd]!r}, and this adapter has {ours[odd]!r}. Load it into an adapter "
            "that was made in the same way."
        )
    if header["streams"]:
        raise DriftwiseError(f"{path} holds an adapter with several streams. Open it with driftwise.load.")
    _allocate(adapter, header)
    current = adapter._initial if header["input_size"] is None else _changing(adapter, groups["current"])
    _expect_names(adapter._initial, current)
    if any(tensor.shape != current[key].shape for key, tensor in adapter._initial.items()):
        raise DriftwiseError(f"{path} was saved with other source data or another image size than this adapter has.")
    streams.start(adapter, name, current, _changing(adapter, groups["healthy"]))
    return dict(header["extra"])


def _allocate(adapter: "Adapter", header: Mapping[str, Any]) -> None:
    if header["input_size"] is not None:
        adapter._accept(adapter.intake.mean.new_zeros(1, *header["input_size"]))


def _changing(adapter: "Adapter", saved: State) -> Snapshot:
    """Earlier releases also kept, for reset and rollback, what never changes."""
    changing = adapter._layout.tensors(Scope.STREAM)
    return Snapshot({name: tensor for name, tensor in saved.items() if name in changing})


def _expect_names(live: State, saved: State) -> None:
    if odd := sorted(live.keys() ^ saved.keys()):
        raise DriftwiseError(
            f"The state does not fit this model or method ({', '.join(odd[:3])}). Pass the original ones."
        )
