"""Labelled images for `predict --teach`: any that `run` reads, or the filled sheet of an assessment."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
from torch import Tensor

from driftwise.core import Adapter
from driftwise.data import Unlabelled
from driftwise.data.reading import read_beside
from driftwise.data.stream import stack
from driftwise.deploy.assess.folder import RESULT_FILE, read_record
from driftwise.deploy.assess.label_sheet import read_sheet
from driftwise.errors import DriftwiseError
from driftwise.methods.auto.taught_labels import MOST_LABELS
from driftwise.models import Classifier
from driftwise.runs.spreadsheet import storable

Lesson = tuple[str, Tensor, int]
"""An image's name, its pixels in [0, 1] and its class."""


def teach_from(path: str, adapter: Adapter, model: Classifier, columns: str | None) -> int:
    """Returns how many were new. The adapter notes them, so that the same command again teaches none twice."""
    if model.dense:
        raise DriftwiseError(f"--teach is for single-label classifiers, and this is a model for {model.task}.")
    file = Path(path).expanduser()
    is_sheet = file.is_file() and (file.parent / RESULT_FILE).exists()
    lessons = _of_sheet(file, model) if is_sheet else _of_data(path, model, columns)
    known = adapter.extra.setdefault("predict", {}).get("taught", [])
    new = {key: each for each in lessons if (key := _key(each)) not in known}
    if new:
        items, images, labels = zip(*new.values(), strict=True)
        adapter.teach(model.preprocessing.normalize(stack(images, items)), labels)
        adapter.extra["predict"]["taught"] = [*known, *new][-4 * MOST_LABELS :]
    return len(new)


def _key(lesson: Lesson) -> str:
    item, image, label = lesson
    return hashlib.sha256(ascii((item, label, round(float(image.mean()), 2))).encode()).hexdigest()[:12]


def _of_data(path: str, model: Classifier, columns: str | None) -> Iterator[Lesson]:
    domain = read_beside(path, columns).for_model(model.classes, model.num_classes).joined()
    for row in np.random.default_rng(0).permutation(len(domain))[:MOST_LABELS].tolist():
        yield domain.items[row], domain.image(row, model.preprocessing), int(domain.labels[row])


def _of_sheet(sheet: Path, model: Classifier) -> Iterator[Lesson]:
    record = read_record(sheet.parent)
    examples = record.assessment.examples
    if (
        len(record.class_names) != max(model.num_classes, 2)
        or (model.classes or record.class_names) != record.class_names
    ):
        raise DriftwiseError(
            f"{sheet} is of an assessment of {record.model}, which has other classes. Give that model."
        )
    labels = read_sheet(sheet, examples, record.class_names)
    wanted = {each.item: label for each in examples if (label := labels.get(each.position)) is not None}
    if not Path(record.data).exists():
        raise DriftwiseError(f"The images of {sheet} are not at {record.data}. Run this where assess was run.")
    images = Unlabelled(record.data)
    images.items = images.items and [item for item in images.items if storable(item) in wanted]
    with closing(images.batches(1, model.preprocessing)) as batches:
        for batch in islice((each for each in batches if storable(each.items[0]) in wanted), len(wanted)):
            if batch.errors[0]:
                raise DriftwiseError(batch.errors[0])
            yield batch.items[0], batch.images[0], wanted.pop(storable(batch.items[0]))
    if wanted:
        raise DriftwiseError(
            f"{min(wanted)} is no longer in {record.data}. Put it back, or empty its label in {sheet}."
        )
