"""`driftwise report`."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from driftwise.reports.summary import Summary


def report(folder: Path) -> None:
    """Write the report of a result folder again, from its stored predictions.

    Args:
        folder: What `driftwise run` was given as --out.
    """
    from driftwise.reports.folder import write_report

    folder = folder.expanduser()
    show_answer(write_report(folder), folder)


def show_answer(summary: "Summary", folder: Path) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from driftwise.reports.answer import answer, gain_text, losses_text
    from driftwise.runs.derived_files import REPORT_FILE

    forgets = summary.frozen.forget_rate is not None
    several = len(summary.frozen.domains) > 1
    figures = (f"{summary.metric_title} %", "Gain", *(["Forgets"] if forgets else []), "Time")
    columns = [Column(title, justify="right", no_wrap=True) for title in figures]
    table = Table(Column("Method", overflow="fold"), *columns, *(["Loses on"] if several else []), box=box.SIMPLE_HEAD)
    for method in summary.methods:
        table.add_row(
            method.name,
            f"{method.accuracy}",
            "" if method is summary.frozen else gain_text(method.gain.mean),
            *([f"{method.forget_rate}"] if forgets else []),
            f"{method.cost:.1f}x",
            *([losses_text(method)] if several else []),
        )
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    headline, *details = answer(summary)
    console.print(headline, style="bold")
    console.print(" ".join(details))
    console.print(f"\nReport: {folder / REPORT_FILE}", soft_wrap=True)
