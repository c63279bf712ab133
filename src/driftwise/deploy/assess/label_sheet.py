"""The table of images to label: written blank, and read back as a person or a spreadsheet saves it."""

from collections.abc import Sequence
from pathlib import Path

from driftwise.data.tables import find_column, find_header, table_rows
from driftwise.data.text import is_number, listing, name_key, read_text, tidy, whole_number
from driftwise.deploy.assess.result import Example
from driftwise.errors import DriftwiseError
from driftwise.runs.spreadsheet import write_csv

NO_CLASS = "none"
_HEADER = ("number", "picture", "item", "label", "either", "or")


def write_sheet(path: Path, examples: Sequence[Example], pictures: Sequence[str], classes: Sequence[str]) -> None:
    """The two answers are offered in the order of the classes, so that whoever labels cannot favour a model."""
    rows = [
        (number, picture, each.item, None, *(classes[k] for k in sorted((each.frozen or 0, each.adapted or 0))))
        for number, (each, picture) in enumerate(zip(examples, pictures, strict=True), 1)
    ]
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
    """By name. A number is a class's position only if the classes have no names, or it could be either."""
    whole = whole_number(label)
    # A spreadsheet keeps or drops the apostrophe that marks a cell as text.
    spellings = {label, label.removeprefix("'")} | ({str(whole)} if whole is not None else set())
    for key in (tidy, name_key, lambda name: name_key(name.split(",")[0]) if "," not in label else name):
        if matches := [number for number, name in enumerate(classes) if key(name) in set(map(key, spellings))]:
            if len(matches) > 1:
                raise DriftwiseError(
                    f"{where}: {label!r} could be the model's class {' or '.join(map(str, matches))}. Write the whole "
                    "name as the table has it, or that number."
                )
            return matches[0]
    if name_key(label) == NO_CLASS:
        return None
    if whole is not None and whole < len(classes) and not any(map(is_number, classes)) and _has_twin(whole, classes):
        return whole
    raise DriftwiseError(
        f"{where}: the model has no class called {label[:80]!r}. Write one of {listing(classes, 12)}; or {NO_CLASS} if "
        "the image is of no class; or leave the cell empty."
    )


def _has_twin(number: int, classes: Sequence[str]) -> bool:
    return sum(name_key(name) == name_key(classes[number]) for name in classes) > 1
