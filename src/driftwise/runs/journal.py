"""A run's progress on disk, from which it goes on after being killed.

Predictions are written in numbered parts. The adapter's state is saved after them and says how many parts it belongs
to, so that one atomic write commits both.
"""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from driftwise.core import Adapter
from driftwise.core.files import atomic_write
from driftwise.errors import DriftwiseError
from driftwise.evaluation.loop import Record
from driftwise.runs.results import (
    DENSE_ROWS_AT_ONCE,
    HEALTH,
    PREDICTIONS_FILE,
    ROWS_AT_ONCE,
    RUN_FILE,
    SAMPLES_FOLDER,
    SCHEMA,
    read_json,
    schema_of,
    write_json,
)
from driftwise.runs.spec import Run
from driftwise.runs.spreadsheet import storable

LOCK_FILE = ".lock"
_MOST_BATCHES_HELD = 256


class Journal:
    def __init__(self, folder: Path, task: str = "classification") -> None:
        self._folder, self._schema = folder, schema_of(task)
        self._rows_at_once = ROWS_AT_ONCE if self._schema is SCHEMA else DENSE_ROWS_AT_ONCE
        self._partial = folder / "partial"
        self._identity = self._partial / "identity.json"
        self.state = self._partial / "adapter.state"
        self._held: list[pa.RecordBatch] = []
        self._held_rows = 0
        self._parts = 0

    def stored(self) -> dict[str, Any] | None:
        """The description of the run that the folder holds, whole or in part."""
        if (self._folder / RUN_FILE).is_file():
            return read_json(self._folder / RUN_FILE, "run", "inputs")
        return read_json(self._identity, "run", "inputs") if self.state.is_file() else None

    def begin(self, identity: Mapping[str, Any]) -> None:
        self.clear()
        write_json(self._identity, identity)

    def resume(self, adapter: Adapter) -> None:
        """Later parts than the state's are written again."""
        self._parts = adapter.extra["parts"]
        if not all(self._part(number).is_file() for number in range(self._parts)):
            raise DriftwiseError(f"Files are missing from {self._partial}. Delete that folder to start the run anew.")

    def add(self, run: Run, record: Record) -> None:
        self._held.append(_rows(run, record, self._schema))
        self._held_rows += len(self._held[-1])
        if self._held_rows >= self._rows_at_once or len(self._held) >= _MOST_BATCHES_HELD:
            self._flush()

    def checkpoint(self, adapter: Adapter, **progress: Any) -> None:
        self._flush()
        adapter.save(self.state, extra={"parts": self._parts, **progress})

    def finish(self, info: Mapping[str, Any]) -> None:
        self._flush()
        with (
            atomic_write(self._folder / PREDICTIONS_FILE) as temporary,
            pq.ParquetWriter(temporary, self._schema, compression="zstd") as writer,
        ):
            group: list[pa.RecordBatch] = []
            for number in range(self._parts):
                group += self._read(number)
                # The writer holds a few kilobytes for each row group, so small parts are joined.
                if sum(map(len, group)) >= self._rows_at_once or number == self._parts - 1:
                    writer.write_table(pa.Table.from_batches(group, self._schema))
                    group = []
        write_json(self._folder / RUN_FILE, info)
        self.clear()

    def clear(self) -> None:
        """Remove the parts, and whatever a killed write left behind."""
        if self._partial.is_dir():
            shutil.rmtree(self._partial)
        for name in (RUN_FILE, PREDICTIONS_FILE):
            for leftover in self._folder.glob(f".{name}.*.tmp"):
                leftover.unlink()

    def holds_a_run(self) -> bool:
        """Another program's folder may have a run.json too."""
        return self._identity.is_file() or all((self._folder / name).is_file() for name in (RUN_FILE, PREDICTIONS_FILE))

    def delete(self) -> None:
        """Remove the run's own files, and its folder unless the user has put others there."""
        samples, *files = (self._folder / name for name in (SAMPLES_FOLDER, RUN_FILE, PREDICTIONS_FILE, LOCK_FILE))
        for file in (*files, *samples.glob("[0-9][0-9][0-9].jpg")):
            file.unlink(missing_ok=True)
        self.clear()
        for folder in (samples, self._folder):
            with suppress(OSError):
                folder.rmdir()

    def _part(self, number: int) -> Path:
        return self._partial / f"{number:06d}.arrow"

    def _flush(self) -> None:
        if self._held:
            with (
                atomic_write(self._part(self._parts)) as temporary,
                pa.ipc.new_file(str(temporary), self._schema) as writer,
            ):
                writer.write_table(pa.Table.from_batches(self._held).combine_chunks())
            self._held, self._held_rows, self._parts = [], 0, self._parts + 1

    def _read(self, number: int) -> list[pa.RecordBatch]:
        try:
            return pa.ipc.open_file(self._part(number).read_bytes()).read_all().to_batches()
        except pa.ArrowException as error:
            raise DriftwiseError(f"{self._part(number)} is damaged. Delete its folder to start anew.") from error


def _rows(run: Run, record: Record, schema: pa.Schema) -> pa.RecordBatch:
    batch, count = record.batch, len(record.batch.items)
    shared = {
        "method": run.name,
        "seed": run.seed,
        "epoch": record.epoch,
        "probe": record.probe,
        "segment": batch.domain,
        "step": record.step,
        "seconds": record.seconds,
        **{name: getattr(record.health, name, None) for name in HEALTH},
    }
    columns: dict[str, Any] = {
        **{name: [value] * count for name, value in shared.items()},
        "domain": batch.origins,
        "item": [storable(item) for item in batch.items],
    }
    if record.measures:
        columns |= {name: [each[name] for each in record.measures] for name in record.measures[0]}
        return pa.RecordBatch.from_pydict(columns, schema)
    columns |= {
        "label": batch.labels.tolist(),
        "prediction": record.predictions.tolist(),
        "confidence": record.confidences.tolist(),
        "probabilities": list(record.probabilities.numpy()) if run.keep_probabilities else [None] * count,
    }
    return pa.RecordBatch.from_pydict(columns, schema)
