"""The files of a finished run, and the one reader of them."""

import json
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from natsort import natsorted
from numpy.typing import NDArray

from driftwise.core.files import atomic_write
from driftwise.errors import DriftwiseError
from driftwise.evaluation.metrics import DENSE_TALLIES, Column, Scores, Tally, windowed
from driftwise.runs.spec import Run

FORMAT_VERSION = 1
DENSE_FORMAT_VERSION = 2
"""Of a segmenter's or detector's run, which the first release could not read."""
RUN_FILE = "run.json"
PREDICTIONS_FILE = "predictions.parquet"
PROTOCOL_FILE = "protocol.json"
SAMPLES_FOLDER = "samples"
HEALTH = ("drift", "strength", "collapse", "rollbacks")
ROWS_AT_ONCE = 8192
_RUN_KEYS = ("run", "inputs", "settings", "classes", "domains", "night", "stream", "steps", "peak_memory_bytes")

SCHEMA = pa.schema(
    [
        ("method", pa.string()),
        ("seed", pa.int64()),
        ("epoch", pa.int32()),
        ("probe", pa.bool_()),
        ("segment", pa.string()),
        ("step", pa.int64()),
        ("domain", pa.string()),
        ("item", pa.string()),
        ("label", pa.int32()),
        ("prediction", pa.int32()),
        ("confidence", pa.float32()),
        ("probabilities", pa.list_(pa.float32())),
        ("seconds", pa.float32()),
        ("drift", pa.float32()),
        ("strength", pa.float32()),
        ("collapse", pa.float32()),
        ("rollbacks", pa.int32()),
    ],
    metadata={"driftwise_format": str(FORMAT_VERSION)},
)
_DENSE_COLUMNS = {
    "segmentation": {"labels": pa.int32(), "predictions": pa.int32(), "pixels": pa.int64()},
    "detection": {
        **{"labels": pa.int32(), "predictions": pa.int32(), "scores": pa.float32()},
        **{"boxes": pa.list_(pa.float32()), "matched": pa.uint16(), "ignored": pa.uint16()},
    },
}
DENSE_ROWS_AT_ONCE = 256


def schema_of(task: str) -> pa.Schema:
    """A dense task has lists in place of the label and the prediction."""
    if task not in _DENSE_COLUMNS:
        return SCHEMA
    start, end = SCHEMA.get_field_index("label"), SCHEMA.get_field_index("seconds")
    fields = list(SCHEMA)
    fields[start:end] = [(name, pa.list_(kind)) for name, kind in _DENSE_COLUMNS[task].items()]
    return pa.schema(fields, metadata={"driftwise_format": str(DENSE_FORMAT_VERSION)})


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with atomic_write(path) as temporary:
        text = json.dumps({"format": FORMAT_VERSION, **content}, indent=1, default=str)
        temporary.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, *needed: str) -> dict[str, Any]:
    """One of a result folder's JSON files, which must have the `needed` keys."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if content["format"] > (DENSE_FORMAT_VERSION if "task" in content else FORMAT_VERSION):
            raise DriftwiseError(f"{path} has format {content['format']}, from a later release. Upgrade driftwise.")
        return {**content, **{key: content[key] for key in needed}}
    except (OSError, UnicodeError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise DriftwiseError(f"{path} is damaged or not from driftwise. Restore it, or use another folder.") from error


@dataclass(frozen=True)
class Steps:
    """One value for each batch of target images, in stream order."""

    images: NDArray[np.int32]
    right: NDArray[np.int32]
    """A classifier's right answers."""
    seconds: NDArray[np.float32]
    health: dict[str, NDArray[np.float32]]
    """Empty without a monitor."""
    borders: list[tuple[int, str]]
    """The number of images before each segment of the stream, and its name."""

    @property
    def positions(self) -> NDArray[np.int64]:
        """The number of images up to the end of each batch."""
        return np.cumsum(self.images, dtype=np.int64)

    def accuracy(self, window: int) -> NDArray[np.float64]:
        """The accuracy over the latest `window` batches."""
        return 100 * windowed(self.right, self.images, window)


class RunResult:
    """A finished run. Metrics are worked out from the stored predictions when they are first asked for."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.info = read_json(self.folder / RUN_FILE, *_RUN_KEYS)
        """All of run.json: settings with their defaults, hashes, the stream, versions, notes."""
        self.run = Run.from_dict(self.info["run"])
        self.classes: list[str] | None = self.info["classes"]
        self.task: str = self.info.get("task", "classification")
        self.dense = self.task in DENSE_TALLIES
        self.peak_memory_mb: float = self.info["peak_memory_bytes"] / 2**20

    def predictions(self, columns: Sequence[str] | None = None) -> pa.Table:
        """One row for each image, in stream order."""
        return pa.Table.from_batches(self._pieces(columns))

    @cached_property
    def scores(self) -> Scores:
        if self.dense:
            columns = self.tallies(lambda row: Column(*(row[name] for name in Column._fields)))
        else:
            columns = self._classified()
        place = {name: place for place, name in enumerate(self.info["domains"])}
        ordered = sorted(columns, key=lambda column: (column.epoch, column.probe, place.get(column.domain, 0)))
        return Scores({column: columns[column] for column in ordered}, tuple(self.info["night"]))

    def tallies(self, group: Callable[[dict[str, Any]], Hashable]) -> dict[Any, Any]:
        """A dense run's tally for each value that `group` gives a row. Rows for which it gives None are left out."""
        kind = DENSE_TALLIES[self.task]
        tallies: dict[Any, Any] = {}
        for piece in self._pieces([*Column._fields, "step", "item", *kind.columns]):
            for row in piece.to_pylist():
                if (key := group(row)) is not None:
                    tallies.setdefault(key, kind()).add(row)
        return tallies

    def _classified(self) -> dict[Column, Tally]:
        columns: dict[Column, Tally] = {}
        for piece in self._pieces(["domain", "epoch", "probe", "label", "prediction", "confidence"]):
            lists = [(name, "list") for name in ("label", "prediction", "confidence")]
            for group in pa.table(piece).group_by(Column._fields, use_threads=False).aggregate(lists).to_pylist():
                tally = columns.setdefault(Column(*(group[name] for name in Column._fields)), Tally())
                tally.add(group["label_list"], group["prediction_list"], group["confidence_list"])
        return columns

    @cached_property
    def steps(self) -> Steps:
        count = self.info["steps"]
        images, right, probe = np.zeros(count, np.int32), np.zeros(count, np.int32), np.zeros(count, bool)
        monitored = self.run.monitor or self.run.guard
        values = {name: np.zeros(count, np.float32) for name in ("seconds", *(HEALTH if monitored else ()))}
        for piece in self._pieces(["step", "probe", *(() if self.dense else ("label", "prediction")), *values]):
            column = _arrays(piece)
            np.add.at(images, column["step"], 1)
            if not self.dense:
                np.add.at(right, column["step"], column["label"] == column["prediction"])
            for name, by_step in {"probe": probe, **values}.items():
                by_step[column["step"]] = column[name]
        values = {name: by_step[~probe] for name, by_step in values.items()}
        segments = [segment for segment in self.info["stream"] if not segment["probe"]]
        starts = np.cumsum([0, *(segment["images"] for segment in segments)])
        borders = [(int(start), segment["name"]) for start, segment in zip(starts, segments, strict=False)]
        return Steps(images[~probe], right[~probe], values.pop("seconds"), values, borders)

    def correct(self) -> NDArray[np.bool_]:
        """For each target image in stream order, whether the answer was right."""
        pieces = (_arrays(piece) for piece in self._pieces(["probe", "label", "prediction"]))
        return np.concatenate([(piece["label"] == piece["prediction"])[~piece["probe"]] for piece in pieces])

    @property
    def step_ms(self) -> float:
        """The median time that the adapter took for a batch."""
        return 1000 * float(np.median(self.steps.seconds))

    def _pieces(self, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        path = self.folder / PREDICTIONS_FILE
        try:
            with pq.ParquetFile(path, pre_buffer=False) as file:
                rows = DENSE_ROWS_AT_ONCE if self.dense else ROWS_AT_ONCE
                yield from file.iter_batches(rows, columns=columns, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise DriftwiseError(
                f"{path} is missing or damaged. Restore it, or delete its folder and rerun."
            ) from error


def _arrays(piece: pa.RecordBatch) -> dict[str, NDArray[Any]]:
    return {name: piece[name].to_numpy(zero_copy_only=False) for name in piece.schema.names}


def is_finished(folder: str | os.PathLike[str]) -> bool:
    return (Path(folder) / RUN_FILE).is_file()


def _is_ours(run_file: Path) -> bool:
    """Another program's folder may have a run.json too."""
    return run_file.with_name(PREDICTIONS_FILE).is_file() or b'"weights_hash"' in run_file.read_bytes()


def read_results(folder: str | os.PathLike[str]) -> list[RunResult]:
    """Every finished run in or below `folder`, in the order in which `driftwise run` was asked for them."""
    root = Path(folder)
    if not root.is_dir():
        raise DriftwiseError(f"There is no folder {root}. Give the folder that was passed to --out.")
    results = [RunResult(path.parent) for path in natsorted(root.rglob(RUN_FILE)) if _is_ours(path)]
    if not results:
        raise DriftwiseError(f"{root} holds no finished run. Start or resume one with `driftwise run --out {root}`.")
    if (root / PROTOCOL_FILE).is_file():
        order = {key: place for place, key in enumerate(read_json(root / PROTOCOL_FILE, "runs")["runs"])}
        results.sort(key=lambda result: order.get(result.folder.name, len(order)))
    return results
