"""`driftwise bench`."""

import shutil
import sys
from dataclasses import astuple, fields
from typing import Annotated

from cyclopts import Parameter

from driftwise.cli.options import ModelOptions, names, numbers
from driftwise.cli.output import new_file
from driftwise.errors import DriftwiseError
from driftwise.runs.spec import DataSpec, Run


def bench(
    *,
    model: ModelOptions,
    methods: str | None = None,
    settings: Annotated[tuple[str, ...], Parameter(name="--set", consume_multiple=True, show_default=False)] = (),
    modes: str | None = None,
    fast: Annotated[bool, Parameter(show_default=False)] = False,
    batch_sizes: str | None = None,
    steps: int = 100,
    table6: Annotated[bool, Parameter(show_default=False)] = False,
    data: str | None = None,
    untrained: int | None = None,
    device: str = "auto",
    out: str | None = None,
    overwrite: Annotated[bool, Parameter(show_default=False)] = False,
) -> None:
    """Measure each method's time and memory on a model, in turns with the plain and the frozen model.

    Args:
        methods: Names separated by commas; auto, tent and artta unless given. The frozen model is always measured.
        settings: METHOD.SETTING=VALUE, as for run.
        modes: Any of exact, fast, graph and fast+graph, separated by commas; all that the device has unless given.
        fast: The same as --modes fast.
        batch_sizes: Separated by commas; 1, 10 and 64 unless given.
        steps: Timed steps for each row.
        table6: Measure the methods of AR-TTA's Table 6 at batch size 10, and print it beside the published one.
        data: Labelled images to use in place of random ones.
        untrained: Use random weights with this many classes, for an architecture whose weights you lack.
        device: cpu, cuda, cuda:1, ...; auto is CUDA where there is one.
        out: A CSV file for the figures, written as they come.
        overwrite: Replace that file.
    """
    if table6 and (methods or settings or batch_sizes):
        raise DriftwiseError("--table6 fixes the methods, their settings and the batch size. Leave those flags out.")
    if untrained is not None and untrained < 2:
        raise DriftwiseError(f"--untrained cannot be {untrained}. Give the number of classes, 2 or more.")
    sizes = numbers("--batch-sizes", batch_sizes or "1,10,64", int)
    path = out and new_file(out, [".csv"], overwrite)
    import torch

    from driftwise.data import read
    from driftwise.deploy.bench import Bench, Candidate, Timing, choose_modes, sample_images
    from driftwise.models.loading import model_to_train
    from driftwise.reports.tables import as_text
    from driftwise.runs.compare import plan
    from driftwise.runs.setup import find_device
    from driftwise.runs.spreadsheet import write_csv
    from driftwise.studies.views import timings as tables

    spec, place = model.spec(), find_device(device)
    chosen_modes = choose_modes((*names(modes), *["fast"] * fast), place)
    runs = plan(Run(model=spec, data=DataSpec(path=data or "")), names(methods or "auto,tent,artta"), settings)
    candidates = tables.TABLE6 if table6 else [Candidate(run.name, run.method, run.settings) for run in runs]
    if untrained:
        classifier = model_to_train(spec.name, None, untrained, preprocessing=spec.preprocessing, pretrained=False)
    else:
        classifier = model.load()
    domain = read(data).for_model(classifier.classes, classifier.num_classes).joined() if data else None

    timings: list[Timing] = []
    rig = Bench(classifier, sample_images(classifier, domain), place, steps)
    for timing in rig.measure(candidates, chosen_modes, [tables.TABLE6_BATCH] if table6 else sizes):
        timings.append(timing)
        print(f"{timing.method}, {timing.mode}, batch {timing.batch_size}: {timing.median_ms:.1f} ms", file=sys.stderr)
        if path:
            write_csv(path, [field.name for field in fields(Timing)], map(astuple, timings))

    machine = (
        torch.cuda.get_device_name(place) if place.type == "cuda" else f"{place}, {torch.get_num_threads()} threads"
    )
    shown = [tables.step_table(timings, machine), *(tables.table6(timings, mode) for mode in chosen_modes if table6)]
    print("\n\n".join(as_text(table, max(shutil.get_terminal_size().columns, 120)) for table in shown))
