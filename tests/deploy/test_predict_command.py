import csv
import json
import shutil

import pytest
import torch
from filelock import FileLock
from pictures import MODEL, dark_images, save_picture, write_classes, write_frames
from PIL import Image
from tiny import trained_net

import driftwise
from driftwise.cli import main
from driftwise.deploy import label_file
from driftwise.deploy import predict as labelling
from driftwise.deploy.label_file import LabelFile

TENT = ["--method", "tent", "--set", "lr=0.01"]


@pytest.fixture(autouse=True)
def frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_frames(tmp_path / "frames", range(40))


def predict(out, *flags, data="frames"):
    return main(["predict", *MODEL, "--data", data, "--out", out, *flags])


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file) if path.endswith(".csv") else map(json.loads, file))


def test_rows_are_what_the_library_answers():
    assert predict("out.jsonl", *TENT, "--classes", "a,b,c,d,e") == 0
    adapter = driftwise.adapt(trained_net(), "tent", lr=0.01, monitor=True)
    confidence, expected = torch.cat([adapter(batch) for batch in dark_images()[:40].split(10)]).softmax(1).max(1)
    found = rows("out.jsonl")
    assert [row["item"] for row in found] == [f"frame{number}.png" for number in range(40)]
    assert [row["prediction"] for row in found] == expected.tolist()
    assert [row["class"] for row in found] == ["abcde"[index] for index in expected]
    assert [row["confidence"] for row in found] == pytest.approx(confidence.tolist(), abs=1e-5)
    assert found[-1]["drift"] == pytest.approx(adapter.health.drift, abs=1e-4)


def test_rows_have_a_status_and_with_source_images_an_estimated_accuracy(tmp_path, capsys):
    assert predict("out.csv", "--source", str(write_classes(tmp_path / "source"))) == 0
    first, *_, last = rows("out.csv")
    assert first["estimated_accuracy"] == "" and 0 < (estimate := float(last["estimated_accuracy"])) <= 100
    assert f"{last['status']}, estimated accuracy {estimate:.0f}%" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_stopped_call_ends_as_an_unbroken_one(tmp_path, monkeypatch, suffix):
    assert predict(f"whole.{suffix}", *TENT) == 0
    write, calls = LabelFile.write, []

    def torn(self, batch):
        calls.append(len(batch))
        if calls.count(10) in (1, 4, 6):
            with self.path.open("a") as file:
                file.write("frame3")
            calls.append(10)
            raise KeyboardInterrupt
        return write(self, batch)

    monkeypatch.setattr(LabelFile, "write", torn)
    monkeypatch.setattr(labelling, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(labelling, "CHECKPOINT_SPACING", 0)
    assert [predict(f"parts.{suffix}", *TENT, "--state", "s") for _ in range(4)] == [130, 130, 130, 0]
    assert (tmp_path / f"parts.{suffix}").read_bytes() == (tmp_path / f"whole.{suffix}").read_bytes()


def test_the_state_carries_on_as_a_folder_grows_and_into_another_folder(tmp_path, frames, capsys):
    assert predict("parts.csv", *TENT, "--state", "s") == 0
    write_frames(frames, range(40, 60))
    assert predict("parts.csv", "--state", "s") == 0
    assert "Labelled 20 images with tent" in capsys.readouterr().out
    write_frames(tmp_path / "later", range(60, 70))
    assert predict("parts.csv", "--state", "s", data="later") == 1
    assert "holds the labels of" in capsys.readouterr().err
    assert predict("later.csv", "--state", "s", data="later") == 0
    write_frames(frames, range(60, 70))
    assert predict("whole.csv", *TENT) == 0
    assert rows("parts.csv") + rows("later.csv") == rows("whole.csv")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "exists"),
        (["--state", "new"], "exists"),
        (["--state", "s", "--method", "bn1"], "saved by the method 'tent'. Give the same --method"),
        (["--state", "s", "--set", "tent.lr=0.5"], "started with lr=0.01"),
        (["--state", "s", "--guard"], "no --guard"),
        (["--state", "s", "--no-monitor"], "started with the monitor on"),
        (["--state", "s", "--seed", "1"], "started with --seed 0"),
        (["--state", "s", "--features", "head"], "started with no --features"),
        (["--state", "s", "--source-domains", "day"], "Give that too"),
        (["--overwrite", "--source", "./out.csv"], "named twice"),
        (["--overwrite", "--classes", "./out.csv"], "named twice"),
        (["--overwrite", "--state", "frames/frame1.png/below/s"], "Cannot write"),
        (["--overwrite", "--state", "s" * 253], "Cannot write"),
        (["--state", "s", "--std", "0.5"], "other preprocessing: std"),
        (["--state", "out.csv", "--overwrite"], "named twice"),
        (["--state", "frames"], "Cannot write"),
        (["--state", "frames/frame1.png", "--overwrite"], "not an adapter state"),
        (["--overwrite", "--method", "tnet"], "tent"),
        (["--overwrite", "--set", "speed=1"], "no setting 'speed'"),
        (["--overwrite", "--batch-size", "0"], "batch size"),
    ],
)
def test_refusals_change_no_file(tmp_path, capsys, flags, message):
    assert predict("out.csv", *TENT, "--state", "s") == 0
    before = [(tmp_path / name).read_bytes() for name in ("out.csv", "s")]
    assert predict("out.csv", *flags) == 1
    assert message in capsys.readouterr().err
    assert [(tmp_path / name).read_bytes() for name in ("out.csv", "s")] == before


def test_an_edited_file_is_not_cut_back(tmp_path, capsys):
    assert predict("out.csv", *TENT, "--state", "s") == 0
    edited = (tmp_path / "out.csv").read_text().replace("frame1.png", "checked by me")
    (tmp_path / "out.csv").write_text(edited)
    assert predict("out.csv", "--state", "s") == 1
    assert "edited" in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text() == edited


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_an_older_state_keeps_rows_whose_images_are_gone(tmp_path, capsys, out):
    folder, state = write_frames(tmp_path / "queue", range(2)), tmp_path / "s"
    assert predict(out, *TENT, "--state", "s", data="queue") == 0
    older = state.read_bytes()
    write_frames(folder, range(2, 4))
    assert predict(out, "--state", "s", data="queue") == 0
    four = rows(out)
    state.write_bytes(older)
    shutil.rmtree(folder)
    for number in (4, 5):
        write_frames(folder, [number])
        assert predict(out, "--state", "s", data="queue") == 0
    assert rows(out)[:4] == four
    assert [row["item"] for row in rows(out)] == [f"frame{number}.png" for number in range(6)]
    assert capsys.readouterr().err.count("2 rows that were written after") == 1


@pytest.mark.parametrize(("out", "zeros"), [("out.csv", 0), ("out.jsonl", 9)])
def test_a_state_catches_up_with_its_rows_and_a_torn_row_is_finished(tmp_path, frames, out, zeros):
    assert predict(out, *TENT, "--state", "s") == 0
    older = (tmp_path / "s").read_bytes()
    write_frames(frames, range(40, 70))
    assert predict(out, "--state", "s") == 0
    whole = (tmp_path / out).read_bytes()
    (tmp_path / "s").write_bytes(older)
    (tmp_path / out).write_bytes(whole[: whole.index(b"frame55.png") + 25] + bytes(zeros))
    assert predict(out, "--state", "s") == 0
    assert (tmp_path / out).read_bytes() == whole


@pytest.mark.parametrize(
    ("out", "added", "code"),
    [
        ("out.csv", b"mine.png,,1,cat\n", 1),
        ("out.csv", b"frame40.png,,1,cat", 1),
        ("out.csv", b"checked", 1),
        ("out.csv", b"frame40.png,,1,cat,,,,,," + b"," * len(label_file.HEALTH_COLUMNS) + b"\n", 0),
        ("out.jsonl", b'{"item": "mine.png"}\n', 1),
    ],
)
def test_what_was_appended_by_hand_is_never_removed(tmp_path, frames, out, added, code):
    assert predict(out, *TENT, "--state", "s") == 0
    (tmp_path / out).write_bytes(edited := (tmp_path / out).read_bytes() + added)
    write_frames(frames, [40])
    assert predict(out, "--state", "s") == code
    assert (tmp_path / out).read_bytes() == edited


def test_a_file_that_appears_while_the_model_is_prepared_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(labelling, "try_model", lambda *_: (tmp_path / "out.csv").write_text("another call's"))
    assert predict("out.csv", *TENT) == 1
    assert (tmp_path / "out.csv").read_text() == "another call's"


def test_a_state_takes_the_flags_that_it_began_with_and_no_other_source(tmp_path, capsys):
    write_classes(tmp_path / "source", 30)
    flags = [*TENT, "--state", "s", "--seed", "3", "--no-monitor"]
    assert predict("out.csv", *flags, "--source", "source") == 0
    assert predict("out.csv", *flags, "--source", "./source/") == predict("out.csv", "--state", "s") == 0
    shutil.copytree("source", "copy")
    assert predict("out.csv", *flags, "--source", "copy") == 0
    save_picture(dark_images()[0], next((tmp_path / "source").rglob("*.png")))
    assert predict("out.csv", *flags, "--source", "source") == 1
    assert f"started with other images in --source {tmp_path / 'source'}" in capsys.readouterr().err
    assert predict("out.csv", *flags, "--source", str(write_classes(tmp_path / "other", 20))) == 1
    assert f"started with --source {tmp_path / 'source'}" in capsys.readouterr().err


def test_one_flag_starts_a_changed_state_afresh_once_and_keeps_the_old_one(tmp_path, capsys):
    assert predict("out.csv", *TENT, "--state", "s") == 0
    old, flags = (tmp_path / "s").read_bytes(), ["--method", "bn1", "--state", "s", "--afresh-if-changed"]
    assert predict("out.csv", *flags) == 1
    assert (tmp_path / "s").read_bytes() == old
    assert predict("new.csv", *flags) == predict("new.csv", *flags) == 0
    assert "40 had their rows already" in capsys.readouterr().out
    assert {path.name: path.read_bytes() for path in tmp_path.glob("s.*")} == {"s.earlier1": old}


def test_a_private_state_stays_private(tmp_path):
    assert predict("out.csv", *TENT, "--state", "s") == 0
    (tmp_path / "s").chmod(0o600)
    assert predict("again.csv", "--state", "s") == 0
    assert (tmp_path / "s").stat().st_mode & 0o777 == 0o600


def test_one_process_at_a_time_uses_a_state(capsys):
    with FileLock(".s.lock"):
        assert predict("out.csv", "--state", "s") == 1
    assert "Another process" in capsys.readouterr().err


def test_names_stay_text_and_are_known_again(tmp_path):
    for name in ("=1+1.png", 'a,"b"\nc.png', "@é.png", "\udcff.png"):
        save_picture(dark_images()[0], tmp_path / "odd" / name)
    for _ in range(2):
        assert predict("out.csv", *TENT, "--classes", "=a,=b,=c,=d,=e", "--state", "s", data="odd") == 0
    assert sorted(row["item"] for row in rows("out.csv")) == ["'=1+1.png", "'@é.png", "\\udcff.png", 'a,"b"\nc.png']
    assert {row["class"][:2] for row in rows("out.csv")} == {"'="}


def test_an_unreadable_image_gets_a_row_and_spoils_no_other(frames):
    assert predict("clean.csv", *TENT, "--batch-size", "50") == 0
    (frames / "frame5b.png").write_bytes(b"half a file")
    assert predict("out.csv", *TENT, "--batch-size", "50") == 0
    found = rows("out.csv")
    bad = found.pop(6)
    assert (bad["item"], bad["prediction"]) == ("frame5b.png", "")
    assert "Cannot read" in bad["error"]
    assert found == rows("clean.csv")
    assert predict("none.csv", data="frames/frame5b.png") == 1


def test_a_manifest_keeps_its_order_and_is_never_overwritten(tmp_path):
    listed = ["frames/frame3.png", "frames/frame1.png", "frames/frame3.png"]
    (tmp_path / "list.csv").write_text("\n".join(["path", *listed]))
    write_classes(tmp_path / "source", 60)
    assert predict("out.csv", "--source", "source", "--state", "s", data="list.csv") == 0
    assert [row["item"] for row in rows("out.csv")] == listed
    adapter = driftwise.load("s", trained_net())
    assert (adapter.name, adapter.has_source) == ("auto", True)
    assert predict("list.csv", "--overwrite", data="list.csv") == 1


def test_a_video_gets_a_row_for_each_frame(frames, capsys):
    av = pytest.importorskip("av")
    with av.open("clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=5, width=12, height=12, pix_fmt="bgr0")
        for number in range(40):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(frames / f"frame{number}.png"))))
        container.mux(stream.encode())
    assert predict("frames.jsonl", *TENT) == 0
    for _ in range(2):
        assert predict("clip.jsonl", *TENT, "--state", "s", data="clip.mkv") == 0
    assert "40 had their rows already" in capsys.readouterr().out
    found = rows("clip.jsonl")
    assert (found[7]["item"], found[7]["seconds"]) == ("clip.mkv#7", 1.4)
    assert [row["confidence"] for row in found] == [row["confidence"] for row in rows("frames.jsonl")]


def test_a_multilabel_head_lists_every_class_present():
    assert predict("out.jsonl", "--method", "source", "--multilabel", "--no-monitor") == 0
    expected = [(logits > 0).nonzero().flatten().tolist() for logits in trained_net()(dark_images()[:40])]
    assert [row["prediction"] for row in rows("out.jsonl")] == expected
    assert rows("out.jsonl")[0]["drift"] is None


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_a_file_that_was_begun_with_fewer_columns_keeps_them(frames, monkeypatch, out):
    monkeypatch.setattr(label_file, "HEALTH_COLUMNS", ())
    assert predict(out, *TENT, "--state", "s") == 0
    monkeypatch.setattr(label_file, "HEALTH_COLUMNS", ("status",))
    write_frames(frames, range(40, 43))
    assert predict(out, "--state", "s") == 0
    assert [tuple(row) for row in rows(out)] == [label_file.COLUMNS] * 43
