"""`driftwise predict`."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from cyclopts import Parameter

from driftwise.cli.options import DATA, AdaptationOptions, ModelOptions, check_row_flags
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
    top: int = 0,
    teach: Annotated[str | None, Parameter(group=DATA)] = None,
    device: str = "auto",
    overwrite: bool = False,
) -> None:
    """Adapt to unlabelled images, a video or a live camera, and label them.

    With --state, the same command again labels only what has no row yet: after a stop, or when a folder has grown.
    A camera is read until you stop the command, and with --state its rows go on in the same file.

    Args:
        data: A folder of images, a CSV manifest with a path column, one image, a video, or a camera:
            rtsp://..., http://..., /dev/video0, avfoundation:0 or dshow:NAME.
        out: The .csv or .jsonl file, which gets its rows batch by batch. Masks go to a folder beside it.
        state: The adapter's file. It is loaded if it exists, and saved on the way and at the end.
        batch_size: Images in a batch: 10 unless given, or 1 for a segmenter or a detector.
        min_score: A detector's boxes with a lower score are left out.
        top: List this many of a classifier's best classes in each row, with their probabilities.
        teach: Labelled images from this site, as for --source, or the filled table of assess. auto learns from them.
        device: cpu, cuda, cuda:1, ...; auto is CUDA where there is one.
        overwrite: Replace --out, and label every image again. The state still carries on.
    """
    target = new_file(out, (".csv", ".jsonl"), overwrite or state is not None)
    state_file = None if state is None else new_file(state, (), True, "--state")
    check_row_flags(min_score, top)
    how = (adapting or AdaptationOptions()).adaptation()

    from driftwise.data import Unlabelled
    from driftwise.data.camera import Camera, is_camera
    from driftwise.data.class_files import class_file
    from driftwise.data.readers.manifest import MANIFEST_SUFFIXES
    from driftwise.deploy import predict as labelling
    from driftwise.deploy.predict_live import predict_live
    from driftwise.runs.setup import find_device

    if (listed := class_file(model.classes or ",")) and os.path.realpath(listed[0]) == os.path.realpath(target):
        raise DriftwiseError(f"{target} is named twice: it holds the class names. Choose another --out.")
    columns = None if how.source and not data.lower().endswith(MANIFEST_SUFFIXES) else how.columns
    images = Camera(data) if is_camera(data) else Unlabelled(data, columns=columns)
    if isinstance(images, Camera) and batch_size not in (None, 1):
        raise DriftwiseError("A camera's frames are answered one at a time. Leave out --batch-size.")
    for note in images.notes:
        warnings.warn(note, DriftwiseWarning, stacklevel=1)
    place = find_device(device)
    classifier = model.load()
    classifier.module.to(place)
    options: dict[str, Any] = {
        "state": state_file,
        "min_score": min_score,
        "top": top,
        "teach": teach,
        "overwrite": overwrite,
    }
    if isinstance(images, Camera):
        print(f"Reading {images.name} until you stop this command.", file=sys.stderr)
        with _on_stop_signals(images.stop):
            outcome = predict_live(classifier, images, target, how, **options)
    else:
        with progress_bars() as bar:
            outcome = labelling.predict(classifier, images, target, how, batch_size=batch_size, progress=bar, **options)
    if outcome.failed and not outcome.labelled:
        raise DriftwiseError(f"No image could be labelled. The error column of {target} says why.")
    print(f"Labelled {outcome.labelled:,} images with {outcome.adapter.name}, into {target}.")
    if teach:
        print(f"It was taught {outcome.taught:,} new labels.")
    if outcome.skipped:
        cause = "frames were skipped to keep up" if isinstance(images, Camera) else "had their rows already"
        print(f"{outcome.skipped:,} {cause}.")
    if outcome.failed:
        print(f"{outcome.failed:,} could not be labelled: see the error column.")
    if outcome.adapter.monitor is not None:
        health = outcome.adapter.health
        accuracy = "" if health.estimated_accuracy is None else f"estimated accuracy {health.estimated_accuracy:.0f}%, "
        accuracy += "" if health.accuracy_drop is None else f"accuracy drop {health.accuracy_drop:z.0f}, "
        print(
            f"At the end: {health.status}, {accuracy}drift {health.drift:.3g}, strength {health.strength:.2f}, "
            f"collapse {health.collapse:.2f}, {health.rollbacks} rollbacks."
        )


@contextmanager
def _on_stop_signals(stop: Callable[[], None]) -> Iterator[None]:
    """An exception in the middle of a step would leave half a state."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: stop()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
