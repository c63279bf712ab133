"""A CSV manifest with the columns path, label and perhaps domain, as a person or a spreadsheet saves it."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from driftwise.data.collection import Data
from driftwise.data.image_files import IMAGE_SUFFIXES
from driftwise.data.readers.common import UnfitOption, file_domain, group_rows, number_classes, suffix
from driftwise.data.readers.listed_files import find_listed
from driftwise.data.tables import find_column, find_header, table_rows
from driftwise.data.text import is_number, listing, name_key, one_spelling, read_text, split_names, tidy, whole_number
from driftwise.errors import DriftwiseError

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
# The headings that the user names, as {"label": "species"} or "label=species,domain=site".
Columns = str | Mapping[str, str] | None
# Each row's line number, and its cells by column.
Rows = list[tuple[int, dict[str, str]]]

# The first heading of each is the proper one, and wins where a file has several.
_HEADINGS = {
    "path": ("path", "filepath", "file path", "image path", "filename", "file name", "file", "image"),
    "label": ("label", "class", "class name", "category", "target", "choice", "classid", "class id"),
    "domain": ("domain",),
    "box": ("xmin", "x min", "x1", "bbox", "bbox x", "bbox x1", "roi.x1"),
}
_NO_NAME = r"[-−+(]?[\d., ]*(e[-+]\d+)?[-)%]?|n/?a|nan|null|none|-?inf(inity)?"
# What spreadsheets, pandas and databases write for a missing value, and the JSON that tools write for several labels.
_NO_LABEL = r"(?i:#?n/a)|NA|<NA>|NaN|nan|NULL|null|#(DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?|[\[{].*[\"',].*[\]}]|\[\]"


def read_manifest(path: Path, columns: Columns = None) -> Data:
    rows = _rows(path, ("path", "label"), columns)
    items, moved = _existing(path, rows)
    if "box" in rows[0][1] and len(set(items)) < len(items):
        raise DriftwiseError(
            f"{path} has a row for each box, but a manifest labels whole images. Export the boxes as COCO JSON."
        )
    labels, classes = _labels(path, rows)
    named = "domain" in rows[0][1] and any(row["domain"] for _, row in rows)
    groups, note = group_rows(one_spelling(_filled(path, rows, "domain")) if named else [path.stem] * len(rows))
    domains = tuple(
        file_domain(name, path.parent, [items[row] for row in own], labels[own]) for name, own in groups.items()
    )
    return Data(domains, classes).noting(note, moved, *_doubts(classes or ()))


def is_manifest(path: Path, columns: Columns = None) -> bool:
    headings = _HEADINGS | _named(columns)
    return bool(find_header(read_text(path).split("\n"), lambda keys: _matches(headings, ("path", "label"), keys) == 2))


def manifest_paths(path: Path, columns: Columns = None) -> tuple[list[str], str | None]:
    """The images of a manifest that need not have labels, relative to its folder, and perhaps a note."""
    return _existing(path, _rows(path, ("path",), columns))


def _named(columns: Columns) -> dict[str, tuple[str]]:
    given = (
        columns.items()
        if isinstance(columns, Mapping)
        else (p.partition("=")[::2] for p in split_names(str(columns or "")))
    )
    named = {name_key(name): (name_key(str(heading)),) for name, heading in given}
    if named.keys() - {"path", "label", "domain"} or ("",) in named.values():
        raise DriftwiseError(f"--columns cannot be {columns!r}. Give any of path=HEADING,label=HEADING,domain=HEADING.")
    return named


def _matches(headings: Mapping[str, Sequence[str]], needed: Sequence[str], keys: Sequence[str]) -> int:
    return sum(any(key in headings[name] for key in keys) for name in needed)


def _rows(path: Path, needed: Sequence[str], given: Columns) -> Rows:
    lines, named = read_text(path).split("\n"), _named(given)
    headings = _HEADINGS | named
    found = find_header(lines, partial(_matches, headings, needed))
    if found is None:
        raise UnfitOption(
            f"{path} has no header with {' or '.join(headings[name][0] for name in needed)}; it begins with "
            f"{next(filter(str.strip, lines), '')[:80]!r}. Add the line '{','.join(needed)}' above the rows. If it has "
            f"other headings, name them with --columns {','.join(f'{name}=HEADING' for name in needed)}."
        )
    (_, header), *body = table_rows(lines, *found, path)
    columns = {name: at for name in headings if (at := find_column(header, headings[name], path)) is not None}
    if lacking := next(
        (name for name in (*needed, *(named if "label" in needed else ())) if name not in columns), None
    ):
        raise UnfitOption(
            f"{path} has no column '{headings[lacking][0]}'. Choose one with --columns {lacking}=HEADING, from: "
            f"{listing(filter(None, header))}."
        )
    for numbers in (numbers for numbers, _ in body if len(numbers) > 1):
        cells = [lines[number - 1].split(found[1])[columns["path"] :][:1] for number in numbers]
        if sum(suffix("".join(cell).strip(' "')) in IMAGE_SUFFIXES for cell in cells) > 1:
            raise DriftwiseError(f"{path}, line {numbers[0]}: a quote joins several rows. Close it in that line.")
    rows = [(numbers[0], {name: cells[at] for name, at in columns.items()}) for numbers, cells in body]
    if not (rows := [(line, row) for line, row in rows if any(row.values())]):
        raise DriftwiseError(f"{path} lists no images. Add a row for each below the header.")
    return rows


def _existing(path: Path, rows: Rows) -> tuple[list[str], str | None]:
    found, note = find_listed(path, path.parent, [row["path"] for _, row in rows])
    if missing := [f"{row['path'][:200]!r} (line {line})" for line, row in rows if not found[row["path"]]]:
        raise DriftwiseError(
            f"{path} lists images that do not exist: {listing(missing, 3)}. "
            f"Paths are relative to {path.resolve().parent}. Mend or remove those rows."
        )
    return [item for _, row in rows if (item := found[row["path"]])], note


def _labels(path: Path, rows: Rows) -> tuple[np.ndarray, tuple[str, ...] | None]:
    labels = _filled(path, rows, "label")
    numbers = {label: whole_number(label) for label in labels}
    if not (others := [label for label, number in numbers.items() if number is None]):
        return np.array([numbers[label] for label in labels], dtype=np.int64), None
    # Words beside numbers are names, as in character recognition, and so are long numbers such as product codes.
    words = any(not re.fullmatch(_NO_NAME, tidy(label), re.IGNORECASE) for label in others)
    for label in others:
        if re.fullmatch(_NO_LABEL, tidy(label)) or not (words or label.isdigit()):
            raise DriftwiseError(
                f"{path}, line {rows[labels.index(label)][0]}: the label is {label[:80]!r}, which names no single "
                "class. Write a name, or a number from 0 in plain digits, or remove the row."
            )
    plain = {label: str(number) for label, number in numbers.items() if number is not None and not is_number(label)}
    return number_classes(one_spelling([plain.get(label, label) for label in labels]))


def _filled(path: Path, rows: Rows, column: str) -> list[str]:
    if line := next((line for line, row in rows if not row[column]), None):
        raise DriftwiseError(f"{path}, line {line}: the {column} is empty. Fill it in, or remove the row.")
    return [row[column] for _, row in rows]


def _doubts(classes: Sequence[str]) -> list[str]:
    """Notes on labels that may be mistakes."""
    words = [repr(name) for name in classes if not is_number(name)]
    mixed = [f"The labels are read as names, because of {listing(words, 5)}."] * (0 < len(words) < len(classes) / 2)
    blank = [name for name in classes if name in ("None", "-", "?", "-1")]
    return mixed + [f"The label {name!r} is read as a class. Remove its rows if it means no label." for name in blank]
