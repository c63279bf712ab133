"""Bringing the states of earlier releases up to date, one format at a time.

A migration works on stored names alone, never on the code's, so it stays right however the code changes.
"""

from collections.abc import Callable
from typing import Any

from driftwise.core.state.tensors import State

Header = dict[str, Any]
Groups = dict[str, State]


def _add_streams(header: Header, groups: Groups) -> None:
    """Format 2 has named streams beside the unnamed one."""
    header |= {"whole": True, "streams": [], "stream_limit": 1000}


MIGRATIONS: list[Callable[[Header, Groups], None]] = [_add_streams]
"""The first turns format 1 into format 2, and so on."""


def latest_format() -> int:
    return len(MIGRATIONS) + 1


def migrate(header: Header, groups: Groups) -> None:
    for migration in MIGRATIONS[header["version"] - 1 :]:
        migration(header, groups)
        header["version"] += 1
