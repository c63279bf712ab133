"""Checks that `train`, `predict` and `export` make before any slow work."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from driftwise.errors import DriftwiseError


def new_file(given: str, suffixes: Sequence[str], may_exist: bool, flag: str = "--out") -> Path:
    """The path of a file that can be written, and whose writing loses nothing unasked."""
    path = Path(given).expanduser()
    if suffixes and path.suffix.lower() not in suffixes:
        raise DriftwiseError(f"{flag} cannot be '{given}'. End the file's name with {' or '.join(suffixes)}.")
    try:
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        usable = folder.is_dir() and os.access(folder, os.W_OK) and not path.is_dir()
    except (OSError, StopIteration):
        usable = False
    if not usable:
        raise DriftwiseError(f"Cannot write the file '{given}'. Choose another {flag}.")
    if path.exists() and not may_exist:
        raise DriftwiseError(f"{path} exists. Choose another {flag}, or pass --overwrite to replace it.")
    return path


def assignments(texts: Iterable[str]) -> dict[str, str]:
    found = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise DriftwiseError(f"--set '{text}' needs a name and a value. Write it as in --set weight_decay=0.")
        found[name.lower().replace("-", "_")] = value
    return found
