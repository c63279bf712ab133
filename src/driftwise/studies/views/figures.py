"""The studies' plots. Each is drawn from a table, except accuracy over time."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from driftwise.core.files import atomic_write
from driftwise.reports.charts import STYLE, curves, mark_stream, shortened
from driftwise.reports.summary import Summary
from driftwise.reports.tables import Table

_COLOURS = matplotlib.color_sequences["tab10"]
_LEGEND: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}


@contextmanager
def figure_style() -> Iterator[None]:
    """Figures must be both drawn and saved inside this, which keeps a name with $ from being read as a formula."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def write_figure(figure: Figure, stem: Path) -> list[Path]:
    paths = [Path(f"{stem}.{ending}") for ending in ("png", "pdf")]
    for path in paths:
        with atomic_write(path) as temporary:
            figure.savefig(temporary, format=path.suffix[1:], dpi=120)
    return paths


def bars(table: Table, label: str) -> Figure:
    """A group for each column, with a bar for each row."""
    figure = Figure(figsize=(max(7, min(20, 3 + 0.22 * len(table.columns) * (len(table.rows) + 1))), 4))
    axes = figure.subplots()
    width = 0.8 / max(1, len(table.rows))
    for place, (name, colour) in enumerate(zip(table.rows, itertools.cycle(_COLOURS), strict=False)):
        means, deviations = _series(table, name)
        positions = np.arange(len(means)) - 0.4 + (place + 0.5) * width
        axes.bar(positions, means, width, yerr=deviations, color=colour, hatch="//" * (place // len(_COLOURS)))
    axes.axhline(0, color="black", linewidth=0.8)
    if len(table.columns) <= 130:
        slant: dict[str, Any] = {"rotation": 90, "fontsize": 7} if len(table.columns) > 10 else {}
        axes.set_xticks(range(len(table.columns)), list(map(shortened, table.columns)), **slant)
    axes.set_ylabel(label)
    _legend(axes, [each for each in axes.containers if hasattr(each, "patches")], list(table.rows))
    return figure


def lines(panels: Sequence[tuple[Table, str]], across: str, logarithmic: bool) -> Figure:
    """A panel for each table and its label, with a line for each row. The columns' names are numbers."""
    figure = Figure(figsize=(9, 1.4 + 2.6 * len(panels)))
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (table, label) in zip(column, panels, strict=True):
        steps = [float(name) for name in table.columns]
        styles = itertools.cycle(itertools.product(("-", "--", ":"), _COLOURS))
        for name, (line, colour) in zip(table.rows, styles, strict=False):
            means, deviations = _series(table, name)
            axes.errorbar(steps, means, deviations, color=colour, linestyle=line, marker="o", markersize=3)
        if logarithmic and min(steps, default=0) > 0:
            axes.set_xscale("log")
            axes.set_xticks(steps, table.columns)
            axes.minorticks_off()
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylabel(label)
        axes.grid(axis="y", alpha=0.3)
    column[-1].set_xlabel(across)
    _legend(column[0], column[0].containers, list(panels[0][0].rows))
    return figure


def over_time(summary: Summary, window: int) -> Figure:
    figure = Figure(figsize=(12, 4.5))
    axes = figure.subplots()
    curves(axes, summary, summary.methods, lambda steps: steps.accuracy(window), window=window)
    _legend(axes, axes.lines, [method.name for method in summary.methods])
    axes.set_ylabel(f"Accuracy (%) over {window} batches")
    mark_stream([axes], summary)
    return figure


def _series(table: Table, row: str) -> tuple[list[float], list[float]]:
    values = [cell.ours if (cell := table.rows[row].get(column)) else None for column in table.columns]
    return [each.mean if each else np.nan for each in values], [(each and each.deviation) or 0 for each in values]


def _legend(axes: Axes, handles: Sequence, names: Sequence[str]) -> None:
    if names:
        axes.legend(list(handles), names, **_LEGEND)
