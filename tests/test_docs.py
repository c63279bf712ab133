"""The docs' Python runs, their commands parse or run, and their links lead somewhere."""

import re
import shlex
from itertools import product
from pathlib import Path

import pytest
import timm
import torch
from pictures import save_picture
from small_runs import read_csv
from tiny import source_data, stream_data, trained_net

from driftwise.cli.app import app, main
from driftwise.runs import demo
from driftwise.sweeps import read_sweep

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("driftwise ")]


def run_python(page, **names):
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    return names


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page.stem != "tutorial"], ids=lambda page: page.name
)
def test_python_examples_run(page):
    images, labels = source_data()
    run_python(page, model=trained_net(), images=images, labels=labels, batches=list(stream_data()[0][::5]))


def test_the_tutorial_runs_on_a_shortened_demo(tmp_path, monkeypatch, capsys):
    pytest.importorskip("mlxtend")
    for name, value in {"SOURCE_IMAGES": 300, "DOMAIN_IMAGES": 20, "METHODS": ("bn1", "auto")}.items():
        monkeypatch.setattr(demo, name, value)
    assert [main(words) for words in commands(DOCS / "tutorial.md")] == [0, 0]
    rows = read_csv(tmp_path / "driftwise-demo" / "summary.csv")
    accuracy = {(row["method"], row["domain"]): float(row["accuracy"]) for row in rows}
    assert len(accuracy) == 3 * 6
    assert accuracy["source", "clean"] > accuracy["source", "haze"] < accuracy["bn1", "haze"]
    assert "other_scanner" in (tmp_path / "driftwise-demo" / "report.html").read_text(encoding="utf-8")
    assert main(["demo"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    adapter = run_python(DOCS / "tutorial.md")["adapter"]
    assert adapter.streams["haze"].health.drift > adapter.streams["clean"].health.drift


def test_the_new_sites_commands_run_on_the_files_that_it_describes(tmp_path):
    torch.save(timm.create_model("resnet18", num_classes=7).state_dict(), "best.pt")
    for (folder, number), image in zip(
        product(("train/dog", "train/horse", "field"), range(3)), source_data()[0], strict=False
    ):
        save_picture(image, tmp_path / folder / f"{number}.png")
    bundle, assess, *with_labels = commands(DOCS / "new-site.md")
    assert main(["32" if word == "96" else word for word in bundle]) == 0 and main(assess) == 0
    sheet = tmp_path / "assessment/to-label.csv"
    sheet.write_text(sheet.read_text("utf-8-sig").replace(".png,,", ".png,dog,"))
    assert [main(words) for words in with_labels] == [0, 0]
    assert len(read_csv(tmp_path / "labels.csv")) == 3


def test_the_example_sweep_has_the_runs_that_the_page_counts(tmp_path):
    sweep, tuning = blocks(DOCS / "sweeps.md", "toml")
    (tmp_path / "sweep.toml").write_text(sweep)
    assert len(read_sweep("sweep.toml").jobs()) == 3 * 6 * 3
    (tmp_path / "sweep.toml").write_text(sweep + tuning)
    assert read_sweep("sweep.toml").tuning.budget == 3


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_parse(page):
    for words in commands(page):
        command, _, _ = app.parse_args(words, exit_on_error=False)
        assert "--help" in words or command.__name__ == words[0]


def test_the_readmes_links_lead_somewhere():
    # The manual's strict build checks those of its own pages.
    page = ROOT / "README.md"
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_page_is_listed_by_the_site_or_the_readme():
    listed = (ROOT / "mkdocs.yml").read_text(encoding="utf-8") + PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if page.relative_to(DOCS).as_posix() not in listed] == []
