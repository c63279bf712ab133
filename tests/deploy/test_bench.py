import csv
from pathlib import Path

import pytest

from driftwise.cli import main

MODEL = ["--model", f"{Path(__file__).parents[1] / 'tiny.py'}:trained_net", "--size", "12", "--mean", "0", "--std", "1"]


def test_measures_each_method_mode_and_batch_size(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile", lambda graph, inputs: graph)
    out = tmp_path / "steps.csv"
    assert main(["bench", *MODEL, "--methods", "tent", "--batch-sizes", "1,4", "--steps", "3", "--out", str(out)]) == 0
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [(row["batch_size"], row["mode"], row["method"]) for row in rows] == [
        (size, mode, method) for size in "14" for mode in ("exact", "fast") for method in ("source", "tent")
    ]
    assert all(float(row["p99_ms"]) >= float(row["median_ms"]) > 0 for row in rows)
    assert {row["over_frozen"] for row in rows if row["method"] == "source"} == {"1.0"}
    assert "tent, fast, 4" in capsys.readouterr().out


def test_makes_table_6_beside_the_published_one(capsys):
    assert main(["bench", *MODEL, "--table6", "--modes", "exact", "--steps", "2"]) == 0
    rows = {line.split("  ")[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "(319.4)" in rows["CoTTA"]
    assert "(8.0)" in rows["source"]
    assert "(1,576)" in rows["RMT w/o replay"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--modes", "graph", "--device", "cpu"], "no mode 'graph' on cpu"),
        (["--batch-sizes", "0"], "--batch-sizes"),
        (["--steps", "0"], "--steps"),
        (["--methods", "tnet"], "Did you mean 'tent'"),
        (["--table6", "--methods", "tent"], "Leave those flags out"),
    ],
)
def test_bad_flags_are_explained(flags, message, capsys):
    assert main(["bench", *MODEL, *flags]) == 1
    assert message in capsys.readouterr().err
