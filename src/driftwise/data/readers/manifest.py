"""A CSV manifest with the columns path, label and perhaps domain, as a person or a spreadsheet saves it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from driftwise.data.collection import Data
from driftwise.data.readers.common import file_domain, find_file, group_rows, number_classes
from driftwise.data.text import is_number, listing, name_key, read_text, tidy, whole_number
from driftwise.errors import DriftwiseError

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
# The first name of each is the proper one, and wins where a file has several.
_COLUMNS = {
    "path": ("path", "filepath", "file path", "image path", "filename", "file name", "file", "image"),
    "label": ("label", "class", "class name", "category", "target"),
    "domain": ("domain",),
}
_HEADER_WITHIN = 30
_NO_NAME = r"[-−+(]?[\d., ]*(e[-+]\d+)?[-)%]?|n/?a|nan|null|none|-?inf(inity)?"
_SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")


def read_manifest(path: Path) -> Data:
    rows = _rows(path, ("path", "label"))
    items = _existing(path, rows)
    labels, classes = _labels(path, rows)
    named = "domain" in rows[0][1] and any(row["domain"] for _, row in rows)
    groups, note = group_rows(_one_spelling(path, rows, "domain") if named else [path.stem] * len(rows))
    domains = tuple(
        file_domain(name, path.parent, [items[row] for row in own], labels[own]) for name, own in groups.items()
    )
    mixed = classes and len(classes) > sum(map(is_number, classes)) > len(classes) / 2
    words = listing((repr(name) for name in classes or () if not is_number(name)), 5)
    return Data(domains, classes).noting(note, f"The labels are read as names, because of {words}." if mixed else None)


def is_manifest(path: Path) -> bool:
    return bool(_headers(read_text(path), path, ("path", "label")))


def manifest_paths(path: Path) -> list[str]:
    """The images of a manifest that need not have labels, relative to its folder."""
    return _existing(path, _rows(path, ("path",)))


def _rows(path: Path, needed: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells by column."""
    text = read_text(path)
    headers = _headers(text, path, needed)
    if not headers:
        first = next((line for line in text.splitlines() if line.strip()), "")[:80]
        raise DriftwiseError(
            f"{path} has no header with the column{'s' * (len(needed) > 1)} {' and '.join(needed)}; it begins "
            f"with {first!r}. Add the line '{','.join(needed)}' above the rows."
        )
    _, separator, header_line, header = max(headers, key=lambda found: (found[0], -found[2]))
    columns = {name: column for name in _COLUMNS if (column := _column(header, name)) is not None}
    keys = [name_key(cell) for cell in header]
    if twice := [name for name, column in columns.items() if keys.count(keys[column]) > 1]:
        raise DriftwiseError(f"{path} has two columns called {twice[0]}. Remove or rename one.")
    rows = []
    for line, cells in _cells(text, separator, path):
        if line <= header_line or cells == header:
            continue
        if any(cells[len(header) :]):
            raise DriftwiseError(
                f"{path}, line {line}, has more cells than the header. Put quotes around a cell with {separator!r}."
            )
        cells += [""] * len(header)
        row = {name: cells[column] for name, column in columns.items()}
        if any(row.values()) and not (cells[0].startswith(("#", "```")) and not any(cells[1:])):
            rows.append((line, row))
    if not rows:
        raise DriftwiseError(f"{path} lists no images. Add a row for each below the header.")
    return rows


def _headers(text: str, path: Path, needed: Sequence[str]) -> list[tuple[int, str, int, list[str]]]:
    """Each way to read one of the first lines as the header: its width, the separator, the line and the cells."""
    return [
        (len(cells), separator, line, cells)
        for separator in ",;\t|"
        for line, cells in itertools.islice(_cells(text, separator, path), _HEADER_WITHIN)
        if all(_column(cells, name) is not None for name in needed)
    ]


def _cells(text: str, separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise DriftwiseError(f"{path}, line {reader.line_num}: {error}. Look for an unclosed quote.") from error


def _column(header: Sequence[str], name: str) -> int | None:
    keys = [name_key(cell) for cell in header]
    return next((keys.index(alias) for alias in _COLUMNS[name] if alias in keys), None)


def _existing(path: Path, rows: Sequence[tuple[int, dict[str, str]]]) -> list[str]:
    found = [find_file(path.parent, row["path"]) for _, row in rows]
    missing = [f"{row['path'][:200]!r} (line {n})" for (n, row), item in zip(rows, found, strict=True) if not item]
    if missing:
        raise DriftwiseError(
            f"{path} lists images that do not exist: {listing(missing, 3)}. "
            f"Paths are relative to {path.resolve().parent}. Mend or remove those rows."
        )
    return [item for item in found if item]


def _labels(path: Path, rows: Sequence[tuple[int, dict[str, str]]]) -> tuple[np.ndarray, tuple[str, ...] | None]:
    numbers = [whole_number(row["label"]) for _, row in rows]
    if None not in numbers:
        return np.array(numbers, dtype=np.int64), None
    others = [(line, row["label"]) for (line, row), number in zip(rows, numbers, strict=True) if number is None]
    # Words beside numbers are names, as in character recognition, and so are long numbers such as product codes.
    words = [label for _, label in others if not re.fullmatch(_NO_NAME, tidy(label), re.IGNORECASE)]
    for line, label in others:
        if label in _SPREADSHEET_ERRORS or not (words or label.isdigit()):
            raise DriftwiseError(
                f"{path}, line {line}: the label is {label!r}. Write a name, or a number from 0 in plain digits."
            )
    return number_classes(_one_spelling(path, rows, "label"))


def _one_spelling(path: Path, rows: Sequence[tuple[int, dict[str, str]]], column: str) -> list[str]:
    """A column's names, with "Cat" and "cat" both spelled as the first of them is."""
    spelling: dict[str, str] = {}
    for line, row in rows:
        if not row[column]:
            raise DriftwiseError(f"{path}, line {line}: the {column} is empty. Fill it in, or remove the row.")
    # One-letter classes, as in character recognition, do differ by case.
    keys = {name: name if len(name) == 1 else name_key(name) for name in {row[column] for _, row in rows}}
    return [spelling.setdefault(keys[row[column]], tidy(row[column])) for _, row in rows]
