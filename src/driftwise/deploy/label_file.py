"""The file of labels that `predict` writes as it goes, and can go on with after being stopped."""

import csv
import hashlib
import io
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import IO, Any

from driftwise.core.health.monitor import Health
from driftwise.errors import DriftwiseError
from driftwise.runs.spreadsheet import spreadsheet_cell, storable

COLUMNS = (
    "item",
    "seconds",
    "prediction",
    "class",
    "confidence",
    "drift",
    "strength",
    "collapse",
    "rollbacks",
    "error",
)
"""Every file begins with these."""
HEALTH_COLUMNS = tuple(field.name for field in fields(Health) if field.name not in (*COLUMNS, "rejected"))
_LONGEST_ROW = 1 << 20


class LabelFile:
    """CSV or JSON Lines, by the name's ending.

    A mark says how much of the file a saved state has learnt from. Rows after the mark come from a call that was
    stopped, or from a newer copy of the state. They are never removed, since their images may be gone.
    """

    def __init__(self, path: Path, *, replace: bool = False, more_columns: Sequence[str] = ()) -> None:
        self.path = path
        self._columns = (*COLUMNS, *HEALTH_COLUMNS, *more_columns)
        self._csv = path.suffix.lower() == ".csv"
        self._mode = "wb" if replace else "xb"
        self._digest = hashlib.sha256()
        self._size = 0
        self._marked: Counter[str] = Counter()
        self._later: Counter[str] = Counter()
        self._unfinished = b""

    @property
    def marked_rows(self) -> int:
        return self._marked.total()

    @property
    def later_rows(self) -> int:
        return self._later.total()

    def take_up(self, mark: Mapping[str, Any]) -> bool:
        """Read the file, in order to append to it. False if it is another file than was marked, or has been edited."""
        if mark["path"] != str(self.path.resolve()):
            return False
        with self._disk_errors(), self.path.open("rb") as file:
            try:
                self._marked = self._read(file, mark["bytes"])
                if self._unfinished or self._digest.hexdigest() != mark["sha256"]:
                    return False
                self._later = self._read(file, sys.maxsize)
            except (ValueError, TypeError, csv.Error):
                return False
        self._mode = "ab"
        return True

    def go_on_at_end(self) -> bool:
        """As `take_up`, for a live stream, whose file may be too long to read. Half a last row is cut off."""
        with self._disk_errors(), self.path.open("rb") as file:
            columns, first = self._columns, file.readline(_LONGEST_ROW)
            try:
                self._items(first)
            except (ValueError, TypeError, csv.Error):
                return False
            start = file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_ROW, 0))
            self._size = start + file.read().rfind(b"\n") + 1
            if self._columns != columns or (first and self._size == start):
                return False
        self._drop_unfinished()
        self._mode = "ab"
        return True

    def unlearnt(self, items: Iterable[str]) -> list[str]:
        """The items without a row before the mark. One that is listed twice gets two rows."""
        marked = self._marked.copy()
        return [item for item in items if not _take(marked, self._cell(item))]

    def start(self, items: Iterable[str]) -> None:
        """Make the file, or get it ready for the rows of `items`."""
        with self._disk_errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.open(self._mode).close()
        if self._unfinished and any(self._cell(item).encode().startswith(self._unfinished) for item in items):
            self._drop_unfinished()
        if self._csv and not self._size:
            self._append([dict(zip(self._columns, self._columns, strict=True))])

    def unwritten(self, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Those rows that the file does not hold after its mark. Ask once for each row."""
        return [row for row in rows if not _take(self._later, self._cell(row["item"]))]

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self._append(rows)

    def mark(self) -> dict[str, Any]:
        """Put the rows safely on disk, and say where the file stands."""
        if self._size:
            with self._disk_errors(), self.path.open("rb+") as file:
                os.fsync(file.fileno())
        return {"path": str(self.path.resolve()), "bytes": self._size, "sha256": self._digest.hexdigest()}

    def _read(self, file: IO[bytes], end: int) -> Counter[str]:
        """Count the items of the whole rows up to byte `end`, and keep what is left over as unfinished."""
        items: Counter[str] = Counter()
        lines, quoted = [], False
        while line := file.readline(end - file.tell()):
            lines.append(line)
            quoted ^= self._csv and line.count(b'"') % 2 == 1  # A quoted name may hold a line break.
            if line.endswith(b"\n") and not quoted:
                items.update(self._items(row := b"".join(lines)))
                self._note(row)
                lines = []
        self._unfinished = b"".join(lines)
        return items

    def _items(self, row: bytes) -> list[str]:
        """The item of a row, or none for the header and an empty line. Raises if `predict` writes no such row."""
        if not row.strip():
            return []
        header = self._csv and not self._size
        (values,) = csv.reader([row.decode()]) if self._csv else [json.loads(row)]
        if not self._size and tuple(values)[: len(COLUMNS)] == COLUMNS:
            self._columns = tuple(values)  # A file that an earlier release began keeps its columns.
        cells: Any = dict(zip(self._columns, values, strict=True)) if self._csv else values
        if tuple(values if header else cells) != self._columns:
            raise ValueError("other columns")
        return [] if header else [cells["item"]]

    def _append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        text = io.StringIO()
        cells = [[self._cell(row.get(column)) for column in self._columns] for row in rows]
        if self._csv:
            csv.writer(text).writerows(cells)
        else:
            text.writelines(json.dumps(dict(zip(self._columns, row, strict=True))) + "\n" for row in cells)
        content = text.getvalue().encode()
        if self._unfinished:
            # A power cut can leave zeros in place of the last bytes.
            if not content.startswith(self._unfinished.rstrip(b"\0")):
                raise DriftwiseError(
                    f"{self.path} ends with the unfinished line {self._unfinished[:80].decode(errors='replace')!r}, "
                    "which this call would not write again. Remove that line, or choose another --out."
                )
            self._drop_unfinished()
        with self._disk_errors(), self.path.open("ab") as file:
            file.write(content)
        self._note(content)

    def _drop_unfinished(self) -> None:
        with self._disk_errors():
            os.truncate(self.path, self._size)
        self._unfinished = b""

    def _note(self, content: bytes) -> None:
        self._digest.update(content)
        self._size += len(content)

    def _cell(self, value: Any) -> Any:
        if isinstance(value, list):
            entries = (" ".join(map(str, each)) if isinstance(each, list) else str(each) for each in value)
            return self._cell(" | ".join(entries)) if self._csv else value
        value = storable(value) if isinstance(value, str) else value
        return spreadsheet_cell(value) if self._csv else value

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except FileExistsError as error:
            raise DriftwiseError(
                f"{error.filename} has appeared since this call began. Choose another --out."
            ) from error
        except OSError as error:
            raise DriftwiseError(
                f"Cannot write {self.path}: {error.strerror}. Close it in other programs, or free some space."
            ) from error


def _take(counts: Counter[str], item: str) -> bool:
    """Use up one of an item's rows, if it has any left."""
    if found := counts[item] > 0:
        counts[item] -= 1
    return found
