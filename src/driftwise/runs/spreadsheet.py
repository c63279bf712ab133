"""Keeping users' names as text, in stored files and in those that a spreadsheet opens."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from driftwise.core.files import atomic_write

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def storable(name: str) -> str:
    """A file's name need not be valid UTF-8, but a stored one must."""
    return name.encode(errors="backslashreplace").decode()


def spreadsheet_cell(value: object) -> object:
    """Put an apostrophe before a string that a spreadsheet would run as a formula. Pass numbers as numbers."""
    if isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS)):
        return f"'{value}"
    return value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a UTF-8 table atomically. `None` becomes an empty cell."""
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(spreadsheet_cell, header))
        writer.writerows(map(spreadsheet_cell, row) for row in rows)
