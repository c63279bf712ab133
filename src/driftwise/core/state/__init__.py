"""An adapter's state: what belongs to it, its streams and its file."""

from driftwise.core.state.layout import Layout, Scope, Stored
from driftwise.core.state.tensors import Buffers, Constant, Snapshot, State, digest, snapshot, state_of

__all__ = ["Buffers", "Constant", "Layout", "Scope", "Snapshot", "State", "Stored", "digest", "snapshot", "state_of"]
