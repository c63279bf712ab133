import html
import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from small_runs import command, read_csv, write_data

from driftwise.cli import main
from driftwise.reports.recommendation import recommend
from driftwise.reports.summary import summarize
from driftwise.runs.results import read_results

STORED = read_results(Path(__file__).with_name("result-format-1"))[0]


def scoring(method, right, images=10_000):
    """A run that is right on its first images, and wrong on the rest."""
    return SimpleNamespace(
        run=replace(STORED.run, method=method),
        info=STORED.info,
        dense=False,
        folder=STORED.folder.with_name(method),
        scores=SimpleNamespace(accuracy=right, domains={}),
        steps=SimpleNamespace(borders=[(0, "all")]),
        correct=lambda: np.arange(images) < right * images / 100,
    )


@pytest.mark.parametrize(
    ("scores", "images", "expected"),
    [
        ({"auto": 70, "tent": 60}, 10_000, "auto"),
        ({"auto": 70, "tent": 70.8}, 10_000, "auto"),  # beyond the margin, but a small lead
        ({"auto": 70, "tent": 72}, 100, "auto"),  # a larger lead, but within the margin
        ({"auto": 70, "tent": 72, "bn1": 75}, 10_000, "bn1"),
        ({"auto": 50, "tent": 40}, 10_000, "auto"),
        ({"auto": 45, "tent": 50}, 10_000, None),
        ({"auto": 45, "tent": 55}, 10_000, "tent"),
        ({"tent": 55}, 10_000, "tent"),
        ({"tent": 50}, 10_000, None),
    ],
)
def test_auto_is_recommended_unless_another_method_is_clearly_better(scores, images, expected):
    found = recommend(summarize([scoring(name, right, images) for name, right in {"source": 50, **scores}.items()]))
    assert (found and found.method.name) == expected
    if found:
        assert f"adapt(model, '{expected}'" in found.line
        assert bool(found.cautions) == (expected != "auto")


def test_the_printed_commands_measure_what_the_report_then_states(tmp_path):
    out = tmp_path / "it's out"
    flags = ["--methods", "tent", "--set", "lr=0.002", "--no-monitor", "--limit", "30", "--order", "shuffled"]
    assert main(command(write_data(tmp_path), out, *flags)) == 0
    before = read_csv(out / "overall.csv")
    conditions, *missing = recommend(summarize(read_results(out))).cautions
    assert "batches of 10, in the order 'shuffled'" in conditions.text
    assert "In batches of 1 it was not measured" in missing[0].text
    for caution in missing[:2]:
        assert caution.command in html.unescape((out / "report.html").read_text(encoding="utf-8"))
        assert main(shlex.split(caution.command)[1:]) == 0

    assert main(["report", str(out)]) == 0
    assert read_csv(out / "overall.csv") == before
    page = (out / "report.html").read_text(encoding="utf-8")
    for folder, words, changes in (
        ("batch-1", "In batches of 1", {"batch_size": 1}),
        ("one-class", "On runs of one class", {"order": "runs:40"}),
    ):
        check = read_results(out / "checks" / folder)[1]
        assert check.run == replace(summarize(read_results(out)).adapted[0].results[0].run, **changes)
        assert f"{words} it scores {check.scores.accuracy:.1f}%" in page

    # A check with other settings says nothing about this method.
    info = json.loads((path := check.folder / "run.json").read_text())
    path.write_text(json.dumps(info | {"settings": info["settings"] | {"lr": 1}}))
    assert "not measured" in recommend(summarize(read_results(out))).cautions[2].text
    assert main(shlex.split(missing[2].command)[1:]) == 0
    assert [method.name for method in summarize(read_results(out)).adapted] == ["tent", "auto"]
