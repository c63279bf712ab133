"""The report's charts, as SVG."""

import io
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from numpy.typing import NDArray

from driftwise.reports.summary import MethodSummary, Summary
from driftwise.runs.results import RunResult, Steps

_FROZEN_COLOUR = "#4b5563"
_COLOURS = ("#0b6bcb", "#e07b00", "#0f9670", "#b5419b", "#7a5ad9", "#c43d2f", "#3fb0d9", "#8f8a12")
_LINES = ("solid", "dashed", "dotted")
_MOST_POINTS = 500
_MOST_NAMED_BORDERS = 32
_MOST_BORDERS = 120
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "driftwise",
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "axes.edgecolor": "#c9ced6",
    "axes.labelcolor": "#4b5563",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
    "figure.constrained_layout.use": True,
}


def line_styles(summary: Summary) -> dict[str, tuple[str, str]]:
    """Each method's colour and kind of line."""
    styles = itertools.cycle((colour, line) for line in _LINES for colour in _COLOURS)
    return {summary.frozen.name: (_FROZEN_COLOUR, "dashed")} | {method.name: next(styles) for method in summary.adapted}


def window_of(summary: Summary) -> int:
    """In batches: a fiftieth of the stream, or 100 images if that is more and fits into a domain twice."""
    result = summary.frozen.results[0]
    steps = len(result.steps.images)
    if result.dense:  # Its windows do not overlap, and each is scored as a whole.
        return max(1, steps // 40, min(10 // result.run.batch_size, steps // len(result.steps.borders) // 2))
    return max(1, steps // 50, min(100 // result.run.batch_size, steps // len(result.steps.borders) // 2))


def accuracy_chart(summary: Summary) -> bytes:
    window = window_of(summary)
    with figure_of(1, 3.9) as (figure, (axes,)):
        if summary.dense:
            _stretches(axes, summary, window)
        else:
            curves(axes, summary, summary.methods, lambda steps: steps.accuracy(window), window)
        axes.set_ylabel(f"{summary.metric_title} (%)")
        axes.set_ylim(max(axes.get_ylim()[0], -1), min(axes.get_ylim()[1], 101))
        mark_stream([axes], summary)
        return as_svg(figure)


def monitor_chart(summary: Summary) -> bytes | None:
    monitored = [method for method in summary.methods if all(result.steps.health for result in method.results)]
    if not monitored:
        return None
    with figure_of(3, 5.6) as (figure, panels):
        for axes, name in zip(panels, ("drift", "strength", "collapse"), strict=True):
            # Drift belongs to the input, so one curve shows it.
            methods = monitored[:1] if name == "drift" else [each for each in monitored if each is not summary.frozen]
            curves(axes, summary, methods, lambda steps, name=name: steps.health[name])  # type: ignore[misc]
            axes.set_ylabel(name.capitalize())
            top = max(axes.get_ylim()[1], {"drift": 0.05, "strength": 0.2, "collapse": 0.2}[name])
            axes.set_ylim(-0.03 * top, top)
        styles = line_styles(summary)
        for method in monitored:
            steps = method.results[0].steps
            rolled_back = steps.positions[np.diff(steps.health["rollbacks"], prepend=0) > 0][:_MOST_POINTS]
            height = np.full(len(rolled_back), 0.94 * panels[2].get_ylim()[1])
            panels[2].plot(rolled_back, height, "v", color=styles[method.name][0], markersize=5)
        mark_stream(panels, summary)
        return as_svg(figure)


def epochs_chart(summary: Summary) -> bytes | None:
    epochs = np.arange(summary.frozen.results[0].run.epochs + 1)
    if len(epochs) < 3:
        return None
    with figure_of(2, 4.8) as (figure, (targets, source)):
        for method, (colour, line) in zip(summary.methods, line_styles(summary).values(), strict=True):
            by_seed = [[each.scores.pooled(epoch=epoch).accuracy for epoch in epochs[1:]] for each in method.results]
            style: dict[str, Any] = {"color": colour, "linestyle": line, "marker": "o" if len(epochs) < 40 else ""}
            targets.plot(epochs[1:], np.mean(by_seed, 0), markersize=3, **style)
            source.plot(epochs, [probe.mean for probe in method.probes], markersize=3, **style)
        targets.set_ylabel(f"Target {summary.metric} (%)")
        source.set(ylabel=f"Source {summary.metric} (%)", xlabel="Epoch")
        source.xaxis.set_major_locator(MaxNLocator(integer=True))
        return as_svg(figure)


@contextmanager
def figure_of(rows: int, height: float) -> Iterator[tuple[Figure, list[Axes]]]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(10.4, height))
        panels = list(figure.subplots(rows, sharex=True, squeeze=False)[:, 0])
        for axes in panels:
            axes.grid(axis="y", color="#e8ebef", linewidth=0.8)
        yield figure, panels


def curves(
    axes: Axes, summary: Summary, methods: Sequence[MethodSummary], values: Callable[[Steps], NDArray], window: int = 1
) -> None:
    """One curve for each method: the mean of its seeds. Each full window is drawn at its middle, over its domain."""
    styles, edges = line_styles(summary), np.append(0, summary.frozen.results[0].steps.positions)
    ends = np.linspace(window, len(edges) - 1, min(len(edges) - window, _MOST_POINTS)).astype(int)
    grid, middles = edges[ends], (edges[ends - window] + edges[ends]) / 2
    for method in methods:
        curve = np.mean([np.interp(grid, each.steps.positions, values(each.steps)) for each in method.results], 0)
        colour, line = styles[method.name]
        axes.plot(middles, curve, color=colour, linestyle=line, linewidth=1.6, marker="o" if len(grid) < 4 else "")


def _stretches(axes: Axes, summary: Summary, window: int) -> None:
    """mIoU and mAP are no means over images, so each domain is cut into stretches of about `window` batches."""
    steps = summary.frozen.results[0].steps
    images = window * summary.frozen.results[0].run.batch_size
    borders = [*(start for start, _ in steps.borders), summary.images]
    if len(borders) > _MOST_BORDERS:
        borders = [0, summary.images]
    cuts = [np.linspace(a, b, max(round((b - a) / images), 1) + 1).round() for a, b in itertools.pairwise(borders)]
    edges = np.unique(np.concatenate(cuts))

    def scores(result: RunResult) -> list[float]:
        seen = itertools.count()
        tallies = result.tallies(lambda row: None if row["probe"] else int(np.searchsorted(edges, next(seen), "right")))
        return [tally.accuracy if tally.true else np.nan for tally in tallies.values()]

    for method, (colour, line) in zip(summary.methods, line_styles(summary).values(), strict=True):
        curve = np.mean([scores(result) for result in method.results], 0)
        axes.plot((edges[:-1] + edges[1:]) / 2, curve, "o", color=colour, linestyle=line, linewidth=1.6, markersize=3)


def mark_stream(panels: Sequence[Axes], summary: Summary) -> None:
    """Shade every other domain, and name the domains above the first panel."""
    borders = summary.frozen.results[0].steps.borders
    edges = [*(start for start, _ in borders), summary.images]
    panels[-1].set(xlim=(0, summary.images), xlabel="Images seen")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 2.5, 5, 10]))
    panels[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if len(borders) <= _MOST_BORDERS:
        for axes, (start, end) in itertools.product(panels, list(itertools.pairwise(edges))[1::2]):
            axes.axvspan(start, end, color="#64748b", alpha=0.09, linewidth=0)
    if len(borders) <= _MOST_NAMED_BORDERS:
        names = [shortened(name) for _, name in borders]
        widths = np.diff(edges) / summary.images
        slanted = any(len(name) > 125 * width for name, width in zip(names, widths, strict=True))
        top = panels[0].secondary_xaxis("top")
        slant: dict[str, Any] = {"rotation": 35, "ha": "left", "rotation_mode": "anchor"} if slanted else {}
        top.set_xticks([(start + end) / 2 for start, end in itertools.pairwise(edges)], names, **slant)
        top.tick_params(length=0)
        top.spines["top"].set_visible(False)


def shortened(name: str) -> str:
    # XML cannot hold control characters.
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= 24 else f"{name[:11]}…{name[-12:]}"


def as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
