"""What driftwise raises and warns."""

import importlib
from types import ModuleType


class DriftwiseError(ValueError):
    """Bad input. The message names the cause and the remedy, and is shown to the user as it is."""


class DriftwiseWarning(UserWarning):
    """Something that you should know but that does not stop the work, such as a choice that was made for you."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DriftwiseError(
            f"This needs the package '{error.name}', which comes with the extra '{extra}'. "
            f'In your clone of driftwise, run: pip install ".[{extra}]"'
        ) from error
