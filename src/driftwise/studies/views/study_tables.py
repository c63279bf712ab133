"""The tables of the studies."""

import statistics
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from driftwise.evaluation.metrics import Scores, Spread, spread
from driftwise.reports.summary import MethodSummary
from driftwise.reports.tables import Cell, Table
from driftwise.studies.catalogue import Study
from driftwise.studies.views.stream_results import StreamResults

Rows = dict[str, dict[str, Cell]]
COST_IMAGES = 10_000


def scored(method: MethodSummary, metric: Callable[[Scores], float]) -> Cell:
    """A metric over the seeds, with its gain over the frozen model."""
    gains = (metric(ours.scores) - metric(frozen.scores) for ours, frozen in method.pairs)
    return Cell(spread(metric(result.scores) for result in method.results), gain=statistics.fmean(gains))


def accuracies(streams: Sequence[StreamResults], with_amca: Collection[str] = ()) -> Rows:
    """A column for each stream, and one more for those that `with_amca` names."""
    rows: Rows = {}
    for stream in streams:
        for method in stream.summary.methods:
            row = rows.setdefault(method.name, {})
            row[stream.title] = Cell(method.accuracy, gain=method.gain.mean)
            if stream.name in with_amca:
                row[f"{stream.title} AMCA"] = scored(method, lambda scores: scores.amca)
    return rows


def by_stream(study: Study, streams: Sequence[StreamResults]) -> Rows:
    rows = accuracies(streams, [stream.name for stream in streams if _wants_amca(study, stream)])
    for row in rows.values():
        cells = [row[stream.title] for stream in streams if stream.title in row]
        if study.average and len(cells) == len(streams) > 1:
            mean = statistics.fmean(cell.ours.mean for cell in cells if cell.ours)
            row["Average"] = Cell(Spread(mean), gain=statistics.fmean(cell.gain or 0 for cell in cells))
    return rows


def gains(streams: Sequence[StreamResults]) -> Rows:
    rows: Rows = {}
    for stream in streams:
        for method in stream.summary.adapted:
            rows.setdefault(method.name, {})[stream.title] = Cell(method.gain, gain=method.gain.mean)
    return rows


def by_domain(study: Study, stream: StreamResults) -> Rows:
    rows: Rows = {}
    for method in stream.summary.methods:
        means = {}
        if study.day_and_night and method.day_and_night:
            both = zip(
                ("Mean day", "Mean night"), method.day_and_night, stream.summary.frozen.day_and_night, strict=True
            )
            means = {name: Cell(ours, gain=ours.mean - frozen.mean) for name, ours, frozen in both}
        means["Mean"] = Cell(method.accuracy, gain=method.gain.mean)
        if _wants_amca(study, stream):
            means["AMCA"] = scored(method, lambda scores: scores.amca)
        rows[method.name] = _domains(method, means) | means
    return rows


def short_term(stream: StreamResults) -> Rows:
    rows: Rows = {}
    for method in stream.summary.methods:
        before = {"Source before": scored(method, lambda scores: scores.probe_accuracies[0])}
        after = {
            "Source after": scored(method, lambda scores: scores.probe_accuracies[-1]),
            "Mean": scored(method, lambda scores: scores.column_mean),
            "Forget rate": Cell(method.forget_rate),
        }
        rows[method.name] = before | _domains(method, [*before, *after]) | after
    return rows


def cost(stream: StreamResults) -> Rows:
    def seconds(method: MethodSummary) -> Spread:
        steps = [result.steps for result in method.results]
        return spread(COST_IMAGES * float(each.seconds.sum(dtype=float)) / int(each.images.sum()) for each in steps)

    return {
        method.name: {
            "Time (s)": Cell(seconds(method)),
            "Memory (MB)": Cell(Spread(method.peak_memory_mb), digits=0),
            "Time (× frozen)": Cell(Spread(seconds(method).mean / seconds(stream.summary.frozen).mean)),
        }
        for method in stream.summary.methods
    }


def long_term(stream: StreamResults) -> tuple[Table, Table]:
    """Accuracy on the targets in each epoch, and the forget rate after it."""
    accuracy: Rows = {}
    forgetting: Rows = {}
    for method in stream.summary.methods:
        probes = [result.scores.probe_accuracies for result in method.results]
        for epoch in range(1, stream.first.run.epochs + 1):
            cell = scored(method, lambda scores, epoch=epoch: scores.pooled(epoch=epoch).accuracy)  # type: ignore[misc]
            accuracy.setdefault(method.name, {})[str(epoch)] = cell
            forgetting.setdefault(method.name, {})[str(epoch)] = Cell(spread(each[0] - each[epoch] for each in probes))
    return (
        Table("target accuracy (%) in each epoch", accuracy),
        Table("forget rate after each epoch", forgetting, suffix="-forgetting"),
    )


def over_time(stream: StreamResults, window: int) -> Rows:
    """The accuracy over the latest `window` batches, at up to ten places in the stream."""
    positions = stream.first.steps.positions
    places = np.unique(np.linspace(window - 1, len(positions) - 1, 10).astype(int))
    rows: Rows = {}
    for method in stream.summary.methods:
        steps = [result.steps for result in method.results]
        curves = np.array([np.interp(positions[places], each.positions, each.accuracy(window)) for each in steps])
        rows[method.name] = {
            str(at): Cell(spread(seeds)) for at, seeds in zip(positions[places], curves.T.tolist(), strict=True)
        }
    return rows


def over_setting(study: Study, streams: Sequence[StreamResults]) -> Rows:
    """A row for each stream and method, and a column for each value of the study's setting."""
    return _along(study, streams, lambda _, method: Cell(method.accuracy, gain=method.gain.mean))


def batch_gain(study: Study, streams: Sequence[StreamResults]) -> Rows:
    """The gain averaged over all domains. The held-out source images stand for each domain that they come from."""

    def cell(stream: StreamResults, method: MethodSummary) -> Cell:
        def over_domains(scores: Scores) -> float:
            sources = [scores.probe_accuracies[0]] * max(1, len(stream.stream.spec.source_domains))
            return statistics.fmean([*sources, *(tally.accuracy for tally in scores.domains.values())])

        gain = spread(over_domains(ours.scores) - over_domains(frozen.scores) for ours, frozen in method.pairs)
        return Cell(gain, gain=gain.mean)

    return _along(study, streams, cell)


def _along(
    study: Study, streams: Sequence[StreamResults], cell: Callable[[StreamResults, MethodSummary], Cell]
) -> Rows:
    rows: Rows = {}
    for stream in streams:
        points = [(stream.variants[method.name], method) for method in stream.summary.adapted]
        values = sorted({variant.point[study.axis] for variant, _ in points if study.axis in variant.point})
        for value in values:
            for variant, method in points:
                # A method without the setting is a level line to compare with.
                if variant.point.get(study.axis or "", value) == value:
                    rows.setdefault(f"{variant.family}, {stream.title}", {})[f"{value:g}"] = cell(stream, method)
    return rows


def _domains(method: MethodSummary, taken: Iterable[str]) -> dict[str, Cell]:
    """A domain that is called as another column is keeps its own."""
    return {
        f"{name} (domain)" if name in taken else name: Cell(domain.accuracy, gain=domain.gain)
        for name, domain in method.domains.items()
    }


def _wants_amca(study: Study, stream: StreamResults) -> bool:
    return stream.name in study.amca if stream.stream.is_papers else bool(study.amca)
