"""The folder that `driftwise assess` writes: the result as JSON, the table to label, and its pictures."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from driftwise.core.files import atomic_write
from driftwise.data.text import read_text
from driftwise.deploy.assess.label_sheet import filled_rows, read_sheet, write_sheet
from driftwise.deploy.assess.result import Assessment
from driftwise.errors import DriftwiseError

FORMAT_VERSION = 2
"""In format 1, the examples were all disagreements, and there was no accuracy at the source. It is read as it is."""
RESULT_FILE, PAGE_FILE, SHEET_FILE, PICTURES_FOLDER = "assessment.json", "assessment.html", "to-label.csv", "pictures"


@dataclass(frozen=True, kw_only=True)
class Record:
    """An assessment of files, with what is needed to show it and to read labels for it."""

    assessment: Assessment
    model: str
    data: str
    class_names: tuple[str, ...]
    switch_on: str
    """The line of Python that makes the adapter."""
    notes: tuple[str, ...] = ()
    without_labels: Assessment | None = None
    """What `assessment` was before any labels came."""

    def with_sheet(self, path: Path) -> "Record":
        first = self.without_labels or self.assessment
        if not first.to_label:
            cause = "the two models agree on every image" if not first.examples else f"it is of {first.task}"
            raise DriftwiseError(f"This assessment has no images to label, since {cause}. Leave out --labels.")
        labels = read_sheet(path, first.examples, self.class_names)
        return replace(self, assessment=first.with_labels(labels), without_labels=first)


def picture_name(number: int, suffix: str = "") -> str:
    return f"{PICTURES_FOLDER}/{number:03d}{suffix}.jpg"


def check_free(folder: Path, overwrite: bool) -> None:
    """Raises unless an assessment can be written here without losing anything."""
    if (sheet := folder / SHEET_FILE).exists() and _may_hold_labels(sheet):
        raise DriftwiseError(
            f"{sheet} has been filled in. To use its labels, run `driftwise assess --labels` with it alone. To assess "
            "anew, choose another --out, or move that file."
        )
    ours = [name for name in (RESULT_FILE, PAGE_FILE, SHEET_FILE, PICTURES_FOLDER) if (folder / name).exists()]
    if PICTURES_FOLDER in ours and RESULT_FILE not in ours:
        raise DriftwiseError(f"{folder / PICTURES_FOLDER} exists, and is not an assessment's. Choose another --out.")
    if ours and not overwrite:
        raise DriftwiseError(f"{folder / ours[0]} exists. Choose another --out, or pass --overwrite to replace it.")


def _may_hold_labels(sheet: Path) -> bool:
    try:
        return bool(filled_rows(sheet))
    except DriftwiseError:
        return True


def write_folder(folder: Path, record: Record, pictures: dict[str, bytes]) -> None:
    write_record(folder, record)
    for earlier in (folder / SHEET_FILE, *(folder / PICTURES_FOLDER).glob("[0-9][0-9][0-9]*.jpg")):
        earlier.unlink(missing_ok=True)
    for name, content in pictures.items():
        with atomic_write(folder / name) as temporary:
            temporary.write_bytes(content)
    if count := len(record.assessment.to_label):
        names = [picture_name(number + 1) for number in range(count)]
        write_sheet(folder / SHEET_FILE, record.assessment.examples, names, record.class_names)


def write_record(folder: Path, record: Record) -> None:
    values = TypeAdapter(Record).dump_python(record, mode="json")
    content = {"version": FORMAT_VERSION, **values.pop("assessment"), **values}
    with atomic_write(folder / RESULT_FILE) as temporary:
        temporary.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_record(folder: Path) -> Record:
    if not (path := folder / RESULT_FILE).is_file():
        raise DriftwiseError(f"There is no {path}. Give as --out the folder of the assessment that the labels are for.")
    try:
        values = json.loads(read_text(path))
        if values["version"] <= FORMAT_VERSION:
            return TypeAdapter(Record).validate_python({**values, "assessment": values})
    except (ValidationError, ValueError, KeyError, TypeError) as error:
        raise DriftwiseError(f"{path} is damaged. Run the assessment again, into another folder.") from error
    raise DriftwiseError(f"{path} has format {values['version']}, from a later release. Upgrade driftwise.")
