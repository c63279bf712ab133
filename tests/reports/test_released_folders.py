"""Result folders of a segmenter and a detector, and an assessment, as d26abe9 wrote them. Never write them again."""

import json
import shutil
from pathlib import Path

import pytest
from small_runs import read_csv

from driftwise.cli import main

HERE = Path(__file__).parent


@pytest.mark.parametrize("kind", ["segmenter", "detector"])
def test_a_dense_folder_gives_the_tables_that_it_gave(tmp_path, kind):
    folder = shutil.copytree(kept := HERE / f"result-format-2-{kind}", tmp_path / "result")
    for name in ("summary.csv", "overall.csv"):
        (folder / name).unlink()
    assert main(["report", str(folder)]) == 0
    for name in ("summary.csv", "overall.csv"):
        for old, new in zip(read_csv(kept / name), read_csv(folder / name), strict=True):
            assert old.items() <= new.items()
    assert "frozen beside adapted" in (folder / "report.html").read_text(encoding="utf-8")


def test_an_assessment_takes_its_labels_and_keeps_what_it_had_found(tmp_path):
    folder = shutil.copytree(kept := HERE / "assessment-format-1", tmp_path / "assessment")
    sheet = folder / "to-label.csv"
    sheet.write_text(sheet.read_text(encoding="utf-8-sig").replace(".png,,", ".png,c,"), encoding="utf-8")
    assert main(["assess", "--labels", str(sheet)]) == 0
    old, new = (json.loads((each / "assessment.json").read_text(encoding="utf-8")) for each in (kept, folder))
    assert new["labelled"] == 4
    for name in ("verdict", "frozen_accuracy", "adapted_interval", "gain", "images", "examples"):
        assert new["without_labels"][name] == old[name]
    assert (folder / "assessment.html").is_file()
