"""A study's tables and figures, with the published figures beside ours."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from matplotlib.figure import Figure

from driftwise.data import read
from driftwise.errors import DriftwiseWarning
from driftwise.evaluation.metrics import Spread
from driftwise.reports.tables import Cell, Table, write_table
from driftwise.studies.catalogue import Study, paper_streams
from driftwise.studies.planning import Plan
from driftwise.studies.study_streams import StudyStream
from driftwise.studies.views import figures as figures
from driftwise.studies.views import image_studies as images
from driftwise.studies.views import study_tables as views
from driftwise.studies.views.stream_results import StreamResults, by_stream, failures, remarks_of_runs, unlike_protocols
from driftwise.studies.views.sweep_tables import write_runs
from driftwise.sweeps.runner import Outcome

_OF_ALL_STREAMS = ("by_stream", "gains", "over_setting", "batch_gain")
_GAIN = "Gain over the frozen model (points)"


@dataclass
class Exhibit:
    """What one view gives. Its figure is drawn from its tables, so their files hold the figure's values."""

    tables: list[Table] = field(default_factory=list)
    figure: Figure | None = None


def write_study(plan: Plan, outcomes: Sequence[Outcome], stem: Path) -> tuple[list[Table], list[Path]]:
    """Write the study's files, whose names begin with `stem`. Returns the tables to show, and the files."""
    study, tables = plan.study, []
    paths = [write_runs(outcomes, Path(f"{stem}-runs.csv"))] if outcomes else []
    with figures.figure_style():
        exhibits = list(_of_runs(plan, outcomes) if study.methods else _of_data(plan))
        for number, (streams, exhibit) in enumerate(exhibits, 1):
            own_stem = Path(f"{stem}-{number}") if len(exhibits) > 1 else stem
            title = f"{study.name}: {study.title} ({', '.join(stream.title for stream in streams.values())})"
            for table in exhibit.tables:
                table.title = f"{title}: {table.title}" if table.title else title
                _add_published(table, study, streams)
                paths += write_table(table, own_stem)
            tables += exhibit.tables
            if exhibit.figure:
                caution = "\nSee the warnings in this figure's table." * any(each.warnings for each in exhibit.tables)
                exhibit.figure.suptitle(title + caution, fontsize=10, wrap=True)
                paths += figures.write_figure(exhibit.figure, own_stem)
    if study.published() and not any(
        stream.is_papers for name, stream in plan.streams.items() if name in study.streams
    ):
        tables.append(published_table(study))
        tables[-1].warnings.append("Ours are from other data, so compare the trends and not the figures.")
        paths += write_table(tables[-1], stem)
    return tables, paths


def published_table(study: Study) -> Table:
    """The paper's table by itself."""
    rows = {
        label: {name: Cell(value, digits=_digits(value, name)) for name, value in row.items()}
        for label, row in study.published().items()
    }
    on = ", ".join(paper_streams()[name].title for name in study.streams)
    corner = "Method" if study.methods else "Domain"
    return Table(
        f"{study.name} as published: {study.title} ({on})", rows, corner, list(study.notes), suffix="-published"
    )


def _digits(value: Spread, column: str) -> int:
    return 0 if column in ("Images", "Memory (MB)") else 2 if value.deviation else 1


def _add_published(table: Table, study: Study, streams: dict[str, StudyStream]) -> None:
    papers = {name: stream for name, stream in streams.items() if stream.is_papers and name in study.streams}
    for stream in papers.values():
        if stream.departures:
            table.warnings.append(f"{stream.title} is not run as in the paper: {'; '.join(stream.departures)}.")
    if not papers:
        return
    table.notes += study.notes
    titles = {name for stream in papers.values() for name in (stream.title, f"{stream.title} AMCA")}
    titles |= {"Average"} if papers.keys() == streams.keys() == set(study.streams) else set()
    for label, published in study.published().items():
        row = table.rows.get(label, {})
        for column in published.keys() & row.keys():
            if study.view != "by_stream" or column in titles:
                row[column] = replace(row[column], published=published[column])


def _of_runs(plan: Plan, outcomes: Sequence[Outcome]) -> Iterator[tuple[dict[str, StudyStream], Exhibit]]:
    study, results = plan.study, by_stream(plan.streams, outcomes)
    for group in [results] if results and study.view in _OF_ALL_STREAMS else [[stream] for stream in results]:
        exhibit = _exhibit(study, group)
        for table in exhibit.tables:
            table.warnings += [*unlike_protocols(group, study.axis), *failures(outcomes)]
            for stream in group:
                remarks = remarks_of_runs(stream)
                # Beside published figures, a part of a benchmark or a method without its source data misleads.
                (table.warnings if stream.stream.is_papers else table.notes).extend(remarks)
                table.notes.append(stream.protocol(study.axis))
                if any("stages" in variant.settings for variant in stream.variants.values()):
                    table.notes.append(f"{stream.title}: the stages are {'; '.join(stream.stream.spec.stages)}.")
        yield {stream.name: stream.stream for stream in group}, exhibit


def _exhibit(study: Study, streams: Sequence[StreamResults]) -> Exhibit:
    stream = streams[0]
    match study.view:
        case "by_stream":
            return Exhibit([Table("", views.by_stream(study, streams))])
        case "by_domain":
            return Exhibit([Table("", views.by_domain(study, stream))])
        case "short_term":
            return Exhibit([Table("", views.short_term(stream))])
        case "cost":
            results = [result for method in stream.summary.methods for result in method.results]
            machines = {"{device}, {threads} thread(s)".format(**result.info["machine"]) for result in results}
            table = Table("", views.cost(stream))
            note = f"Measured on {' and on '.join(sorted(machines))}. On a CPU, memory is the whole process's."
            (table.warnings if len(machines) > 1 else table.notes).append(note)
            return Exhibit([table])
        case "gains":
            table = Table("", views.gains(streams))
            return Exhibit([table], figures.bars(table, _GAIN))
        case "over_setting":
            table = Table("", views.over_setting(study, streams), str(study.axis))
            return Exhibit([table], figures.lines([(table, "Accuracy (%)")], str(study.axis), logarithmic=True))
        case "batch_gain":
            table = Table("", views.batch_gain(study, streams), "Batch size")
            return Exhibit([table], figures.lines([(table, _GAIN)], "Batch size", logarithmic=True))
        case "long_term":
            accuracy, forgetting = views.long_term(stream)
            panels = [(accuracy, "Target accuracy (%)"), (forgetting, "Forget rate (points)")]
            return Exhibit([accuracy, forgetting], figures.lines(panels, "Epoch", logarithmic=False))
        case "over_time":
            window = min(study.window, max(1, len(stream.first.steps.images) // 2))
            note = f"Each value is the accuracy over the {window} batches up to that number of images."
            table = Table("", views.over_time(stream, window), notes=[note])
            if window < study.window:
                table.notes.append(f"The stream is too short for a window of {study.window}.")
            return Exhibit([table], figures.over_time(stream.summary, window))
        case "image_grid":
            figure, rows = images.image_grid(stream)
            return Exhibit([Table("confidence (%) in the true class", rows)], figure)
    raise AssertionError(study.view)


def _of_data(plan: Plan) -> Iterator[tuple[dict[str, StudyStream], Exhibit]]:
    for name, stream in plan.streams.items():
        spec = stream.spec
        data = read(spec.data, domains=spec.domains, source_domains=spec.source_domains, **spec.options)
        data = data.corrupted(spec.corruptions, spec.seeds[0]) if spec.corruptions else data
        if plan.study.view == "samples":
            exhibit = Exhibit([], images.samples(data))
            for note in data.notes:
                warnings.warn(note, DriftwiseWarning, stacklevel=2)
        elif plan.study.view == "domain_counts":
            exhibit = Exhibit([Table("", images.domain_counts(data), "Domain", warnings=list(data.notes))])
        else:
            table = Table("", images.class_counts(data), "Domain", warnings=list(data.notes))
            exhibit = Exhibit([table], figures.bars(table, "Images"))
        yield {name: stream}, exhibit
