"""What goes from an adapter into a state file, and how it comes back."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from driftwise.core.state.layout import Scope
from driftwise.core.state.storage import UnfitState, read_state, write_state
from driftwise.core.state.streams import States
from driftwise.core.state.tensors import Snapshot, State, snapshot
from driftwise.errors import DriftwiseError

# Rounding on another processor, even in bfloat16, moves what is measured on source data by less than this share.
_ROUNDING = 0.02
_SAME_WAY = "Load it into an adapter that was made in the same way"

Path = str | os.PathLike[str]


@dataclass
class Origin:
    """How an adapter was made, as its files describe it."""

    method: str
    settings: dict[str, Any]
    options: dict[str, Any]
    had_source: bool
    custom_augmentation: bool
    source_digest: str | None = None
    input_size: tuple[int, ...] | None = None


@dataclass(frozen=True)
class StateFiles:
    """Writes and reads the states of one adapter."""

    origin: Origin
    states: States
    model: nn.Module
    model_digests: frozenset[str]
    exclusive: Callable[[], AbstractContextManager[None]]
    allocate: Callable[[tuple[int, ...]], None]
    """Has the state declared for images of this size."""
    refresh: Callable[[bool], None]
    """Computes anew, for the active stream, what follows from the rest of its state. Is that a migrated one?"""

    def save(self, path: Path, extra: Mapping[str, Any]) -> None:
        with self.exclusive():
            states = self.states
            groups = {
                "current": states.layout.tensors(Scope.CONSTANT, Scope.STREAM),
                "initial": states.initial,
                "healthy": states.healthy,
            }
            for number, state in enumerate(states.named.values()):
                groups |= {f"current/{number}": state.current, f"healthy/{number}": state.healthy}
            write_state(path, self._description(extra, whole=True), groups, self.model_digests)

    def stream_writer(self, name: str, path: Path, extra: Mapping[str, Any]) -> Callable[[], None]:
        """A function that writes the stream as it is now. It needs no lock, so no stream waits for the disk."""
        with self.exclusive():
            state = self.states[name]
            groups: dict[str, State] = {"current": snapshot(state.current), "healthy": state.healthy}
        return partial(write_state, path, self._description(extra, whole=False), groups, self.model_digests)

    def resume(self, header: Mapping[str, Any], groups: Mapping[str, State]) -> None:
        """Make a new adapter take on a saved state, in place of preparing from source data."""
        with self.exclusive():
            self._allocate(header)
            states, layout = self.states, self.states.layout
            weights = layout.tensors(Scope.WEIGHTS)
            live = layout.tensors(Scope.CONSTANT, Scope.STREAM)
            # A subclass holds its own copy of the weights that a built-in method shares, and so did not store.
            new = {name: tensor.clone() for name, tensor in live.items() if header["migrated"] or ".model." in name}
            current = new | {name: tensor for name, tensor in groups["current"].items() if name not in weights}
            _expect_names(live, current)
            layout.resize_like(current)
            states.start_from(self._changing(current | new | groups["initial"]), self.model.state_dict().values())
            states.limit, states.healthy = header["stream_limit"], self._changing(groups["healthy"])
            self.origin.source_digest = header.get("source_digest")
            layout.restore(current)
            self.refresh(header["migrated"])
            for number, name in enumerate(header["streams"]):
                self._start(name, header, groups[f"current/{number}"], groups[f"healthy/{number}"])

    def load_stream(self, name: str, path: Path) -> dict[str, Any]:
        with self.exclusive():
            self.states.admit([name])
            header, groups = read_state(path, self.model_digests, self.model)
            self._expect_same_origin(path, header, groups["current"])
            self._allocate(header)
            initial = self.states.initial
            current = initial if header["input_size"] is None else self._changing(groups["current"])
            if not header["migrated"]:
                _expect_names(initial, current)
            if any(initial[key].numel() and tensor.shape != initial[key].shape for key, tensor in current.items()):
                raise UnfitState(f"{path} was saved with other source data or another image size", _SAME_WAY)
            self._start(name, header, current, groups["healthy"])
            return dict(header["extra"])

    def differs_in_source(self, other: "StateFiles") -> bool:
        """For two adapters with the same model, method and settings."""
        return self._has_other_source(vars(other.origin), other.states.layout.tensors(Scope.CONSTANT, Scope.STREAM))

    def _description(self, extra: Mapping[str, Any], whole: bool) -> dict[str, Any]:
        streams = list(self.states.named) if whole else []
        own = {"extra": dict(extra), "whole": whole, "streams": streams, "stream_limit": self.states.limit}
        return vars(self.origin) | own

    def _allocate(self, header: Mapping[str, Any]) -> None:
        if header["input_size"] is not None:
            self.allocate(header["input_size"])

    def _start(self, name: str, header: Mapping[str, Any], current: State, healthy: State) -> None:
        """What a later format added starts as in a new stream."""
        self.states.start(name, self.states.initial | self._changing(current), self._changing(healthy))
        if header["migrated"]:
            with self.states.entered(name):
                self.refresh(True)

    def _changing(self, saved: State) -> Snapshot:
        """Earlier releases also kept, for reset and rollback, what never changes."""
        changing = self.states.current()
        return Snapshot({name: tensor for name, tensor in saved.items() if name in changing})

    def _expect_same_origin(self, path: Path, header: Mapping[str, Any], saved: State) -> None:
        theirs, ours = (
            {"method": h["method"], "source": h["had_source"], **h["settings"], **h["options"]}
            for h in (header, json.loads(json.dumps(vars(self.origin))))
        )
        if odd := next((key for key in ours if key != "seed" and theirs.get(key, ours[key]) != ours[key]), None):
            cause = f"{path} was saved with {odd}={theirs[odd]!r}, and this adapter has {ours[odd]!r}"
            raise UnfitState(cause, _SAME_WAY)
        if header["streams"]:
            raise DriftwiseError(f"{path} holds an adapter with several streams. Open it with driftwise.load.")
        if self._has_other_source(header, saved):
            remedy = "Load it into an adapter that has the same source=, such as the saved one that it came from"
            raise UnfitState(f"{path} was saved with other source data", remedy, "source")

    def _has_other_source(self, header: Mapping[str, Any], saved: State) -> bool:
        """Earlier releases stored no digest. What they measured on the source data then tells, if the file has any."""
        origin = self.origin
        if not origin.had_source or (origin.source_digest and header.get("source_digest")):
            return origin.source_digest != header.get("source_digest")
        measured = {name: each for name, each in self.states.initial.items() if name.startswith("monitor.reference.")}
        if not measured and header["options"]["seed"] == origin.options["seed"]:  # The seed picks the images for these.
            measured = self.states.layout.tensors(Scope.CONSTANT)
        compared = differing = 0
        for name in measured.keys() & saved.keys():
            ours, theirs = measured[name].cpu().double(), saved[name].cpu().double()
            if ours.any() and theirs.any():  # A migration fills in zeros for what it cannot know.
                compared += ours.numel()
                if ours.shape != theirs.shape or (ours - theirs).norm() > _ROUNDING * ours.norm():
                    differing += ours.numel()
        return differing > compared / 4


def _expect_names(live: State, saved: State) -> None:
    if odd := sorted(live.keys() ^ saved.keys()):
        raise UnfitState(f"The state does not fit this model or method ({', '.join(odd[:3])})", "Use the original ones")
