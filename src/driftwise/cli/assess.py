"""`driftwise assess`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from driftwise.cli.options import DATA, ModelOptions, names
from driftwise.cli.output import assignments, new_file
from driftwise.cli.run import progress_bars
from driftwise.errors import DriftwiseError

if TYPE_CHECKING:
    from driftwise.deploy.assess.folder import Record


def assess(
    *,
    model: ModelOptions | None = None,
    data: Annotated[str | None, Parameter(group=DATA)] = None,
    source: Annotated[str | None, Parameter(group=DATA)] = None,
    source_domains: Annotated[str | None, Parameter(group=DATA)] = None,
    columns: Annotated[str | None, Parameter(group=DATA)] = None,
    out: str | None = None,
    labels: str | None = None,
    label_count: int = 50,
    shuffle: bool = False,
    method: str = "auto",
    settings: Annotated[tuple[str, ...], Parameter(name="--set", consume_multiple=True, show_default=False)] = (),
    multilabel: bool = False,
    features: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> None:
    """Estimate, without labels, whether adapting helps on your images.

    It needs --model, --data and --out. Once the table of images to label is filled in, it needs only --labels.

    Args:
        data: Unlabelled images: a folder, a CSV manifest with a path column, or a video.
        source: Labelled images of the kind that the model was trained on, best some that it was not trained on.
        source_domains: The domains of --source to use, separated by commas.
        columns: The headings of the manifests, if they are not the usual ones: path=photo,label=species.
        out: The folder for the page, the JSON and the table of images to label.
        labels: That table, filled in. The assessment in --out, or else beside the table, gets the measured gain.
        label_count: How many images the table lists.
        shuffle: Take the images in a random order, if that of their names is not the order in which they come.
        method: A name, or your own as file.py:Class. Accuracy is estimated only for auto.
        settings: The method's settings, as in --set label_memory=false.
        multilabel: The model's outputs are independent yes-or-no answers.
        features: The module whose input is the features, if that is not the last linear layer.
        batch_size: Images in a batch: 10 unless given, or 1 for a segmenter or a detector.
        seed: Of the random draws.
        device: cpu, cuda, cuda:1, ...; auto is CUDA where there is one.
        overwrite: Replace an assessment in --out, unless its table has been filled in.
    """
    if labels is not None:
        if model or data or source:
            raise DriftwiseError("--labels adds to a finished assessment. Leave out every other flag but --out.")
        return _add_labels(Path(labels).expanduser(), out)
    if not (model and data and out):
        lacking = [flag for flag, given in (("--model", model), ("--data", data), ("--out", out)) if not given]
        raise DriftwiseError(f"An assessment needs {' and '.join(lacking)}. See `driftwise assess --help`.")
    chosen = assignments(settings)

    from driftwise.deploy.adaptation import Adaptation
    from driftwise.deploy.assess import files
    from driftwise.deploy.assess.folder import RESULT_FILE, check_free, write_folder
    from driftwise.runs.setup import Loader, find_device

    folder = new_file(str(Path(out, RESULT_FILE)), (), may_exist=True).parent
    check_free(folder, overwrite)
    images = files.open_images(data, source, columns, folder)
    place = find_device(device)
    classifier = Loader().model(model.spec())
    classifier.module.to(place)
    how = Adaptation(
        method=method,
        settings=chosen,
        source=source,
        source_domains=names(source_domains),
        columns=columns,
        seed=seed,
        features=features,
        multilabel=multilabel,
    )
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
            f"To measure the gain, label the {len(result.to_label)} images in {sheet}, and run:", soft_wrap=True
        )
        console.print(f"  driftwise assess --labels {sheet}", soft_wrap=True)
