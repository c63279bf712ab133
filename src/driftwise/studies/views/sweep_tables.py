"""A sweep's results as tables."""

from collections.abc import Sequence
from pathlib import Path

from driftwise.evaluation.metrics import spread
from driftwise.reports.tables import Cell, Table, write_table
from driftwise.runs.spreadsheet import write_csv
from driftwise.studies.study_streams import StudyStream
from driftwise.studies.views.stream_results import by_stream, failures, remarks_of_runs, unlike_protocols
from driftwise.studies.views.study_tables import Rows, accuracies
from driftwise.sweeps.runner import Outcome
from driftwise.sweeps.sweep import Sweep
from driftwise.sweeps.sweeping import SweepResult

_FIGURES = ("images", "accuracy", "amca", "calibration_error", "forget_rate", "step_ms", "peak_memory_mb")


def write_sweep(sweep: Sweep, result: SweepResult, out: Path) -> tuple[list[Table], list[Path]]:
    """Write results.csv, .md and .tex, the same for the tuning, and runs.csv. Returns the tables and the files."""
    streams = by_stream({name: StudyStream(name, spec) for name, spec in sweep.streams.items()}, result.outcomes)
    table = Table("Accuracy (%)", accuracies(streams))
    table.warnings = [*unlike_protocols(streams), *result.warnings, *failures([*result.tries, *result.outcomes])]
    table.notes = [note for stream in streams for note in (stream.protocol(), *remarks_of_runs(stream))]
    tables = {"results": table}
    if sweep.tuning:
        table.notes.insert(0, f"Settings from grids were chosen on {', '.join(sweep.tuning.streams)}.")
        metric = sweep.tuning.metric
        tables = {"tuning": Table(f"Tuning: {metric} (%)", _tries(result.tries, metric))} | tables
    paths = [path for name, each in tables.items() for path in write_table(each, out / name)]
    return list(tables.values()), [*paths, write_runs([*result.tries, *result.outcomes], out / "runs.csv")]


def write_runs(outcomes: Sequence[Outcome], path: Path) -> Path:
    """A row for each run, with its figures or its error."""
    rows = []
    for outcome in outcomes:
        job = outcome.job
        figures: list[float | None] = [None] * len(_FIGURES)
        if result := outcome.result:
            scores = result.scores
            of_classifiers = (None, None) if scores.dense else (scores.amca, scores.calibration_error)
            exact = [scores.pooled().images, scores.accuracy, *of_classifiers, scores.forget_rate]
            figures = [each and round(each, 4) for each in (*exact, result.step_ms, result.peak_memory_mb)]
        described = [job.stream, job.variant.label, job.run.name, job.run.seed, job.run.protocol, job.run.batch_size]
        rows.append([*described, *figures, job.folder.as_posix(), outcome.error])
    write_csv(path, ["stream", "label", "method", "seed", "protocol", "batch_size", *_FIGURES, "folder", "error"], rows)
    return path


def _tries(outcomes: Sequence[Outcome], metric: str) -> Rows:
    values: dict[str, dict[str, list[float]]] = {}
    for outcome in outcomes:
        if outcome.result:
            row = values.setdefault(outcome.job.variant.label, {})
            row.setdefault(outcome.job.stream, []).append(getattr(outcome.result.scores, metric))
    return {label: {stream: Cell(spread(each)) for stream, each in row.items()} for label, row in values.items()}
