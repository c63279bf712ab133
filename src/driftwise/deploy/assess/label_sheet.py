"""The table of images to label: written blank, and read back as a person or a spreadsheet saves it."""

from collections.abc import Sequence
from pathlib import Path

from driftwise.data.classes import class_number
from driftwise.data.tables import find_column, find_header, table_rows
from driftwise.data.text import name_key, read_text, whole_number
from driftwise.deploy.assess.result import Example
from driftwise.errors import DriftwiseError
from driftwise.runs.spreadsheet import write_csv

NO_CLASS = "none"
_HEADER = ("number", "picture", "item", "label", "either", "or")


def write_sheet(path: Path, examples: Sequence[Example], pictures: Sequence[str], classes: Sequence[str]) -> None:
    """The two answers are offered in the order of the classes, so that whoever labels cannot favour a model.
    An answer on which both agree is not offered, since it would be taken too readily."""
    rows = []
    for number, (each, picture) in enumerate(zip(examples, pictures, strict=True), 1):
        offered = [classes[k] if each.differs else None for k in sorted((each.frozen or 0, each.adapted or 0))]
        rows.append((number, picture, each.item, None, *offered))
    write_csv(path, _HEADER, rows)


def read_sheet(path: Path, examples: Sequence[Example], classes: Sequence[str]) -> dict[int, int | None]:
    """The class number for each labelled image's position, or None where it is of none of the classes."""
    labels: dict[int, int | None] = {}
    for line, number, item, label in filled_rows(path):
        where = f"{path}, line {line}"
        if (row := whole_number(number)) is None or not 1 <= row <= len(examples):
            raise DriftwiseError(f"{where}: the number is {number[:40]!r}. Keep it as it was, 1 to {len(examples)}.")
        example = examples[row - 1]
        if _item_key(item) != _item_key(example.item):
            raise DriftwiseError(
                f"{where}: image {row} of this assessment is {example.item!r}, not {item[:200]!r}. Use the table that "
                "was written with it, and sort whole rows only."
            )
        found = _class_number(label, classes, where)
        if labels.setdefault(example.position, found) != found:
            raise DriftwiseError(f"{where}: image {row} has another label in an earlier line. Remove one of the two.")
    if not labels:
        raise DriftwiseError(f"{path} has no labels yet. Write each image's class in the column label, from the top.")
    return labels


def filled_rows(path: Path) -> list[tuple[int, str, str, str]]:
    """The line, number, item and label of each row that has a label."""
    lines, needed = read_text(path).split("\n"), ("number", "item", "label")
    found = find_header(lines, lambda keys: len(set(keys) & set(needed)))
    header, body = list[str](), []
    if found is not None:
        (_, header), *body = table_rows(lines, *found, path)
    columns = [at for name in needed if (at := find_column(header, [name], path)) is not None]
    if len(columns) < len(needed):
        raise DriftwiseError(
            f"{path} needs the columns {', '.join(needed)}. Fill in the table that `driftwise assess` wrote, keep its "
            "headings, and save it as CSV."
        )
    if joined := next((numbers for numbers, cells in body if "\n" in cells[columns[2]]), None):
        raise DriftwiseError(f"{path}, line {joined[0]}: the label runs over several lines. Close its quote.")
    number, item, label = columns
    return [(numbers[0], cells[number], cells[item], cells[label]) for numbers, cells in body if cells[label]]


def _item_key(item: str) -> str:
    return name_key(item.replace("\\", "/").lstrip("' "))


def _class_number(label: str, classes: Sequence[str], where: str) -> int | None:
    try:
        return class_number(label, classes)
    except DriftwiseError as error:
        if name_key(label) == NO_CLASS:
            return None
        raise DriftwiseError(f"{where}: {error} Write {NO_CLASS} for an image of no class.") from error
