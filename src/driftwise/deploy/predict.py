"""Adapting to unlabelled images and labelling them, over as many calls as the images keep coming."""

import copy
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from driftwise.core import Adapter
from driftwise.core.files import numbered
from driftwise.data import Unlabelled
from driftwise.data.stream import check_batch_size
from driftwise.deploy.adaptation import Adaptation, afresh_if_changed, create, resume
from driftwise.deploy.label_file import LabelFile
from driftwise.deploy.labelling import label, try_model
from driftwise.deploy.lessons import teach_from
from driftwise.deploy.mask_folder import MaskFolder
from driftwise.deploy.rows import RowOptions
from driftwise.deploy.state_files import save_adapter
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models import Classifier
from driftwise.runs.execute import CHECKPOINT_SECONDS, CHECKPOINT_SPACING
from driftwise.runs.samples import Progress
from driftwise.tasks.detection import MIN_SCORE


@dataclass
class Outcome:
    """`skipped` images had their rows from an earlier call, and `failed` ones got a row with an error."""

    adapter: Adapter
    skipped: int
    labelled: int = 0
    failed: int = 0
    taught: int = 0


def predict(
    model: Classifier,
    images: Unlabelled,
    out: Path,
    how: Adaptation,
    *,
    state: Path | None = None,
    batch_size: int | None = None,
    min_score: float = MIN_SCORE,
    top: int = 0,
    teach: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Outcome:
    """Write a row to `out` for each image. With `state`, go on from the last call's adapter, and from its rows."""
    check_batch_size(batch_size := (1 if model.dense else 10) if batch_size is None else batch_size)
    with opened_state(model, how, state, out, images.path) as resumed:
        columns = (form := RowOptions(min_score, top)).columns(model.task)
        file = _label_file(LabelFile(out, replace=overwrite, more_columns=columns), images, resumed, overwrite)
        masks = MaskFolder(out, images.path, overwrite or out.exists()) if "mask" in columns else None
        adapter = create(model, how) if resumed is None else resumed
        remaining, start = copy.copy(images), file.marked_rows
        outcome = Outcome(adapter, skipped=start, taught=teach_from(teach, adapter, model, how.columns) if teach else 0)
        if images.items is not None:
            remaining.items, start = file.unlearnt(images.items), 0
            outcome.skipped = len(images.items) - len(remaining.items)
        behind, done = file.later_rows, 0
        if behind:
            warnings.warn(
                f"{out} has {behind:,} rows that were written after {state} was saved. They are kept, and the adapter "
                "learns from those of their images that are still there.",
                DriftwiseWarning,
                stacklevel=2,
            )

        def checkpoint() -> float:
            """Returns when the next one is due."""
            began = time.monotonic()
            if state:
                position = {"input": str(images.path.resolve()), "out": file.mark()}
                save_adapter(adapter, state, model, predict=adapter.extra.get("predict", {}) | position)
            return began + max(CHECKPOINT_SECONDS, CHECKPOINT_SPACING * (time.monotonic() - began))

        due = None
        with closing(remaining.batches(batch_size, model.preprocessing, start)) as batches:
            for batch in batches:
                if due is None:
                    # Not before now, so that input which cannot be used at all leaves the files as they were.
                    try_model(model, batch, adapter)
                    if resumed is None:
                        keep_old_state(state)
                    due = time.monotonic() if behind else checkpoint()
                    file.start(remaining.items or ())
                rows = file.unwritten(label(adapter, model, batch, form))
                write_rows(rows, file, masks, outcome)
                outcome.skipped += len(batch.items) - len(rows)
                # A mark covers the whole file, so it waits until the adapter has caught up with the rows.
                if rows and time.monotonic() >= due:
                    due = checkpoint()
                if progress:
                    progress("Labelling", done := done + len(batch.items), len(remaining.items or ()))
        if due is not None or (outcome.taught and resumed is not None and not behind):
            checkpoint()
    return outcome


def write_rows(rows: list[dict[str, Any]], file: LabelFile, masks: MaskFolder | None, outcome: Outcome) -> None:
    for row in rows:
        if masks and "mask" in row:  # Before its row, so that no row names a file that is missing.
            row["mask"] = masks.write(row["item"], row["mask"])
    file.write(rows)
    failed = sum(row["error"] is not None for row in rows)
    outcome.labelled, outcome.failed = outcome.labelled + len(rows) - failed, outcome.failed + failed


@contextmanager
def opened_state(
    model: Classifier, how: Adaptation, state: Path | None, out: Path, data: Path | None
) -> Iterator[Adapter | None]:
    """The state's adapter, if there is one to go on from. No other process can use the state meanwhile."""
    if model.dense and how.multilabel:
        raise DriftwiseError(f"--multilabel is for classifiers, and this is a model for {model.task}. Leave it out.")
    files = [os.path.realpath(Path(path).expanduser()) for path in (data, how.source, out, state) if path]
    for written in filter(None, (out, state)):
        if files.count(os.path.realpath(written)) > 1:
            raise DriftwiseError(f"{written} is named twice. Give --out and --state each a file of its own.")
    with _sole_user(state) if state else nullcontext():
        resumed = None
        if state and state.exists():
            with afresh_if_changed(how):
                resumed = resume(model, how, state)
        yield resumed


def keep_old_state(state: Path | None) -> None:
    if state and state.exists():
        kept = state.rename(numbered(f"{state}.earlier"))
        warnings.warn(f"The old state is kept as {kept}.", DriftwiseWarning, stacklevel=3)


@contextmanager
def _sole_user(state: Path) -> Iterator[None]:
    lock = FileLock(state.with_name(f".{state.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise DriftwiseError(f"Another process is using {state}. Wait for it, or give this one its own.") from error
    except OSError as error:
        raise DriftwiseError(f"Cannot write {state}: {error.strerror}. Choose another --state.") from error
    try:
        yield
    finally:
        lock.release()


def _label_file(file: LabelFile, images: Unlabelled, resumed: Adapter | None, overwrite: bool) -> LabelFile:
    out = file.path
    if overwrite or not out.exists():
        return file
    remedy = "Choose another --out, or pass --overwrite to replace it."
    position = {} if resumed is None else resumed.extra.get("predict", {})
    if "out" not in position:
        raise DriftwiseError(f"{out} exists. {remedy}")
    if not file.take_up(position["out"]):
        raise DriftwiseError(f"{out} is not the file that this state last wrote, or has been edited since. {remedy}")
    if position["input"] != str(images.path.resolve()):
        raise DriftwiseError(f"{out} holds the labels of {position['input']}. {remedy}")
    return file
