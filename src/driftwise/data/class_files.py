"""A model's class names, as users type or save them."""

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from driftwise.data.text import is_number, name_key, read_text, split_names, tidy, whole_number
from driftwise.errors import DriftwiseError

_HEADINGS = ("name", "names", "class name", "class names", "class", "classes", "label", "labels", "category")
_REMEDY = "Write one name a line, in the order of the model's outputs."


def read_class_names(given: str | os.PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """Class names from a list, from "cat,dog", or from a file: one name a line, a numbered table, or JSON."""
    if not isinstance(given, str | os.PathLike):
        return tuple(given)
    path = Path(given).expanduser()
    if "," in str(given) and not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on very long text)
        return tuple(split_names(str(given)))
    text = read_text(path)
    try:
        names = _json_names(text, path) if path.suffix.lower() == ".json" else _listed_names(text, path)
    except (json.JSONDecodeError, RecursionError, csv.Error) as error:
        raise DriftwiseError(f"Cannot read the class names in {path}: {error}. {_REMEDY}") from error
    if not names or not all(map(tidy, names)):
        raise DriftwiseError(f"{path} holds {'an empty class name' if names else 'no class names'}. {_REMEDY}")
    # ImageNet's synset_words.txt: the id and the words after it are all names of the class.
    return tuple(re.sub(r"^(n\d{8}) ", r"\1, ", tidy(name)) for name in names)


def _json_names(text: str, path: Path) -> list[str]:
    names = json.loads(text)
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


def _listed_names(text: str, path: Path) -> list[str]:
    lines = [line for line in text.splitlines() if line.strip(" ,;\t") and not line.startswith(("#", "```"))]
    tables = [_rows("\n".join(lines), separator) for separator in "\t;,"]
    if len(lines) == 1:
        return max((table[0] for table in tables), key=len)
    spaced = [re.split(r":?\s+|:", line.strip(), maxsplit=1) for line in lines]
    for table in (*tables, spaced):
        if names := _numbered(table, path):
            return names
    # Commas within a line join the names of one class, as in "tench, Tinca tinca".
    quoted = all(len(row) == 1 for row in tables[2])
    names = [row[0].strip(";") for row in tables[2]] if quoted else [line.strip(" ,;\t") for line in lines]
    return names[1:] if names and name_key(names[0]) in _HEADINGS else names


def _rows(text: str, separator: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return [cells for row in rows if (cells := [cell.strip() for cell in row if cell.strip()])]


def _numbered(table: list[list[str]], path: Path) -> list[str] | None:
    """The names in a table that has a column of class numbers, perhaps below a title and a header."""
    for column in range(len(table[-1]) if table and len(table[-1]) > 1 else 0):
        numbers = [whole_number(row[column]) if len(row) > max(column, 1) else None for row in table]
        first = next((index for index, number in enumerate(numbers) if number is not None), len(table))
        body = [(number, row) for number, row in zip(numbers, table, strict=True) if number is not None]
        if len(body) < max(2, len(table) - first) or min(body)[0] > 1:
            continue
        header = [name_key(cell) for cell in table[first - 1]] if first else []
        named = [header.index(name) for name in _HEADINGS if name in header and header.index(name) != column]
        if named and len(header) > 2 and all(len(row) > named[0] for _, row in body):
            return _in_order([(number, row[named[0]]) for number, row in body], path)
        return _in_order([(number, ", ".join(row[:column] + row[column + 1 :])) for number, row in body], path)
    return None


def _in_order(pairs: list[tuple[int, str]], path: Path) -> list[str]:
    pairs = sorted(pairs, key=lambda pair: pair[0])
    if [number for number, _ in pairs] != list(range(len(pairs))):
        raise DriftwiseError(f"{path} must number its {len(pairs)} classes 0 to {len(pairs) - 1}, each number once.")
    return [name for _, name in pairs]
