"""The report: one HTML file that needs nothing beside it."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from driftwise.data.masks import class_colours
from driftwise.reports import charts
from driftwise.reports.answer import answer, gain_text
from driftwise.reports.recommendation import recommend
from driftwise.reports.summary import LOSS, Summary
from driftwise.runs.results import SAMPLES_FOLDER, RunResult
from driftwise.tasks.detection import MIN_SCORE

_PROTOCOLS = {
    "continual": "continual: one adapter for the whole stream, never reset",
    "reset": "reset: a fresh adapter for each domain",
    "short_term": "short-term: the stream once, between two probes of source images",
    "long_term": "long-term: the stream again and again, with a probe of source images after each epoch",
}


def templates() -> Environment:
    pages = Environment(
        loader=PackageLoader("driftwise.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"gain": gain_text, "data_uri": _data_uri, "grouped": "{:,}".format, "colour": _colour}
    return pages


def render(summary: Summary, unfinished: Sequence[str] = ()) -> str:
    first = summary.frozen.results[0]
    notes = [note for method in summary.methods for result in method.results for note in result.info.get("notes", ())]
    if unfinished:
        notes.insert(0, f"Not finished, and so left out: {', '.join(unfinished)}. Repeat the command to go on.")
    page = templates().get_template("report.html")
    return page.render(
        summary=summary,
        answer=answer(summary),
        recommendation=recommend(summary),
        run=first.run,
        info=first.info,
        seeds=[result.run.seed for result in summary.frozen.results],
        protocol=_PROTOCOLS[first.run.protocol],
        notes=list(dict.fromkeys(notes)),
        loss=LOSS,
        bars=_bar_scale(summary),
        styles=charts.line_styles(summary),
        window=charts.window_of(summary),
        accuracy_chart=charts.accuracy_chart(summary),
        monitor_chart=charts.monitor_chart(summary),
        epochs_chart=charts.epochs_chart(summary),
        samples={} if summary.dense else _samples(first),
        overlays=_overlays(summary) if summary.dense else [],
        class_names=dict(enumerate(first.classes or ())),
        min_score=MIN_SCORE,
    )


def _data_uri(content: bytes, kind: str = "svg+xml") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _colour(label: int) -> str:
    return f"#{class_colours(label).tobytes().hex()}"


def _overlays(summary: Summary) -> list[dict[str, Any]]:
    """For each sample image, its truth and then each method's answer, with the frozen model's first seed."""
    first = summary.frozen.results[0]
    columns = [("Truth", first, "truth"), ("Frozen", first, "file")]
    columns += [
        (method.name, ours, "file") for method in summary.ranked for ours, frozen in method.pairs if frozen is first
    ]
    rows = []
    for sample in first.info["samples"]:
        paths = [(title, result.folder / SAMPLES_FOLDER / Path(sample[key]).name) for title, result, key in columns]
        if pictures := [(title, path.read_bytes()) for title, path in paths if path.is_file()]:
            rows.append({**sample, "pictures": pictures})
    return rows


def _bar_scale(summary: Summary) -> dict[str, float]:
    """Where no gain lies in a bar's cell, and the width of one point, both in percent of the cell."""
    gains = [0.0, *(method.gain.mean for method in summary.adapted)]
    point = 100 / max(max(gains) - min(gains), 5)
    return {"zero": -min(gains) * point, "point": point}


def _samples(result: RunResult) -> dict[str, list[dict[str, Any]]]:
    """By domain. Images that were deleted from the folder, say before sharing it, are left out."""
    by_domain: dict[str, list[dict[str, Any]]] = {}
    for sample in result.info.get("samples", ()):
        path = result.folder / SAMPLES_FOLDER / Path(sample["file"]).name
        if path.is_file():
            name = result.classes[sample["label"]] if result.classes else f"class {sample['label']}"
            by_domain.setdefault(sample["domain"], []).append({**sample, "class": name, "jpeg": path.read_bytes()})
    return by_domain
