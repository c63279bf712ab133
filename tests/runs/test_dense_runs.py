"""`run`, `predict` and `export` with a segmenter and a detector."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from scenes import NAMES, Detector, Segmenter, flags, scene, write_scenes
from small_runs import read_csv

import driftwise
from driftwise.cli import main
from driftwise.data import Preprocessing, read
from driftwise.evaluation import read_results, score
from driftwise.runs import execute
from driftwise.runs.spec import DataSpec, ModelSpec, Run

TASKS = {"Segmenter": ("segmentation", "miou", "Masks"), "Detector": ("detection", "map", "Boxes")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"))


def command(name, kind, *words):
    return main([name, *flags(kind), *map(str, words)])


@pytest.mark.parametrize("kind", TASKS)
def test_run_scores_and_shows_them(folder, tmp_path, kind, capsys):
    task, metric, heading = TASKS[kind]
    source = ("--source", folder / "images/day")
    assert command("run", kind, "--data", folder, *source, "--methods", "bn1", "--out", tmp_path) == 0
    rows = {(row["method"], row["domain"]): row for row in read_csv(tmp_path / "summary.csv")}
    figures = {key: float(row[metric]) for key, row in rows.items()}
    assert figures["source", "day"] == 100 and figures["source", "night"] < figures["bn1", "night"]
    assert all(row["images"] == "4" and row["accuracy"] == row[metric] for row in rows.values())
    assert f"{metric} %" in capsys.readouterr().out.lower()
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"{heading}, frozen beside adapted" in page and page.count("data:image/jpeg") == 2 * 2 * 3
    stream = read(folder, task=task).for_model(NAMES, 4).stream()
    in_memory = score(driftwise.adapt(globals()[kind]().eval(), "bn1"), stream, batch_size=1)
    assert in_memory.accuracy == read_results(tmp_path)[1].scores.accuracy


def test_forgetting_with_resized_batches(folder, tmp_path):
    words = ("--size", 40, "--batch-size", 3, "--protocol", "short_term", "--probe", folder, "--methods", "tent")
    assert command("run", "Segmenter", "--data", folder, "--order", "mixed", *words, "--out", tmp_path) == 0
    frozen = read_results(tmp_path)[0].scores
    assert frozen.forget_rate == 0 and frozen.domains["day"].accuracy > 90
    (tmp_path / "summary.csv").write_text("my notes")
    assert command("run", "Segmenter", "--data", folder, "--order", "mixed", *words, "norm", "--add", "--out", tmp_path)
    assert (tmp_path / "summary.csv").read_text() == "my notes" and len(read_results(tmp_path)) == 2


@pytest.mark.parametrize("kind", TASKS)
def test_a_stopped_run_ends_as_an_unbroken_one(folder, tmp_path, monkeypatch, kind):
    model = ModelSpec(name=flags(kind)[1], classes=NAMES, preprocessing={"std": 1})
    run = Run(model=model, data=DataSpec(path=str(folder)), method="dua", batch_size=1)
    monkeypatch.setattr(execute, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(execute, "CHECKPOINT_SPACING", 0)

    def stop(_, done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        execute.execute(run, tmp_path / "stopped", progress=stop)
    results = [execute.execute(run, tmp_path / name) for name in ("stopped", "whole")]
    resumed, whole = (result.predictions().drop_columns("seconds") for result in results)
    assert resumed == whole and len(whole) == 8
    assert len(list((tmp_path / "stopped/samples").iterdir())) == 4


@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        ("Detector", ["--methods", "tent"], "tent cannot adapt a model for detection"),
        ("Segmenter", ["--methods", "eata"], "eata cannot adapt a model for segmentation"),
        ("Segmenter", ["--order", "runs:4"], "needs one class an image"),
        ("Segmenter", ["--size", 20, "--resize-mode", "center"], "Cropping would hide"),
        ("Segmenter", ["--ignore", "pink"], "no class of the data"),
        ("Detector", ["--masks", "masks"], "applies to a segmenter's data"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(folder, tmp_path, capsys, kind, words, message):
    methods = [] if "--methods" in words else ["--methods", "norm"]
    assert command("run", kind, "--data", folder, *words, *methods, "--out", tmp_path / "out") != 0
    assert message in " ".join(capsys.readouterr().err.split()) and not (tmp_path / "out").exists()


def test_predict_writes_masks_and_goes_on(folder, tmp_path, capsys):
    shutil.copytree(folder / "images/day", camera := tmp_path / "camera")
    words = ("--data", camera, "--method", "norm", "--out", tmp_path / "labels.csv", "--state", tmp_path / "state")
    assert command("predict", "Segmenter", *words, "--source", folder) == 0
    scene(4)[0].save(camera / "4.png")
    (camera / "5.png").write_text("no image")
    assert command("predict", "Segmenter", *words) == 0
    *rows, bad = read_csv(tmp_path / "labels.csv")
    assert [row["mask"] for row in rows] == [f"labels-masks/{number}.png.png" for number in range(5)]
    assert all(np.array_equal(Image.open(tmp_path / row["mask"]), scene(n)[1]) for n, row in enumerate(rows))
    assert rows[3]["class"] == "background" and bad["error"] and not bad["mask"]
    (tmp_path / "labels.csv").unlink()
    assert command("predict", "Segmenter", *words) != 0
    assert command("predict", "Segmenter", "--data", camera, "--out", camera / "labels.csv") != 0
    errors = " ".join(capsys.readouterr().err.split())
    assert "labels-masks exists" in errors and "among the images" in errors


def test_masks_stay_in_their_folder(folder, tmp_path):
    (tmp_path / "lists").mkdir()
    for path in (tmp_path / "a.png", tmp_path / "b.png"):
        scene(0)[0].save(path)
    (tmp_path / "lists/all.csv").write_text(f"path\n../a.png\n{tmp_path / 'b.png'}\n")
    words = ("--data", tmp_path / "lists/all.csv", "--method", "source", "--out", tmp_path / "labels.csv")
    assert command("predict", "Segmenter", *words) == 0
    masks = [(tmp_path / row["mask"]).resolve() for row in read_csv(tmp_path / "labels.csv")]
    assert len(masks) == 2 and all(each.is_file() and each.is_relative_to(tmp_path / "labels-masks") for each in masks)


def test_predict_writes_boxes(folder, tmp_path):
    words = ("--data", folder / "images/day", "--method", "source", "--out")
    assert command("predict", "Detector", *words, tmp_path / "a.jsonl") == 0
    assert command("predict", "Detector", *words, tmp_path / "b.csv", "--min-score", 0.99) == 0
    assert command("predict", "Detector", *words, tmp_path / "c.csv") == 0
    rows = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    for number, row in enumerate(rows):
        found = sorted((label, *box) for label, box in zip(row["prediction"], row["boxes"], strict=True))
        assert found == scene(number)[2] and row["class"] == [NAMES[label] for label in row["prediction"]]
    assert not any(row["boxes"] or row["error"] for row in read_csv(tmp_path / "b.csv"))
    cell = read_csv(tmp_path / "c.csv")[0]["boxes"]
    assert [list(map(float, box.split())) for box in cell.split("|")] == rows[0]["boxes"]


def test_export(tmp_path, capsys):
    x = Preprocessing()(scene(0, 0.35)[0])[None]
    adapters = {kind.__name__: driftwise.adapt(kind().eval(), "dua") for kind in (Segmenter, Detector)}
    for kind, adapter in adapters.items():
        adapter(x)
        adapter.save(tmp_path / kind)
    assert command("export", "Segmenter", "--state", tmp_path / "Segmenter", "--out", tmp_path / "a.onnx") == 0
    (logits,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(["logits"], {"images": x.numpy()})
    torch.testing.assert_close(torch.tensor(logits), adapters["Segmenter"].export()(x))
    words = ("--state", tmp_path / "Detector", "--out")
    assert command("export", "Detector", *words, tmp_path / "b.onnx") != 0
    assert "cannot be written as ONNX" in " ".join(capsys.readouterr().err.split())
    assert command("export", "Detector", *words, tmp_path / "b.safetensors") == 0
    loaded = driftwise.models.load_model(flags("Detector")[1], tmp_path / "b.safetensors")
    assert (loaded.task, loaded.classes) == ("detection", NAMES)
    torch.testing.assert_close(loaded.module(x), adapters["Detector"].export()(x))
