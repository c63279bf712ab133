"""What goes from an adapter into a state file, and how it comes back."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from driftwise.core.state import streams
from driftwise.core.state.layout import Scope
from driftwise.core.state.storage import UnfitState, read_state, write_state
from driftwise.core.state.tensors import Snapshot, State, snapshot
from driftwise.errors import DriftwiseError

if TYPE_CHECKING:
    from driftwise.core.adapter import Adapter

# Rounding on another processor, even in bfloat16, moves what is measured on source data by less than this share.
_ROUNDING = 0.02


def _description(adapter: "Adapter", extra: Mapping[str, Any], whole: bool) -> dict[str, Any]:
    return {
        "method": adapter.name,
        "settings": asdict(adapter.settings),
        "options": adapter._options,
        "had_source": adapter.has_source,
        "source_digest": adapter._source_digest,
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


def stream_writer(
    adapter: "Adapter", name: str, path: str | os.PathLike[str], extra: Mapping[str, Any]
) -> Callable[[], None]:
    """A function that writes the stream as it is now. It needs no lock, so no stream waits for the disk."""
    with adapter._exclusive():
        state = adapter._streams[name]
        groups: dict[str, State] = {"current": snapshot(state.current), "healthy": state.healthy}
    return partial(write_state, path, _description(adapter, extra, whole=False), groups, adapter._model_digests)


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
        adapter._source_digest = header.get("source_digest")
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
    remedy = "Load it into an adapter that was made in the same way"
    if odd := next((key for key in ours if key != "seed" and theirs.get(key, ours[key]) != ours[key]), None):
        raise UnfitState(f"{path} was saved with {odd}={theirs[odd]!r}, and this adapter has {ours[odd]!r}", remedy)
    if header["streams"]:
        raise DriftwiseError(f"{path} holds an adapter with several streams. Open it with driftwise.load.")
    if _has_other_source(adapter, header, groups["current"]):
        remedy = "Load it into an adapter that has the same source=, such as the saved one that it came from"
        raise UnfitState(f"{path} was saved with other source data", remedy, "source")
    _allocate(adapter, header)
    current = adapter._initial if header["input_size"] is None else _changing(adapter, groups["current"])
    _expect_names(adapter._initial, current)
    if any(tensor.shape != current[key].shape for key, tensor in adapter._initial.items()):
        raise UnfitState(f"{path} was saved with other source data or another image size", remedy)
    streams.start(adapter, name, current, _changing(adapter, groups["healthy"]))
    return dict(header["extra"])


def differ_in_source(adapter: "Adapter", other: "Adapter") -> bool:
    """For two adapters with the same model, method and settings."""
    tensors = other._layout.tensors(Scope.CONSTANT, Scope.STREAM)
    return _has_other_source(adapter, _description(other, {}, whole=True), tensors)


def _has_other_source(adapter: "Adapter", header: Mapping[str, Any], saved: State) -> bool:
    """Earlier releases stored no digest. What they measured on the source data then tells, if the file has any."""
    if not adapter.has_source or (adapter._source_digest and header.get("source_digest")):
        return adapter._source_digest != header.get("source_digest")
    measured = {name: tensor for name, tensor in adapter._initial.items() if name.startswith("monitor.reference.")}
    if not measured and header["options"]["seed"] == adapter.random.seed:  # The seed picks the images for these.
        measured = adapter._layout.tensors(Scope.CONSTANT)
    compared = differing = 0
    for name in measured.keys() & saved.keys():
        ours, theirs = measured[name].cpu().double(), saved[name].cpu().double()
        if ours.any() and theirs.any():  # A migration fills in zeros for what it cannot know.
            compared += ours.numel()
            if ours.shape != theirs.shape or (ours - theirs).norm() > _ROUNDING * ours.norm():
                differing += ours.numel()
    return differing > compared / 4


def _allocate(adapter: "Adapter", header: Mapping[str, Any]) -> None:
    if header["input_size"] is not None:
        adapter._accept(adapter.intake.mean.new_zeros(1, *header["input_size"]))


def _changing(adapter: "Adapter", saved: State) -> Snapshot:
    """Earlier releases also kept, for reset and rollback, what never changes."""
    changing = adapter._layout.tensors(Scope.STREAM)
    return Snapshot({name: tensor for name, tensor in saved.items() if name in changing})


def _expect_names(live: State, saved: State) -> None:
    if odd := sorted(live.keys() ^ saved.keys()):
        raise UnfitState(f"The state does not fit this model or method ({', '.join(odd[:3])})", "Use the original ones")
