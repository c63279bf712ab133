"""Tables as a person or a spreadsheet saves them: finding the header, and splitting the rows into cells."""

import csv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from driftwise.data.text import name_key
from driftwise.errors import DriftwiseError

SEPARATORS = ",;\t|"
_HEADER_WITHIN = 30


def split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])


def find_header(lines: Sequence[str], score: Callable[[list[str]], int]) -> tuple[int, str] | None:
    """The index and separator of the line near the top whose headings score highest. A tie goes to the widest."""
    top = [index for index, line in enumerate(lines) if line.strip(SEPARATORS + " ")][:_HEADER_WITHIN]
    ways = {(index, each): list(map(name_key, split_line(lines[index], each))) for index in top for each in SEPARATORS}
    return max((way for way in ways if score(ways[way])), key=lambda w: (score(ways[w]), len(ways[w])), default=None)


def find_column(header: Sequence[str], headings: Sequence[str], path: Path) -> int | None:
    """The column of the first of `headings` that the header has."""
    keys = [name_key(cell) for cell in header]
    heading = next((heading for heading in headings if heading in keys), None)
    if keys.count(heading or "\0") > 1:
        raise DriftwiseError(f"{path} has two columns called {heading}. Remove or rename one.")
    return keys.index(heading) if heading else None


def table_rows(lines: Sequence[str], start: int, separator: str, path: Path) -> Iterator[tuple[range, list[str]]]:
    """The header at index `start` and the rows below it, each with its line numbers, and all of one width."""
    # Only a quote that is still open takes in the line added at the end.
    reader = csv.reader((f"{line}\n" for line in (*lines[start:], "")), delimiter=separator, skipinitialspace=True)
    first, header = start + 1, list[str]()
    try:
        for row in reader:
            numbers, cells = range(first, start + reader.line_num + 1), [cell.strip() for cell in row]
            if row and numbers[-1] > len(lines):
                raise csv.Error("a quote is never closed")
            if any(cells) and cells != header and not (cells[0].startswith(("#", "```")) and not any(cells[1:])):
                header = header or cells
                if any(cells[len(header) :]):
                    raise DriftwiseError(
                        f"{path}, line {first}, has more cells than the header. "
                        f"Put quotes around a cell with {separator!r}."
                    )
                yield numbers, cells + [""] * (len(header) - len(cells))
            first = numbers.stop
    except csv.Error as error:
        raise DriftwiseError(f"{path}, line {first}: {error}. Close the quote in that line, or remove it.") from error
