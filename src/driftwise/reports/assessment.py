"""The page of an assessment: one HTML file that needs nothing beside it."""

from pathlib import Path
from typing import Any

import numpy as np

from driftwise.core.files import atomic_write
from driftwise.deploy.assess.folder import PAGE_FILE, PICTURES_FOLDER, SHEET_FILE, Record, picture_name
from driftwise.deploy.assess.result import Assessment
from driftwise.reports import charts
from driftwise.reports.page import templates

_MOST_EXAMPLES = 60
_COLOURS = {"frozen": "#4b5563", "adapted": "#0b6bcb", "disagreement": "#e07b00"}


def write_page(folder: Path, record: Record) -> Path:
    result = record.assessment
    page = (
        templates()
        .get_template("assessment.html")
        .render(
            record=record,
            result=result,
            sheet=SHEET_FILE,
            colours=_COLOURS,
            chart=_chart(result) if len(result.over_time) > 1 else None,
            examples=_examples(folder, record),
            overlay=[path.read_bytes() for path in sorted((folder / PICTURES_FOLDER).glob("000-*.jpg"))],
        )
    )
    with atomic_write(folder / PAGE_FILE) as temporary:
        temporary.write_text(page, encoding="utf-8")
    return folder / PAGE_FILE


def _examples(folder: Path, record: Record) -> list[dict[str, Any]]:
    """Pictures that were deleted from the folder, say before sharing it, are left out."""
    shown = []
    for number, example in enumerate(record.assessment.examples[:_MOST_EXAMPLES], 1):
        paths = {side: folder / picture_name(number, side and f"-{side}") for side in ("", "frozen", "adapted")}
        if example.differs and (
            pictures := {side: path.read_bytes() for side, path in paths.items() if path.is_file()}
        ):
            answers = [record.class_names[each] for each in (example.frozen, example.adapted) if each is not None]
            shown.append({"number": number, "item": example.item, "pictures": pictures, "answers": answers})
    return shown


def _chart(result: Assessment) -> bytes:
    parts, estimated = result.over_time, result.over_time[0].frozen_accuracy is not None
    edges = np.cumsum([0, *(part.images for part in parts)])
    middles = (edges[:-1] + edges[1:]) / 2
    with charts.figure_of(1 + estimated, 4.6 if estimated else 2.8) as (figure, panels):
        if estimated:
            for side, line in (("frozen", "dashed"), ("adapted", "solid")):
                values = [getattr(part, f"{side}_accuracy") for part in parts]
                panels[0].plot(middles, values, color=_COLOURS[side], linestyle=line, marker="o", markersize=3)
            panels[0].set(ylabel="Estimated accuracy (%)", ylim=(0, 102))
        shares = [part.disagreement for part in parts]
        panels[-1].plot(middles, shares, color=_COLOURS["disagreement"], marker="o", markersize=3)
        panels[-1].set(ylabel="Disagreement (%)", xlabel="Images seen", xlim=(0, edges[-1]))
        panels[-1].set_ylim(0, max(1.1 * max(shares), 10))
        return charts.as_svg(figure)
