"""A table of results, and its forms as terminal text, Markdown, LaTeX and CSV. In each, names stay text."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from driftwise.core.files import atomic_write
from driftwise.evaluation.metrics import Spread
from driftwise.reports.summary import LOSS
from driftwise.runs.spreadsheet import write_csv

_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX = {
    **{special: f"\\{special}" for special in "&%$#_{}"},
    # After a row's end, [ and * would be read as arguments of \\.
    **{special: f"{{{special}}}" for special in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "↓": r"$\downarrow$",
}


@dataclass(frozen=True)
class Cell:
    """Our figure and the paper's. `gain` is over the frozen model, where that applies."""

    ours: Spread | None = None
    published: Spread | None = None
    gain: float | None = None
    digits: int = 1

    @property
    def hurts(self) -> bool:
        return self.gain is not None and round(self.gain, 6) < -LOSS

    def __str__(self) -> str:
        ours = "-" if self.ours is None else f"{self.ours:z,.{self.digits}f}{' ↓' * self.hurts}"
        return ours if self.published is None else f"{ours} ({self.published.mean:,.{self.digits}f})"


@dataclass
class Table:
    title: str
    rows: dict[str, dict[str, Cell]]
    corner: str = "Method"
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    suffix: str = ""
    """Tells apart the files of one study's tables."""

    @property
    def columns(self) -> list[str]:
        fullest_first = sorted(self.rows.values(), key=len, reverse=True)
        return list(dict.fromkeys(column for row in fullest_first for column in row))

    def grid(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The header and the rows, as text."""
        columns = self.columns
        rows = [[label, *(str(row.get(column, Cell())) for column in columns)] for label, row in self.rows.items()]
        return [[escape(_one_line(text)) for text in row] for row in [[self.corner, *columns], *rows]]

    def remarks(self) -> list[str]:
        """The warnings, the key to the marks, and the notes."""
        cells = [cell for row in self.rows.values() for cell in row.values()]
        key = {
            "± is the deviation over seeds.": any(cell.ours and cell.ours.deviation is not None for cell in cells),
            f"↓ is more than {LOSS} below the frozen model.": any(cell.hurts for cell in cells),
            "Published figures are in brackets.": any(cell.published for cell in cells),
        }
        marks = " ".join(text for text, used in key.items() if used)
        lines = [*(f"Warning: {warning}" for warning in self.warnings), marks, *self.notes]
        return [_one_line(line) for line in lines if line]


def as_text(table: Table, width: int) -> str:
    """For a terminal. Columns that do not fit in `width` continue below."""
    labels, *columns = (
        [text.ljust(max(map(len, column))) for text in column] for column in zip(*table.grid(), strict=True)
    )
    blocks = [labels]
    for column in columns:
        if blocks[-1] is not labels and len(blocks[-1][0]) + 3 + len(column[0]) > width:
            blocks.append(labels)
        blocks[-1] = [f"{line}   {text}" for line, text in zip(blocks[-1], column, strict=True)]
    body = ["\n".join(map(str.rstrip, [head, "-" * len(head), *rows])) for head, *rows in blocks]
    remarks = "\n".join(textwrap.fill(line, width, subsequent_indent="  ") for line in table.remarks())
    return "\n\n".join(filter(None, [_one_line(table.title), *body, remarks]))


def as_markdown(table: Table) -> str:
    header, *rows = table.grid(markdown_text)
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---", *["---:"] * (len(header) - 1)], *rows]]
    title = f"**{markdown_text(_one_line(table.title))}**"
    return "\n\n".join([title, "\n".join(lines), *map(markdown_text, table.remarks())]) + "\n"


def as_latex(table: Table) -> str:
    """A `table` that needs no package."""
    header, *rows = (" & ".join(row) + r" \\" for row in table.grid(latex_text))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex_text(_one_line(table.title))}}}",
        rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}",
        *(r"\hline", header, r"\hline", *rows, r"\hline"),
        r"\end{tabular}",
        *(rf"\par{{\footnotesize {latex_text(line)}\par}}" for line in table.remarks()),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def markdown_text(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)


def latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))


def write_table(table: Table, stem: Path) -> list[Path]:
    """Write `stem` with the endings .csv, .md and .tex."""
    paths = [Path(f"{stem}{table.suffix}.{ending}") for ending in ("csv", "md", "tex")]
    _write_numbers(table, paths[0])
    for path, text in zip(paths[1:], (as_markdown(table), as_latex(table)), strict=True):
        with atomic_write(path) as temporary:
            temporary.write_text(text, encoding="utf-8")
    return paths


def _write_numbers(table: Table, path: Path) -> None:
    """One number a cell: deviations and published figures have columns of their own, where there are any."""
    parts: dict[str, Callable[[Cell], float | None]] = {
        "": lambda cell: cell.ours and cell.ours.mean,
        " deviation": lambda cell: cell.ours and cell.ours.deviation,
        " published": lambda cell: cell.published and cell.published.mean,
        " published deviation": lambda cell: cell.published and cell.published.deviation,
    }
    columns: list[list[object]] = [[table.corner, *table.rows]]
    for name in table.columns:
        for suffix, part in parts.items():
            numbers = [part(row.get(name, Cell())) for row in table.rows.values()]
            if not suffix or any(number is not None for number in numbers):
                columns.append([name + suffix, *(number and round(number, 4) for number in numbers)])
    if table.warnings:
        columns.append(["Warning", *[" ".join(table.warnings)] * len(table.rows)])
    header, *rows = zip(*columns, strict=True)
    write_csv(path, header, rows)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
