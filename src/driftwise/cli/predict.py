"""`driftwise predict`."""

import os
import warnings
from typing import Annotated

from cyclopts import Parameter

from driftwise.cli.options import DATA, AdaptationOptions, ModelOptions, check_min_score
from driftwise.cli.output import new_file
from driftwise.cli.run import progress_bars
from driftwise.errors import DriftwiseError, DriftwiseWarning


def predict(
    *,
    model: ModelOptions,
    data: Annotated[str, Parameter(group=DATA)],
    out: str,
    state: str | None = None,
    adapting: AdaptationOptions | None = None,
    batch_size: int | None = None,
    min_score: float = 0.5,
    device: str = "auto",
    overwrite: bool = False,
) -> None:
    """Adapt to unlabelled images or a video, and label them.

    With --state, the same command again labels only what has no row yet: after a stop, or when a folder has grown.

    Args:
        data: A folder of images, a CSV manifest with a path column, one image or a video.
        out: The .csv or .jsonl file, which gets its rows batch by batch. Masks go to a folder beside it.
        state: The adapter's file. It is loaded if it exists, and saved on the way and at the end.
        batch_size: Images in a batch: 10 unless given, or 1 for a segmenter or a detector.
        min_score: A detector's boxes with a lower score are left out.
        device: cpu, cuda, cuda:1, ...; auto is CUDA where there is one.
        overwrite: Replace --out, and label every image again. The state still carries on.
    """
    target = new_file(out, (".csv", ".jsonl"), overwrite or state is not None)
    state_file = None if state is None else new_file(state, (), True, "--state")
    check_min_score(min_score)
    how = (adapting or AdaptationOptions()).adaptation()

    from driftwise.data import Unlabelled
    from driftwise.data.class_files import class_file
    from driftwise.data.readers.manifest import MANIFEST_SUFFIXES
    from driftwise.deploy import predict as labelling
    from driftwise.runs.setup import find_device

    if (listed := class_file(model.classes or ",")) and os.path.realpath(listed[0]) == os.path.realpath(target):
        raise DriftwiseError(f"{target} is named twice: it holds the class names. Choose another --out.")
    columns = None if how.source and not data.lower().endswith(MANIFEST_SUFFIXES) else how.columns
    images = Unlabelled(data, columns=columns)
    for note in images.notes:
        warnings.warn(note, DriftwiseWarning, stacklevel=1)
    place = find_device(device)
    classifier = model.load()
    classifier.module.to(place)
    with progress_bars() as progress:
        outcome = labelling.predict(
            classifier,
            images,
            target,
            how,
            state=state_file,
            batch_size=batch_size,
            min_score=min_score,
            overwrite=overwrite,
            progress=progress,
        )
    if outcome.failed and not outcome.labelled:
        raise DriftwiseError(f"No image could be labelled. The error column of {target} says why.")
    print(f"Labelled {outcome.labelled:,} images with {outcome.adapter.name}, into {target}.")
    if outcome.skipped:
        print(f"{outcome.skipped:,} had their rows already.")
    if outcome.failed:
        print(f"{outcome.failed:,} could not be labelled: see the error column.")
    if outcome.adapter.monitor is not None:
        health = outcome.adapter.health
        accuracy = "" if health.estimated_accuracy is None else f"estimated accuracy {health.estimated_accuracy:.0f}%, "
        print(
            f"At the end: {health.status}, {accuracy}drift {health.drift:.3g}, strength {health.strength:.2f}, "
            f"collapse {health.collapse:.2f}, {health.rollbacks} rollbacks."
        )
