"""What driftwise raises and warns."""

import importlib
import re
import shlex
from types import ModuleType


class DriftwiseError(ValueError):
    """Bad input. The message names the cause and the remedy, and is shown to the user as it is."""


class UnfitSize(DriftwiseError):
    """The model fails on images of some size."""


class DriftwiseWarning(UserWarning):
    """Something that you should know but that does not stop the work, such as a choice that was made for you."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DriftwiseError(
            f"This needs the package '{error.name}', which comes with the extra '{extra}'. "
            f"Install it with: pip install {shlex.join(_packages_of(extra) or [f'.[{extra}]'])}"
        ) from error


def _packages_of(extra: str) -> list[str]:
    """Naming these works wherever driftwise itself came from: a clone, a wheel or a git URL."""
    from importlib import metadata

    installed = next(iter(metadata.distributions(name="driftwise")), None)
    lines = [line.partition(";") for line in (installed and installed.requires) or ()]
    return [package.strip() for package, _, marker in lines if re.search(rf"""extra == ['"]{extra}['"]""", marker)]
