"""`driftwise run`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from driftwise.cli.options import DATA, DataOptions, ModelOptions, names, numbers, show_preprocessing
from driftwise.cli.report import show_answer
from driftwise.errors import DriftwiseError
from driftwise.runs.spec import Protocol, Run

if TYPE_CHECKING:
    from driftwise.runs.samples import Progress
    from driftwise.runs.setup import Loader

_METHODS = Group("Methods", sort_key=3)
_STREAM = Group("Stream", sort_key=4)
_RESULTS = Group("Results", sort_key=5)
_SPEED = Group("Execution", sort_key=6)


def run(
    *,
    model: ModelOptions,
    data: DataOptions,
    out: Annotated[Path, Parameter(group=_RESULTS)],
    source: Annotated[str | None, Parameter(group=DATA)] = None,
    source_domains: Annotated[str | None, Parameter(group=DATA)] = None,
    methods: Annotated[tuple[str, ...], Parameter(group=_METHODS, consume_multiple=True, show_default="auto")] = (
        "auto",
    ),
    settings: Annotated[
        tuple[str, ...], Parameter(name="--set", group=_METHODS, consume_multiple=True, show_default=False)
    ] = (),
    guard: Annotated[bool, Parameter(group=_METHODS, show_default=False)] = False,
    features: Annotated[str | None, Parameter(group=_METHODS)] = None,
    corruptions: Annotated[str | None, Parameter(group=_STREAM)] = None,
    order: Annotated[str | None, Parameter(group=_STREAM)] = None,
    limit: Annotated[int | None, Parameter(group=_STREAM)] = None,
    batch_size: Annotated[int | None, Parameter(group=_STREAM)] = None,
    seeds: Annotated[str, Parameter(group=_STREAM, alias="--seed")] = "0",
    protocol: Annotated[Protocol, Parameter(group=_STREAM)] = "continual",
    epochs: Annotated[int | None, Parameter(group=_STREAM)] = None,
    probe: Annotated[str | None, Parameter(group=_STREAM)] = None,
    night: Annotated[str | None, Parameter(group=_RESULTS)] = None,
    keep_probabilities: Annotated[bool, Parameter(group=_RESULTS, show_default=False)] = False,
    no_monitor: Annotated[bool, Parameter(group=_RESULTS, show_default=False)] = False,
    add: Annotated[bool, Parameter(group=_RESULTS, show_default=False)] = False,
    overwrite: Annotated[bool, Parameter(group=_RESULTS, show_default=False)] = False,
    device: Annotated[str, Parameter(group=_SPEED)] = "auto",
    fast: Annotated[bool, Parameter(group=_SPEED, show_default=False)] = False,
    graph: Annotated[bool, Parameter(group=_SPEED, show_default=False)] = False,
) -> None:
    """Compare adaptation methods with the frozen model on labelled images.

    The same command resumes a run that was stopped.

    Args:
        out: The folder for the report, the tables and every prediction.
        source: Labelled images of the kind that the model was trained on, in any form that --data takes. For a
            segmenter or a detector, a folder of images will do.
        source_domains: The domains of --source, or else of --data, that are the source data.
        methods: Names separated by commas, or your own as file.py:Class. The frozen model (source) is always run.
        settings: METHOD.SETTING=VALUE, such as artta.gamma=0.1; without METHOD, for each method that has the setting.
        guard: Roll a method back to its last healthy state when it collapses.
        features: The module whose input is the features, if that is not the last linear layer.
        corruptions: Corrupt the images, one domain for each: all, or names with severities, as in clean,fog,snow:3.
        order: Any of given, shuffled, runs:40, skewed:0.6, gradual, mixed, laps:3 and FILE.npz:ARRAY, joined by commas.
        limit: Use only the first images of each domain, after ordering.
        batch_size: Images in a batch: 10 unless given, or 1 for a segmenter or a detector.
        seeds: Separated by commas. Each gives another order, other corruptions and other random draws.
        protocol: reset starts each domain afresh. short_term and long_term also measure forgetting.
        epochs: Of long_term: 20 unless given.
        probe: Held-out source images, on which forgetting is measured. By default, a tenth of the source data.
        night: The domains of the night mean, separated by commas.
        keep_probabilities: Store every class's probability, and not only the highest.
        no_monitor: Leave out the report's monitor curves, which take one or two more forward passes a batch.
        add: Add these methods or seeds to the result in --out.
        overwrite: Replace the result in --out.
        device: cpu, cuda, cuda:1, ...; auto is CUDA where there is one.
        fast: Trade exactness for speed: bfloat16, channels-last and compilation.
        graph: On CUDA, replay each step as a graph.
    """
    template = Run(
        model=model.spec(),
        data=data.spec(
            source=source,
            source_domains=names(source_domains),
            probe=probe,
            corruptions=corruptions,
            limit=limit,
            night=names(night),
        ),
        order=order,
        protocol=protocol,
        epochs=epochs if epochs is not None else 20 if protocol == "long_term" else 1,
        batch_size=Run.batch_size if batch_size is None else batch_size,
        device=device,
        features=features,
        fast=fast,
        graph=graph,
        guard=guard,
        monitor=not no_monitor,
        keep_probabilities=keep_probabilities,
    )
    if probe and not template.probes:
        raise DriftwiseError("--probe is for measuring forgetting. Add --protocol short_term or long_term.")
    chosen_seeds = numbers("--seeds", seeds, int)
    from driftwise.runs.compare import plan
    from driftwise.runs.setup import Loader

    runs = plan(template, names(",".join(methods)), settings, chosen_seeds)
    loader = Loader()
    if runs:
        first = loader.setup(runs[0])
        show_preprocessing(replace(first.model, preprocessing=first.preprocessing))
        if batch_size is None and first.model.dense:
            runs = [replace(each, batch_size=1) for each in runs]
    try:
        run_and_report(runs, out, overwrite=overwrite, add=add, loader=loader)
    except KeyboardInterrupt:
        print(f"To go on, repeat the command{' without --overwrite' if overwrite else ''}.", file=sys.stderr)
        raise


def run_and_report(
    runs: Iterable[Run], out: Path, *, overwrite: bool = False, add: bool = False, loader: "Loader | None" = None
) -> None:
    """Execute the runs with progress bars, write the report, and print its answer."""
    from driftwise.reports.folder import has_report, write_report
    from driftwise.reports.summary import summarize
    from driftwise.runs.compare import compare

    out = Path(out).expanduser()
    with progress_bars() as progress:
        results = compare(runs, out, overwrite=overwrite, add=add, progress=progress, loader=loader)
    if has_report(out):
        print(f"{out} holds these runs already, and is left as it is. To run them again, pass --overwrite.\n")
        show_answer(summarize(results), out)
    else:
        show_answer(write_report(out), out)


@contextmanager
def progress_bars() -> Iterator["Progress"]:
    """A bar for each title on a terminal, and elsewhere a line when each starts. A total of 0 is unknown."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=console, refresh_per_second=4, disable=not console.is_terminal) as bars:

        def show(title: str, done: int, total: int) -> None:
            if title not in tasks:
                tasks[title] = bars.add_task(title, total=total or None, completed=done)
                if not console.is_terminal:
                    console.print(f"{title}: {total:,} images" if total else title)
            bars.update(tasks[title], completed=done)

        yield show
