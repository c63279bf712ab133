"""Keep a vision model accurate while its input drifts, without labels."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.moved import OldPaths

if TYPE_CHECKING:
    from driftwise.api import adapt, load
    from driftwise.checks import check_adapter
    from driftwise.core import Adapter
    from driftwise.deploy.assess.api import assess

__version__ = "0.1.0"
__all__ = ["Adapter", "DriftwiseError", "DriftwiseWarning", "adapt", "assess", "check_adapter", "load"]

sys.meta_path.append(OldPaths())

# Imported on first use, because torch takes seconds and `driftwise --help` should not.
_HOMES = {"Adapter": "core", "adapt": "api", "assess": "deploy.assess.api", "check_adapter": "checks", "load": "api"}


def __getattr__(name: str) -> Any:
    if name in ("core", "data", "methods", "models"):
        return importlib.import_module(f"driftwise.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'driftwise' has no attribute '{name}'")
    return getattr(importlib.import_module(f"driftwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
