import csv

import pytest

from driftwise.cli import main
from driftwise.models import load_model
from driftwise.runs import demo


def test_a_shortened_demo_reports_on_every_drift(tmp_path, monkeypatch, capsys):
    pytest.importorskip("mlxtend")
    for name, value in {"SOURCE_IMAGES": 300, "DOMAIN_IMAGES": 20, "METHODS": ("bn1", "auto")}.items():
        monkeypatch.setattr(demo, name, value)
    assert main(["demo", "--out", str(tmp_path)]) == 0
    with (tmp_path / "summary.csv").open(encoding="utf-8") as file:
        accuracy = {(row["method"], row["domain"]): float(row["accuracy"]) for row in csv.DictReader(file)}
    assert len(accuracy) == 3 * 6
    assert accuracy["source", "clean"] > accuracy["source", "haze"] < accuracy["bn1", "haze"]
    assert "other_scanner" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert load_model(tmp_path / "model.safetensors").num_classes == 10
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "--overwrite" in capsys.readouterr().err
