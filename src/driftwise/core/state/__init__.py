"""An adapter's state: what belongs to it, and its file."""

from driftwise.core.state.tensors import (
    Buffers,
    Constant,
    Snapshot,
    State,
    assign,
    changing_state_of,
    digest,
    restore,
    snapshot,
    state_of,
)

__all__ = [
    "Buffers",
    "Constant",
    "Snapshot",
    "State",
    "assign",
    "changing_state_of",
    "digest",
    "restore",
    "snapshot",
    "state_of",
]
