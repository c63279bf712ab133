"""One loop that feeds a stream to an adapter; protocols, metrics and result files."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from driftwise.evaluation.loop import score
    from driftwise.evaluation.results import read_results

__all__ = ["read_results", "score"]

# Imported on first use, because the command line's help needs the description of a run from this package.
_HOMES = {"read_results": "results", "score": "loop"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
