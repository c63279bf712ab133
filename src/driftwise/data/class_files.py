"""A model's class names, as users type or save them."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from driftwise.data.tables import SEPARATORS, find_column, find_header, split_line, table_rows
from driftwise.data.text import is_number, listing, name_key, read_text, split_names, tidy, whole_number
from driftwise.errors import DriftwiseError

_HEADINGS = ("name", "names", "class name", "class names", "class", "classes", "label", "labels", "category")
_REMEDY = "Write one name a line, in the order of the model's outputs."
_TABLE_SUFFIXES = (".csv", ".tsv")


def class_file(given: str, folder: Path = Path()) -> tuple[Path, str | None] | None:
    """The file that `given` names, and the column in "names.csv:title". None if it is a list of names."""
    with_column = re.fullmatch(r"(.+\.(?:csv|tsv|txt)):([^/\\]+)", given, re.IGNORECASE)
    file, column = with_column.groups() if with_column else (given, None)
    path = folder / os.path.expanduser(file)  # noqa: PTH111 (Path.expanduser raises on a name such as ~cat)
    # Path.is_file raises on very long text.
    return (path, column) if "," not in file or os.path.isfile(path) else None  # noqa: PTH113


def read_class_names(given: str | os.PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """Class names from a list, from "cat,dog", or from a file: one name a line, a table, or JSON.

    "names.csv:title" takes them from the table's column with that heading.
    """
    if not isinstance(given, str | os.PathLike):
        return tuple(given)
    if (file := class_file(os.fspath(given))) is None:
        return tuple(split_names(str(given)))
    path, column = file
    text = read_text(path)
    if path.suffix.lower() in (".yaml", ".yml", ".xml", ".pbtxt"):
        raise DriftwiseError(f"Cannot read class names from a {path.suffix} file. Copy them to a .txt file. {_REMEDY}")
    try:
        names = _json_names(text, path) if path.suffix.lower() == ".json" else _listed_names(text, path, column)
    except (json.JSONDecodeError, RecursionError) as error:
        raise DriftwiseError(f"Cannot read the class names in {path}: {error}. {_REMEDY}") from error
    if names and path.suffix.lower() in _TABLE_SUFFIXES and not column and name_key(names[0]) in ("id", "index"):
        raise _which_column(path, names[0])
    if not names or not all(map(tidy, names)):
        raise DriftwiseError(f"{path} holds {'an empty class name' if names else 'no class names'}. {_REMEDY}")
    # ImageNet's synset_words.txt: the id and the words after it are all names of the class.
    return tuple(re.sub(r"^(n\d{8}) ", r"\1, ", tidy(name)) for name in names)


def _json_names(text: str, path: Path) -> list[str]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise DriftwiseError(f"{path} has a key twice. Give each class one entry.")
        return dict(pairs)

    names = json.loads(text, object_pairs_hook=unique)
    if isinstance(names, dict) and all(isinstance(number, int) for number in names.values()):
        names = _in_order([(number, name) for name, number in names.items()], path)
    elif isinstance(names, dict) and all(map(is_number, names)):
        pairs = [(int(n), ", ".join(map(str, name)) if isinstance(name, list) else name) for n, name in names.items()]
        names = _in_order(pairs, path)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise DriftwiseError(
            f'{path} should hold ["cat", "dog"], {{"0": "cat", "1": "dog"}} or {{"cat": 0, "dog": 1}}.'
        )
    return names


def _listed_names(text: str, path: Path, column: str | None) -> list[str]:
    lines = ["" if re.match(r"```|sep=|#(?![,;\t])", line) else line for line in text.split("\n")]
    filled = [line.strip(" ,;\t") for line in lines if line.strip(" ,;\t")]
    tables = [[split_line(line, each) for line in filled] for each in SEPARATORS]
    if len(filled) == 1 and not column:
        return max((table[0] for table in tables), key=len)
    spaced = [re.split(r":? +|:", line, maxsplit=1) for line in filled]
    if not column and (pairs := next(filter(None, map(_numbered, [*tables, spaced])), None)):
        return _in_order(pairs, path)
    headings = (name_key(column),) if column else _HEADINGS
    is_table = column or path.suffix.lower() in _TABLE_SUFFIXES
    header = find_header(lines, lambda keys: any(key in headings for key in keys) and bool(column or any(keys[1:])))
    if header and (is_table or filled[0] in lines[header[0]]):
        return _under_heading(list(table_rows(lines, *header, path)), headings, path)
    wide = is_table and any(all(len(row) > 1 for row in table[-2:]) for table in tables if table)
    if column or wide or any(re.match(r"0[,;\t|: ]|.*[,;\t|]0$", line) for line in filled):
        raise _which_column(path, listing(filled[:1]))
    # Commas within a line join the names of one class, as in "tench, Tinca tinca".
    names = [row[0] if len(row) == 1 else line for row, line in zip(tables[0], filled, strict=True)]
    return names[1:] if names and name_key(names[0]) in _HEADINGS else names


def _numbered(table: list[list[str]]) -> list[tuple[int, str]] | None:
    """The numbers and names in a table of just those two columns, perhaps below a header."""
    for at in (0, 1):
        rows = [(whole_number(row[at]), row[1 - at]) if len(row) == 2 else (None, "") for row in table]
        pairs = [(number, name) for number, name in rows if number is not None]
        headed = pairs == rows[1:] and not all(is_number(name) for _, name in pairs)
        if len(pairs) > 1 and min(pairs)[0] <= 1 and (pairs == rows or headed):
            return pairs
    return None


def _under_heading(table: list[tuple[range, list[str]]], headings: Sequence[str], path: Path) -> list[str]:
    """The names, in the order of the column that numbers them, or else as listed."""
    (_, header), *rows = table
    at = find_column(header, headings, path) or 0
    names = [cells[at] for _, cells in rows]
    columns = [[whole_number(cells[other]) for _, cells in rows] for other in range(len(header)) if other != at]
    counting = [numbers for numbers in columns if 0 in numbers or 1 in numbers] or [list(range(len(rows)))]
    for (lines, _), number, name in zip(rows, counting[0], names, strict=True):
        if number is None or not name or "\n" in name:
            raise DriftwiseError(f"{path}, line {lines[0]}, has an empty or broken class name or number. Mend it.")
    if any(other != counting[0] and set(other) == set(range(len(rows))) for other in counting):
        raise DriftwiseError(f"{path} has several columns that could number the classes. Keep only one.")
    if len(headings) > 1 and names and all(map(is_number, names)):
        raise _which_column(path, listing(header))
    return _in_order([(number or 0, name) for number, name in zip(counting[0], names, strict=True)], path)


def _which_column(path: Path, first: str) -> DriftwiseError:
    return DriftwiseError(
        f"It is unclear which column of {path} holds the class names; it begins with {first[:80]!r}. "
        f"Give the table one header and no empty name, and choose a column as in {path.name}:HEADING."
    )


def _in_order(pairs: list[tuple[int, str]], path: Path) -> list[str]:
    pairs = sorted(pairs, key=lambda pair: pair[0])
    if [number for number, _ in pairs] != list(range(len(pairs))):
        raise DriftwiseError(
            f"{path} must number its {len(pairs)} classes 0 to {len(pairs) - 1}, each number once. Or else: {_REMEDY}"
        )
    return [name for _, name in pairs]
