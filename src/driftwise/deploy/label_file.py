"""The file of labels that `predict` writes as it goes, and can go on with after being stopped."""

import csv
import hashlib
import io
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from driftwise.errors import DriftwiseError
from driftwise.runs.spreadsheet import spreadsheet_cell, storable

MONITORED = ("drift", "strength", "collapse", "rollbacks")
COLUMNS = ("item", "seconds", "prediction", "class", "confidence", *MONITORED, "error")


class LabelFile:
    """CSV or JSON Lines, by the name's ending. A mark says how much of it a saved state has learnt from."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._csv = path.suffix.lower() == ".csv"
        self._digest = hashlib.sha256()
        self._size = 0
        self._items: Counter[str] = Counter()

    @property
    def earlier_rows(self) -> int:
        return self._items.total()

    def go_back_to(self, mark: Mapping[str, Any]) -> bool:
        """Take up the file where it was marked. False if it is another file, or has been edited."""
        if mark["path"] != str(self.path.resolve()):
            return False
        with self._disk_errors():
            try:
                lines = self._marked_lines(mark["bytes"])
                rows = csv.DictReader(lines) if self._csv else map(json.loads, lines)
                self._items = Counter(row["item"] for row in rows)
            except (ValueError, KeyError, TypeError, csv.Error):
                return False
        return self._digest.hexdigest() == mark["sha256"]

    def unlabelled(self, items: Iterable[str]) -> list[str]:
        """The items without an earlier row. One that is listed twice gets two rows."""
        seen: Counter[str] = Counter()
        remaining = []
        for item in items:
            seen[cell := self._cell(item)] += 1
            if seen[cell] > self._items[cell]:
                remaining.append(item)
        return remaining

    def start(self) -> None:
        """Drop what follows the mark, which the state has not seen. Without a mark, that is everything."""
        with self._disk_errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.truncate(self._size)
        if self._csv and not self._size:
            self.write([dict(zip(COLUMNS, COLUMNS, strict=True))])

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        text = io.StringIO()
        cells = [[self._cell(row.get(column)) for column in COLUMNS] for row in rows]
        if self._csv:
            csv.writer(text).writerows(cells)
        else:
            text.writelines(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in cells)
        content = text.getvalue().encode()
        with self._disk_errors(), self.path.open("ab") as file:
            file.write(content)
        self._note(content)

    def mark(self) -> dict[str, Any]:
        """Put the rows safely on disk, and say where the file stands."""
        if self._size:
            with self._disk_errors(), self.path.open("rb+") as file:
                os.fsync(file.fileno())
        return {"path": str(self.path.resolve()), "bytes": self._size, "sha256": self._digest.hexdigest()}

    def _marked_lines(self, size: int) -> Iterator[str]:
        with self.path.open("rb") as file:
            while line := file.readline(size - self._size):
                self._note(line)
                yield line.decode()

    def _note(self, content: bytes) -> None:
        self._digest.update(content)
        self._size += len(content)

    def _cell(self, value: Any) -> Any:
        if isinstance(value, list):
            return self._cell(" | ".join(map(str, value))) if self._csv else value
        value = storable(value) if isinstance(value, str) else value
        return spreadsheet_cell(value) if self._csv else value

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DriftwiseError(
                f"Cannot write {self.path}: {error.strerror}. Close it in other programs, or free some space."
            ) from error
