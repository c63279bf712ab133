"""One loop that feeds a stream to an adapter; protocols and metrics."""

import importlib
from typing import Any

from driftwise.evaluation.loop import score

__all__ = ["read_results", "score"]


def __getattr__(name: str) -> Any:
    # Released under this package, but at home in a layer above it.
    if name == "read_results":
        return importlib.import_module("driftwise.runs.results").read_results
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
