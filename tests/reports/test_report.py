import base64
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from small_runs import command, read_csv

from driftwise.cli import main
from driftwise.evaluation.metrics import Spread, Tally
from driftwise.reports.answer import answer
from driftwise.reports.summary import DomainSummary, MethodSummary, Summary, summarize
from driftwise.runs.results import read_results
from driftwise.runs.spreadsheet import spreadsheet_cell

FORMAT_1 = Path(__file__).with_name("result-format-1")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = [], "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def chart_texts(self):
        charts = (base64.b64decode(each.partition(",")[2]) for each in self.sources if "svg" in each[:20])
        return [{text.strip() for text in ElementTree.fromstring(chart).itertext()} for chart in charts]


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "result"))


def test_a_folder_of_format_1_gives_the_tables_that_it_gave(folder, capsys):
    for name in ("summary.csv", "overall.csv"):
        (folder / name).unlink()
    assert main(["report", str(folder)]) == 0
    for name in ("summary.csv", "overall.csv"):
        for old, new in zip(read_csv(FORMAT_1 / name), read_csv(folder / name), strict=True):
            assert old.items() <= new.items()

    page = Page(folder / "report.html")
    frozen, *adapted = read_csv(folder / "overall.csv")
    best = max(adapted, key=lambda row: float(row["gain"]))
    headline = f"{best['method']} beats the frozen model by {float(best['gain']):.1f} points"
    assert headline in capsys.readouterr().out
    assert page.text.index(headline) < page.text.index("By domain") < page.text.index("Accuracy over time")
    assert f"from {float(frozen['accuracy']):.1f}% to {float(best['accuracy']):.1f}%" in page.text
    assert all(source.startswith("data:image/") for source in page.sources)
    accuracy, epochs, monitor = page.chart_texts()
    assert {"clean", "noisy", "dark"} <= accuracy
    assert "Epoch" in epochs
    assert {"Drift", "Strength", "Collapse"} <= monitor
    rows = read_csv(folder / "summary.csv")
    gains = {}
    for row in rows:
        if row["probe"] == "False":
            gains.setdefault((row["method"], row["domain"]), []).append(float(row["gain"]))
    losses = [f"{np.mean(each):.1f}" for each in gains.values() if np.mean(each) < -0.05]
    assert losses
    assert sorted(re.findall(r"▼ (-[\d.]+)", page.text)) == sorted(losses)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("report.html", "<title>My thesis</title>"),
        ("summary.csv", "method,seed,domain,images,accuracy,gain,my notes\n"),
        ("overall.csv", ""),
    ],
)
def test_a_users_own_file_is_never_replaced(folder, capsys, name, content):
    (folder / name).write_text(content)
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    assert main(["report", str(folder)]) != 0
    assert "Move or rename it" in " ".join(capsys.readouterr().err.split())
    assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before


def test_windowed_accuracy_follows_the_stored_rows():
    result = read_results(FORMAT_1)[1]
    rows = [row for row in result.predictions().to_pylist() if not row["probe"]]
    last_steps = sorted({row["step"] for row in rows})[-3:]
    right = [row["label"] == row["prediction"] for row in rows if row["step"] in last_steps]
    assert result.steps.accuracy(3)[-1] == pytest.approx(100 * np.mean(right))


def test_names_stay_text(tmp_path):
    domains = ["<script>alert(1)</script>", "=1+1", r"$\oops{$ & 夜"]
    Image.new("RGB", (12, 12), "red").save(tmp_path / "a&b.png")
    rows = [f"a&b.png,<b>cat,{domain}" for domain in domains]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,domain", *rows]), encoding="utf-8")
    flags = ["--methods", "source", "--classes", "<b>cat,b,c,d,e", "--no-monitor"]
    assert main(command(tmp_path, tmp_path / "out", *flags, data=tmp_path / "list.csv")) == 0
    page = Page(tmp_path / "out" / "report.html")
    assert "script" not in page.tags
    assert all(name in page.text for name in [*domains, "<b>cat"])
    assert set(domains[1:]) <= page.chart_texts()[0]
    assert [row["domain"] for row in read_csv(tmp_path / "out" / "summary.csv")] == [domains[0], "'=1+1", domains[2]]


def test_spreadsheet_cells():
    formulas = ["=A1", "+1", "-x", "@SUM(A1)", "\t=1", " =1", "\r1"]
    assert [spreadsheet_cell(text) for text in formulas] == [f"'{text}" for text in formulas]
    assert [spreadsheet_cell(value) for value in ("fog", "a=b", "", -1.5)] == ["fog", "a=b", "", -1.5]


def rewrite(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda runs: rewrite(runs / "bn1-seed0/run.json", lambda info: info.update(format=2)), "Upgrade driftwise"),
        (lambda runs: rewrite(runs / "bn1-seed0/run.json", lambda info: info.pop("stream")), "run.json is damaged"),
        (lambda runs: rewrite(runs / "bn1-seed0/run.json", lambda info: info["run"].update(order="mixed")), "mix up"),
        (lambda runs: (runs / "bn1-seed0/run.json").write_text("{"), "run.json is damaged"),
        (lambda runs: (runs / "bn1-seed0/predictions.parquet").write_text("PAR1"), "predictions.parquet is missing or"),
        (lambda runs: shutil.rmtree(runs / "source-seed0"), "no run of the frozen model"),
        (lambda runs: shutil.rmtree(runs), "holds no finished run"),
        (lambda runs: shutil.rmtree(runs.parent), "There is no folder"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused(folder, capsys, damage, message):
    damage(folder / "runs")
    assert main(["report", str(folder)]) == 1
    assert message in capsys.readouterr().err


def with_gains(**gains):
    """The stored frozen model, beside methods with these gains and a margin of 1."""
    frozen = summarize(read_results(FORMAT_1)).frozen
    methods = [MethodSummary(name, frozen.pairs) for name in gains]
    for method, gain in zip(methods, gains.values(), strict=True):
        domains = {"fog": DomainSummary(Spread(0), 2 * gain + 2), "rain": DomainSummary(Spread(0), -2)}
        vars(method).update(gain=Spread(gain), margin=1, domains=domains)
    return Summary(frozen, methods)


def test_the_answer_claims_only_what_is_beyond_the_margin():
    headline, _, *rest = answer(with_gains(a=0.5, b=4, c=-3, d=2))
    assert headline == "b beats the frozen model by 4.0 points"
    assert rest == [
        "It loses on rain (-2.0).",
        "Also better: d (+2.0).",
        "Within the margin of error: a (+0.5).",
        "Worse: c (-3.0).",
    ]
    assert answer(with_gains(a=0.5, c=-3))[0] == "No method clearly beats the frozen model"
    assert answer(with_gains(c=-3))[0] == "Adapting hurts here: keep the model frozen"


def test_a_model_at_chance_is_pointed_out():
    summary = with_gains(a=0)
    assert not summary.frozen_guesses
    columns = summary.frozen.results[0].scores.columns
    columns.update(dict.fromkeys(columns, Tally().add([0, 1, 2, 3, 4], [0] * 5, [1] * 5)))
    assert "check the order of the classes" in answer(summary)[-1]
