"""ONNX files, functions and YOLO's outputs."""

import json

import numpy as np
import pytest
import torch
from onnx_files import Around, Yolo, write, write_classifier, write_yolo
from pictures import write_classes, write_frames
from PIL import Image
from small_runs import read_csv
from tiny import source_data, stream_data, trained_net

import driftwise
from driftwise import DriftwiseError
from driftwise.cli import main
from driftwise.methods import METHODS
from driftwise.models import load_model
from driftwise.tasks.outputs import main_tensor

pytestmark = pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning")
BATCHES, LABELS = stream_data()
LAYOUTS = ("v5", "v8", "end to end")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return write_classifier(tmp_path_factory.mktemp("onnx") / "tiny.onnx")


def right_in_the_dark(predict):
    return sum(int((main_tensor(predict(BATCHES[n])).argmax(1) == LABELS[n]).sum()) for n in range(28, 40))


@pytest.mark.parametrize("form", ["plain", "fixed batch", "half", "bytes", "several", "external"])
def test_a_file_answers_as_its_model_does_and_gains_in_the_dark(tmp_path, form):
    path = write_classifier(tmp_path / "Tiny.ONNX", form)
    frozen = main_tensor(driftwise.adapt(str(path), "source")(BATCHES[0]))
    torch.testing.assert_close(frozen, trained_net()(BATCHES[0]), atol=0.1 if form == "half" else 1e-4, rtol=0)
    assert right_in_the_dark(driftwise.adapt(path, source=source_data())) > right_in_the_dark(trained_net()) + 20


def test_every_output_comes_back_under_its_name(tmp_path):
    adapter = driftwise.adapt(write_classifier(tmp_path / "a.onnx", "several"), source=source_data())
    output = adapter(BATCHES[0])
    assert output._fields == ("top", "y", "odds")
    assert torch.equal(output.top, output.y.argmax(1))
    spoilt = BATCHES[1].clone()
    spoilt[3] = torch.nan
    assert adapter(spoilt).odds.isnan().any(1).nonzero().tolist() == [[3]]
    assert adapter(spoilt[:0]).y.shape == (0, 5)


def test_a_file_of_bytes_takes_its_own_input(tmp_path):
    adapter = driftwise.adapt(write_classifier(tmp_path / "a.onnx", "bytes"), "source")
    pixels = (255 * BATCHES[0]).round().byte().permute(0, 2, 3, 1).numpy()
    torch.testing.assert_close(adapter(pixels), trained_net()(BATCHES[0]), atol=1e-4, rtol=0)
    with pytest.raises(DriftwiseError, match="Leave out --mean"):
        load_model(tmp_path / "a.onnx", preprocessing={"mean": 0.5})


def test_a_function_may_take_one_image_at_a_time_and_reuse_its_arrays():
    net, memory = trained_net(), np.zeros((1, 5), np.float32)

    def engine(x):
        memory[:] = net(x).numpy()
        return memory

    assert right_in_the_dark(driftwise.adapt(engine, source=source_data())) > right_in_the_dark(net) + 20


def test_describe_names_the_stages_that_a_closed_model_allows(classifier):
    adapter = driftwise.adapt(classifier, source=source_data())
    assert adapter.head and "class means" in str(adapter.describe())
    assert "normalisation" not in str(adapter.describe())
    with pytest.warns(driftwise.DriftwiseWarning, match="good day"):
        driftwise.adapt(classifier)(BATCHES[0])


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"auto", "source", "lame"}))
def test_a_method_that_needs_layers_is_refused_with_that_cause(classifier, method):
    with pytest.raises(DriftwiseError, match="needs the model's layers"):
        driftwise.adapt(classifier, method, source=source_data())(BATCHES[0])


def test_a_state_goes_on_with_its_own_file_and_no_other(classifier, tmp_path):
    adapter = driftwise.adapt(classifier, source=source_data())
    adapter(BATCHES[30])
    adapter.save(tmp_path / "state")
    assert torch.equal(driftwise.load(tmp_path / "state", classifier)(BATCHES[31]), adapter(BATCHES[31]))
    other = trained_net()
    other.fc.bias.data[0] += 1
    with pytest.raises(DriftwiseError, match=r"other weights|another model"):
        driftwise.load(tmp_path / "state", write(tmp_path / "other.onnx", other, BATCHES[0, 0]))


def cut_short(path):
    path.write_bytes(write_classifier(path).read_bytes()[:2000])


def without_its_weights(path):
    write_classifier(path, "external").with_name("weights.bin").unlink()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "There is no file"),
        (lambda path: path.touch(), "cannot be opened"),
        (cut_short, "cannot be opened"),
        (without_its_weights, "external weights"),
        (lambda path: write(path, torch.nn.Flatten(2), BATCHES[0, 0]), "must be a YOLO's"),
        (lambda path: write(path, torch.nn.Linear(4, 2), torch.zeros(4)), "a batch of images"),
        (lambda path: write_yolo(path, task="segment"), "finds masks"),
    ],
)
def test_an_unusable_file_gets_its_cause(tmp_path, make, cause):
    make(tmp_path / "a.onnx")
    with pytest.raises(DriftwiseError, match=cause):
        load_model(tmp_path / "a.onnx")


def test_a_checkpoint_gets_the_line_that_exports_it():
    for attempt in (load_model, driftwise.adapt):
        with pytest.raises(DriftwiseError, match=r"yolo export model=best\.pt format=onnx"):
            attempt("best.pt")


def test_the_commands_take_a_file_and_print_its_preprocessing(classifier, tmp_path, capsys):
    model = ["--model", str(classifier), "--mean", "0"]
    source, frames = write_classes(tmp_path / "photos", 60), write_frames(tmp_path / "frames", range(12))
    out = tmp_path / "rows.csv"
    assert main(["predict", *model, "--source", str(source), "--data", str(frames), "--out", str(out)]) == 0
    assert {row["class"] for row in read_csv(out)} <= set("abcde")
    assert "size 12x12 (center, bilinear), scaled to [0, 1], less the mean 0,0,0" in capsys.readouterr().err
    assert main(["export", *model, "--out", str(tmp_path / "frozen.onnx")]) != 0
    assert "--adaptive" in capsys.readouterr().err


def write_labelled_scenes(folder):
    """Each is 128×64, so it is halved and padded above and below. Its green square then fills one cell."""
    for kind in ("images", "labels"):
        (folder / kind / "val").mkdir(parents=True)
    for number in range(3):
        pixels = np.random.default_rng(number).integers(0, 30, (64, 128, 3), np.uint8)
        pixels[16:32, 32 * number : 32 * number + 16, 1] = 255
        Image.fromarray(pixels).save(folder / f"images/val/{number}.png")
        (folder / f"labels/val/{number}.txt").write_text(f"0 {(32 * number + 8) / 128} 0.375 0.125 0.25\n")
    (folder / "data.yaml").write_text("val: images/val\nnames: [green]\n")
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_yolo_gives_boxes_in_the_images_own_pixels(tmp_path, layout):
    model, data = write_yolo(tmp_path / "yolo.onnx", layout), write_labelled_scenes(tmp_path / "data")
    out = tmp_path / "rows.jsonl"
    assert main(["predict", "--model", str(model), "--data", str(data / "images"), "--out", str(out)]) == 0
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert [(row["class"], row["boxes"]) for row in rows] == [(["green"], [[x, 16, x + 16, 32]]) for x in (0, 32, 64)]


def test_run_scores_a_yolo_on_its_own_labels(tmp_path):
    model, data = write_yolo(tmp_path / "yolo.onnx"), write_labelled_scenes(tmp_path / "data")
    flags = ["--data", str(data / "data.yaml"), "--methods", "source", "--out", str(tmp_path / "out")]
    assert main(["run", "--model", str(model), *flags]) == 0
    assert float(read_csv(tmp_path / "out/overall.csv")[0]["accuracy"]) == pytest.approx(100)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_yolo_module_is_recognised_too(layout):
    adapter = driftwise.adapt(Around(Yolo(layout), after=lambda table: (table, [table[:, :1]])))
    table, _ = adapter(torch.rand(1, 3, 64, 64))
    assert adapter.task.layout == layout and table.ndim == 3


def test_padding_is_neither_measured_nor_corrected():
    seen, yolo = [], Yolo("v8")
    pictures = torch.nn.functional.interpolate(source_data()[0][:60], 64, mode="bilinear")
    adapter = driftwise.adapt(lambda x: (seen.append(x), yolo(x))[1], source=pictures[:30])
    for picture in pictures[30:]:
        frame = torch.full((1, 3, 64, 64), 114 / 255)
        frame[..., 12:52, :] = 0.15 * picture[:, 12:52]
        adapter(frame)
    assert float(adapter.stages["colour"].log_gain.exp()) == pytest.approx(1 / 0.15, rel=0.35)
    assert any(x[..., 12:52, :].max() > 0.4 for x in seen[-30:])
    assert all((x[..., :12, :] == 114 / 255).all() for x in seen[-30:])
