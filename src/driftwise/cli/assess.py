"""`driftwise assess`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from driftwise.cli.options import DATA, MethodOptions, ModelOptions
from driftwise.cli.output import new_file
from driftwise.cli.run import progress_bars
from driftwise.errors import DriftwiseError

if TYPE_CHECKING:
    from driftwise.deploy.assess.folder import Record


def assess(
    *,
    model: ModelOptions | None = None,
    data: Annotated[str | None, Parameter(group=DATA)] = None,
    adapting: MethodOptions | None = None,
    out: str | None = None,
    labels: str | None = None,
    label_count: int = 50,
    frames: int = 300,
    shuffle: bool = False,
    batch_size: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> None:
    """Estimate, without labels, whether adapting helps on your images.

    It needs --model, --data and --out. Once the table of images to label is filled in, it needs only --labels.
    For --source, images that the model was not trained on are best. Accuracy is estimated only for auto.

    Args:
        data: Unlabelled images: a folder, a CSV manifest with a path column, a video, or a camera as for predict.
        out: The folder for the page, the JSON and the table of images to label.
        labels: That table, filled in. The assessment in --out, or else beside the table, gets the measured gain.
        label_count: How many images the table lists.
        frames: How many to take from a live camera.
        shuffle: Take the images in a random order, if that of their names is not the order in which they come.
        batch_size: Images in a batch: 10 unless given, or 1 for a segmenter or a detector.
        device: cpu, cuda, cuda:1, ...; auto is CUDA where there is one.
        overwrite: Replace an assessment in --out, unless its table has been filled in.
    """
    adapting = adapting or MethodOptions()
    if labels is not None:
        if model or data or adapting.source:
            raise DriftwiseError("--labels adds to a finished assessment. Leave out every other flag but --out.")
        return _add_labels(Path(labels).expanduser(), out)
    if not (model and data and out):
        lacking = [flag for flag, given in (("--model", model), ("--data", data), ("--out", out)) if not given]
        raise DriftwiseError(f"An assessment needs {' and '.join(lacking)}. See `driftwise assess --help`.")
    how = adapting.adaptation()

    from driftwise.deploy.assess import files
    from driftwise.deploy.assess.folder import RESULT_FILE, check_free, write_folder
    from driftwise.runs.setup import find_device

    folder = new_file(str(Path(out, RESULT_FILE)), (), may_exist=True).parent
    check_free(folder, overwrite)
    images = files.open_images(data, how.source, how.columns, folder, frames)
    place = find_device(device)
    classifier = model.load()
    classifier.module.to(place)
    with progress_bars() as progress:
        record, pictures = files.assess_files(
            classifier, images, how, batch_size=batch_size, label_count=label_count, shuffle=shuffle, progress=progress
        )
    write_folder(folder, record, pictures)
    return _show(record, folder)


def _add_labels(sheet: Path, out: str | None) -> None:
    from driftwise.deploy.assess.folder import read_record, write_record

    folder = Path(out).expanduser() if out else sheet.parent
    record = read_record(folder).with_sheet(sheet)
    write_record(folder, record)
    _show(record, folder)


def _show(record: "Record", folder: Path) -> None:
    from rich.console import Console

    from driftwise.deploy.assess.folder import SHEET_FILE
    from driftwise.reports.assessment import write_page

    page, result = write_page(folder, record), record.assessment
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(result.headline, style="bold")
    console.print(" ".join(result.findings))
    for note in (*result.reasons, *record.notes):
        console.print(f"Note: {note}")
    console.print(f"\nReport: {page}", soft_wrap=True)
    if result.to_label and not result.labelled:
        sheet = shlex.quote(str(folder / SHEET_FILE))
        console.print(
            f"To measure the gain and the accuracy, label the {len(result.to_label)} images in {sheet}, and run:",
            soft_wrap=True,
        )
        console.print(f"  driftwise assess --labels {sheet}", soft_wrap=True)
