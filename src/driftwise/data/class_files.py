"""A model's class names, as users type or save them."""

import json
import os
import re
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from driftwise.data.tables import SEPARATORS, find_column, find_header, split_line, table_rows
from driftwise.data.text import is_number, listing, name_key, read_text, split_names, tidy, whole_number
from driftwise.errors import DriftwiseError

_HEADINGS = ("name", "names", "class name", "class names", "class", "classes", "label", "labels", "category")
_REMEDY = "Write one name a line, in the order of the model's outputs."
_NUMBERS = ("id", "index", "number", "value", "pixel value", "class id", "label id", "category id")
_VOID = ("void", "ignore", "ignored", "unlabeled", "unlabelled", "unknown", "border")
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
    names = read_class_table(given)
    if list(names) not in (list(range(len(names))), list(range(1, len(names) + 1))):
        raise DriftwiseError(
            f"{given} must number its {len(names)} classes from 0 or 1, without a gap, and has "
            f"{listing(map(str, names), 6)}. Or else: {_REMEDY}"
        )
    return tuple(names.values())


def read_class_table(given: str | os.PathLike[str]) -> dict[int, str]:
    """The same, by their numbers in the file, or else from 0. A row such as "255,void" is left out."""
    if (file := class_file(os.fspath(given))) is None:
        return dict(enumerate(map(tidy, split_names(str(given)))))
    path, column = file
    text = read_text(path)
    if path.suffix.lower() in (".yaml", ".yml", ".xml", ".pbtxt"):
        raise DriftwiseError(f"Cannot read class names from a {path.suffix} file. Copy them to a .txt file. {_REMEDY}")
    try:
        names = _json_names(text, path) if path.suffix.lower() == ".json" else _listed_names(text, path, column)
    except (json.JSONDecodeError, RecursionError) as error:
        raise DriftwiseError(f"Cannot read the class names in {path}: {error}. {_REMEDY}") from error
    if not names or not all(map(tidy, names.values())):
        raise DriftwiseError(f"{path} holds {'an empty class name' if names else 'no class names'}. {_REMEDY}")
    # ImageNet's synset_words.txt: the id and the words after it are all names of the class.
    if len(names) < 256 and name_key(names.get(255, "")) in _VOID:
        del names[255]
    return {number: re.sub(r"^(n\d{8}) ", r"\1, ", tidy(name)) for number, name in names.items()}


def _json_names(text: str, path: Path) -> dict[int, str]:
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
    elif isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(isinstance(n, int) and isinstance(names[n], str) for n in names):
        raise DriftwiseError(
            f'{path} should hold ["cat", "dog"], {{"0": "cat", "1": "dog"}} or {{"cat": 0, "dog": 1}}.'
        )
    return names


def _listed_names(text: str, path: Path, column: str | None) -> dict[int, str]:
    """A table of several columns is read by its headings. Without those, a line holds a name and at most a number."""
    lines = ["" if re.match(r"```|sep=|#(?![,;\t])", line) else line for line in text.split("\n")]
    is_table = column or path.suffix.lower() in _TABLE_SUFFIXES
    if is_table and (header := find_header(lines, partial(_is_header, column))):
        return _under_heading(list(table_rows(lines, *header, path)), column, path)
    filled = [line.strip(" ,;\t") for line in lines if line.strip(" ,;\t")]
    if column:
        raise _which_column(path, listing(filled[:1]))
    tables = [[split_line(line, each) for line in filled] for each in SEPARATORS]
    if len(filled) == 1:
        in_one_line: list[str] = max((table[0] for table in tables), key=len)
        return dict(enumerate(in_one_line))
    for table, at in product([*tables, [re.split(r":? +|:", line, maxsplit=1) for line in filled]], (0, 1)):
        pairs = [(n, row[1 - at]) for row in table if len(row) == 2 and (n := whole_number(row[at])) is not None]
        if pairs and len(pairs) == len(table) and (min(pairs)[0] <= 1 or at == 0):
            return _in_order(pairs, path)
    if any(re.match(r"0[,;\t|: ]|.*[,;\t|]0$", line) for line in filled) or (
        is_table and any(len(row) > 1 or row == ["id"] for table in tables for row in table)
    ):
        raise _which_column(path, filled[0])
    # Commas within a line join the names of one class, as in "tench, Tinca tinca".
    names = [row[0] if len(row) == 1 else line for row, line in zip(tables[0], filled, strict=True)]
    return dict(enumerate(names[1:] if names and name_key(names[0]) in _HEADINGS else names))


def _is_header(column: str | None, keys: list[str]) -> bool:
    """A class may be called "label" too, alone in its line or beside its number."""
    return (
        name_key(column) in keys
        if column
        else any(keys[1:]) and not any(map(is_number, keys)) and any(key in _HEADINGS for key in keys)
    )


def _under_heading(table: list[tuple[range, list[str]]], column: str | None, path: Path) -> dict[int, str]:
    """The names, in the order of the column that numbers them, or else as listed."""
    (_, header), *rows = table
    at = find_column(header, [name_key(column)] if column else _HEADINGS, path) or 0
    columns = [
        (name_key(key), [whole_number(cells[k]) for _, cells in rows]) for k, key in enumerate(header) if k != at
    ]
    numbering = [own for key, own in columns if {0, 1} & {*own} or (key in _NUMBERS and None not in own)]
    order, *others = numbering or [list(range(len(rows)))]
    for (lines, cells), number in zip(rows, order, strict=True):
        if number is None or not cells[at] or "\n" in cells[at]:
            raise DriftwiseError(f"{path}, line {lines[0]}, has an empty or broken class name or number. Mend it.")
    if any(other != order and set(other) == set(range(len(rows))) for other in others):
        raise DriftwiseError(f"{path} has several columns that could number the classes. Keep only one.")
    if rows and not column and all(is_number(cells[at]) for _, cells in rows):
        raise _which_column(path, listing(header))
    return _in_order([(number or 0, cells[at]) for number, (_, cells) in zip(order, rows, strict=True)], path)


def _which_column(path: Path, first: str) -> DriftwiseError:
    return DriftwiseError(
        f"It is unclear which column of {path} holds the class names; it begins with {first[:80]!r}. "
        f"Choose a column as in {path.name}:HEADING. Or write one name a line in a .txt file, with no empty name."
    )


def _in_order(pairs: list[tuple[int, str]], path: Path) -> dict[int, str]:
    if len(dict(pairs)) < len(pairs):
        raise DriftwiseError(f"{path} must number its {len(pairs)} classes with each number once. Or else: {_REMEDY}")
    return dict(sorted(pairs, key=lambda pair: pair[0]))
