import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import scenes
import torch
from pictures import MODEL, save_picture, write_classes
from test_docs import DOCS, commands
from tiny import source_data, stream_data, trained_net

import driftwise
from driftwise.cli import main

NOISY, LABELS = (part[13:27].flatten(0, 1) for part in stream_data())
HOSTILE = "=SUM(1) <b onclick='x'>&amp;"
# Needs no source images, and so is quick.
BN1 = ["--method", "bn1", "--classes", "a,b,c,d,e"]


def assess(data, out, *flags):
    return main(["assess", *MODEL, "--data", str(data), "--out", str(out), *map(str, flags)])


def result_in(folder):
    return json.loads((folder / "assessment.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("assess")
    for number, image in enumerate(NOISY):
        save_picture(image, root / "field" / (HOSTILE if number < 70 else "yard") / f"{number}.png")
    (root / "field/yard/broken.png").write_bytes(b"no image")
    assert assess(root / "field", root / "out", "--source", write_classes(root / "source"), "--label-count", 30) == 0
    return root


@pytest.fixture
def out(written, tmp_path):
    return Path(shutil.copytree(written / "out", tmp_path / "out"))


def filled(out):
    with (out / "to-label.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row | {"label": "abcde"[LABELS[int(Path(row["item"]).stem)]]} for row in rows]


def give_back(out, rows, encoding="utf-8", **style):
    with (out / "to-label.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0], **style)
        writer.writeheader()
        writer.writerows(rows)
    return main(["assess", "--labels", str(out / "to-label.csv")])


def test_the_files_hold_the_verdict_and_what_to_label(out):
    result = result_in(out)
    assert (result["version"], result["verdict"], result["images"], result["left_out"]) == (2, "adapt", 140, 1)
    assert [(part["name"], part["images"]) for part in result["by_folder"]] == [(HOSTILE, 70), ("yard", 70)]
    assert "broken.png" in result["notes"][-1]
    rows = filled(out)
    assert len(rows) == 30 and all((out / row["picture"]).is_file() for row in rows)
    assert sum(row["either"] < row["or"] for row in rows) == 18 and sum(not row["either"] for row in rows) == 12
    assert {row["item"].partition("/")[0] for row in rows} == {f"'{HOSTILE}", "yard"}
    names = {"driftwise": driftwise, "model": trained_net(), "source": source_data()}
    exec(result["switch_on"], names)
    assert names["adapter"].has_source


def test_the_page_leads_with_the_verdict_and_names_stay_text(out):
    texts, attributes = [], set()
    parser = HTMLParser()
    parser.handle_data, parser.handle_starttag = texts.append, lambda _, found: attributes.update(dict(found))
    parser.feed(page := (out / "assessment.html").read_text(encoding="utf-8"))
    assert "Adapt: auto gains about" in page.partition("</h1>")[0] and page.count("data:image/jpeg") == 18
    assert HOSTILE in texts and "onclick" not in attributes


def test_the_filled_table_gives_the_measured_gain_however_it_is_saved(out, capsys):
    rows, first = filled(out), result_in(out)
    assert give_back(out, rows) == 0
    measured = result_in(out)
    net = sum(
        (row["label"] == "abcde"[each["adapted"]]) - (row["label"] == "abcde"[each["frozen"]])
        for row, each in zip(rows, first["examples"], strict=True)
    )
    assert measured["labelled"] == 30 and measured["gain"] == pytest.approx(first["disagreement"] * net / 18)
    assert "Measured on 30 labels" in (out / "assessment.html").read_text(encoding="utf-8")
    assert "Adapt: auto" in capsys.readouterr().out
    retyped = [
        {"Label ": f" {row['label'].upper()}", "ITEM": row["item"].lstrip("'"), "Number": f"{row['number']},0", "x": ""}
        for row in reversed(rows)
    ]
    assert give_back(out, retyped, "utf-8-sig", delimiter=";") == 0
    assert result_in(out) == measured


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "cow"}, "line 2: The model has no class called 'cow'"),
        ({"label": "1"}, "no class called '1'"),
        ({"item": "other.png"}, "not 'other.png'"),
        ({"number": "31"}, "1 to 30"),
        ({"label": ""}, "no labels yet"),
    ],
)
def test_a_wrong_table_is_refused_and_changes_nothing(out, capsys, change, message):
    before = result_in(out)
    assert give_back(out, [filled(out)[0] | change]) == 1
    assert message in capsys.readouterr().err and result_in(out) == before


def test_labels_are_never_overwritten(written, out, capsys):
    assert assess(written / "field", out, *BN1) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert assess(written / "field", out, *BN1, "--overwrite", "--label-count", 3) == 0
    assert len(list((out / "pictures").iterdir())) == 3
    assert give_back(out, [row | {"label": "None"} for row in filled(out)]) == 0 and result_in(out)["gain"] == 0
    assert assess(written / "field", out, *BN1, "--overwrite") == 1
    assert "has been filled in" in capsys.readouterr().err


def test_class_folders_have_no_say(tmp_path):
    """The same images in the right and in wrong class folders give the same result, by a method that order affects."""
    results = []
    for name, labels in (("right", LABELS), ("wrong", LABELS.flip(0))):
        for number, image in enumerate(NOISY[:60]):
            save_picture(image, tmp_path / name / "abcde"[labels[number]] / f"{number}.png")
        assert assess(tmp_path / name, tmp_path / f"{name}-out", *BN1) == 0
        results.append(result := result_in(tmp_path / f"{name}-out"))
        assert "named after classes" in result["notes"][0] and result["examples"]
        for example in result["examples"]:
            example["item"] = Path(example["item"]).name
        del result["data"]
    assert results[0] == results[1]


def test_the_manuals_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("from tiny import TinyNet as build")
    torch.save(trained_net().state_dict(), "best.pt")
    write_classes(Path("train"), 100)
    for number, image in enumerate(NOISY[:100]):
        save_picture(image, Path("field", f"{number}.png"))
    first, second = commands(DOCS / "assess.md")
    assert main(first) == 0
    out = Path("assessment")
    give_back(out, filled(out))
    capsys.readouterr()
    assert main(second) == 0 and "Measured on" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["Segmenter", "Detector"])
def test_a_dense_model_gets_a_verdict_and_pairs_of_pictures(tmp_path, capsys, kind):
    images, out = scenes.write_scenes(tmp_path / "scenes", 30) / "images", tmp_path / "out"
    words = ["--data", images / "night", "--source", images / "day", "--out", out]
    assert main(["assess", *scenes.flags(kind), *map(str, words)]) == 0
    result = result_in(out)
    assert (result["verdict"], result["images"], result["adapted_accuracy"]) == ("adapt", 30, None)
    page = (out / "assessment.html").read_text(encoding="utf-8")
    assert page.count("data:image/jpeg") == 2 * len(result["examples"]) > 0 and not (out / "to-label.csv").exists()
    assert main(["assess", "--labels", str(out / "to-label.csv")]) == 1
    assert "no images to label" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "field"], "needs --model and --out"),
        (["--labels", "none/to-label.csv"], "There is no none/assessment.json"),
        (["--labels", "a.csv", "--data", "field"], "Leave out every other flag"),
        ([*MODEL, "--data", "field", "--out", "field/out"], "--out lies within --data"),
    ],
)
def test_wrong_flags_are_refused(written, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(written)
    assert main(["assess", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("content", "message"), [('{"version": 99}', "later release"), ('{"version": 1}', "damaged")])
def test_a_result_that_cannot_be_read_is_named(out, capsys, content, message):
    (out / "assessment.json").write_text(content, encoding="utf-8")
    assert give_back(out, filled(out)) == 1
    assert message in capsys.readouterr().err


def test_the_page_shows_the_users_overlay_and_agreeing_models_get_their_accuracy(tmp_path):
    images, labels = source_data()
    for number in range(30):
        save_picture(images[number], tmp_path / "field" / f"{number}.png")
    mask = torch.zeros(3, 12, 12)
    mask[:, :1, :6] = 1
    save_picture(mask, tmp_path / "mask.png")
    assert assess(tmp_path / "field", tmp_path / "out", "--overlay", tmp_path / "mask.png") == 0
    assert "4.2% of the frame" in result_in(tmp_path / "out")["notes"][-1]
    assert "What was left out" in (tmp_path / "out/assessment.html").read_text(encoding="utf-8")
    result = driftwise.assess(trained_net(), data=images[:30], method="source")
    measured = result.with_labels({position: labels[position] for position in result.to_label})
    truth = 100 * float((trained_net()(images[:30]).argmax(1) == labels[:30]).double().mean())
    assert measured.gain_interval == (0, 0) and measured.frozen_accuracy == pytest.approx(truth)
