"""The files that a result folder derives from its stored predictions."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from driftwise.core.files import atomic_write
from driftwise.reports.page import render
from driftwise.reports.summary import Summary, summarize
from driftwise.runs.derived_files import (
    DERIVED_FILES,
    OVERALL_FILE,
    REPORT_FILE,
    SUMMARY_FILE,
    check_replaceable,
    header,
)
from driftwise.runs.results import (
    PROTOCOL_FILE,
    read_json,
    read_results,
)
from driftwise.runs.spreadsheet import storable, write_csv


def write_report(folder: str | os.PathLike[str]) -> Summary:
    """Write report.html, summary.csv and overall.csv for the finished runs in `folder`, but over no user's file."""
    folder = Path(folder)
    summary = summarize(read_results(folder))
    check_replaceable(folder)
    finished = {result.folder.name for method in summary.methods for result in method.results}
    planned = read_json(folder / PROTOCOL_FILE, "runs")["runs"] if (folder / PROTOCOL_FILE).is_file() else {}
    page = render(summary, unfinished=[key for key in planned if key not in finished])
    for name, rows in ((SUMMARY_FILE, _summary_rows), (OVERALL_FILE, _overall_rows)):
        write_csv(folder / name, header(name, summary.task), rows(summary))
    with atomic_write(folder / REPORT_FILE) as temporary:
        temporary.write_text(storable(page), encoding="utf-8")
    return summary


def has_report(folder: Path) -> bool:
    return all((folder / name).is_file() for name in DERIVED_FILES)


def _summary_rows(summary: Summary) -> Iterator[Sequence[object]]:
    for method in summary.methods:
        for result, frozen in method.pairs:
            for column, tally in result.scores.columns.items():
                gain = tally.accuracy - frozen.scores.columns[column].accuracy
                others = (
                    tally.measures.values() if result.dense else (tally.mean_class_accuracy, tally.calibration_error)
                )
                figures = _rounded(tally.accuracy, gain, *others)
                yield method.name, result.run.seed, column.domain, tally.images, *figures, column.epoch, column.probe


def _overall_rows(summary: Summary) -> Iterator[Sequence[object]]:
    for method in summary.methods:
        for result, frozen in method.pairs:
            scores = result.scores
            figures = _rounded(
                scores.accuracy,
                scores.accuracy - frozen.scores.accuracy,
                *(scores.pooled().measures.values() if result.dense else (scores.amca, scores.calibration_error)),
                *(scores.day_and_night() or (None, None)),
                scores.column_mean,
                scores.forget_rate,
                result.step_ms,
                result.peak_memory_mb,
            )
            yield method.name, result.run.seed, scores.pooled().images, *figures


def _rounded(*figures: float | None) -> list[float | None]:
    # Adding zero turns -0.0 into 0.0.
    return [None if figure is None else round(figure, 4) + 0.0 for figure in figures]
