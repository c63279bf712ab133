"""Labelling a live camera's frames until it is stopped."""

import re
import time
from contextlib import closing
from pathlib import Path

from driftwise.data.camera import Camera
from driftwise.deploy.adaptation import Adaptation, create
from driftwise.deploy.label_file import LabelFile
from driftwise.deploy.labelling import label, try_model
from driftwise.deploy.lessons import teach_from
from driftwise.deploy.mask_folder import MaskFolder
from driftwise.deploy.predict import Outcome, keep_old_state, opened_state, write_rows
from driftwise.deploy.rows import RowOptions
from driftwise.deploy.state_files import save_adapter
from driftwise.errors import DriftwiseError
from driftwise.models import Classifier

_SAVE_SECONDS = 10.0


def predict_live(
    model: Classifier,
    camera: Camera,
    out: Path,
    how: Adaptation,
    *,
    state: Path | None,
    min_score: float,
    top: int,
    teach: str | None,
    overwrite: bool,
) -> Outcome:
    """Each row has its frame's `time`, and how many frames were `skipped` just before it."""
    with opened_state(model, how, state, out, None) as resumed:
        columns = (*(form := RowOptions(min_score, top)).columns(model.task), "time", "skipped")
        file = LabelFile(out, replace=overwrite, more_columns=columns)
        if out.exists() and not overwrite and not file.go_on_at_end():
            raise DriftwiseError(f"{out} holds no rows of such a camera. Choose another --out, or pass --overwrite.")
        masks = MaskFolder(out, None, overwrite or out.exists()) if "mask" in columns else None
        outcome, due = Outcome(create(model, how) if resumed is None else resumed, skipped=0), 0.0
        outcome.taught = teach_from(teach, outcome.adapter, model, how.columns) if teach else 0

        def save() -> None:
            if state:
                file.mark()
                save_adapter(outcome.adapter, state, model)

        with closing(camera.batches(1, model.preprocessing)) as batches:
            for batch in batches:
                if not due:
                    try_model(model, batch, outcome.adapter)
                    if resumed is None:
                        keep_old_state(state)
                    file.start(())
                (row,) = label(outcome.adapter, model, batch, form)
                # The item names a mask's file, in which a colon cannot stand.
                row |= {"time": row["item"], "item": re.sub(r"[-:]|\+.*", "", row["item"])}
                row["skipped"], outcome.skipped = camera.skipped - outcome.skipped, camera.skipped
                write_rows([row], file, masks, outcome)
                if time.monotonic() >= due:
                    save()
                    due = time.monotonic() + _SAVE_SECONDS
            if due:
                save()
    return outcome
