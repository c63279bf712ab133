import json

import pytest
import torch
from pictures import MODEL, dark_images
from tiny import source_data, trained_net

import driftwise
from driftwise.cli import main
from driftwise.models import load_model

pytestmark = pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def adapted(method, **options):
    adapter = driftwise.adapt(trained_net(), method, source=source_data(), **options)
    for batch in dark_images().split(20):
        adapter(batch)
    adapter.save("state")
    return adapter


@pytest.mark.parametrize("method", ["auto", "bn1", "tent", "artta", "rmt"])
def test_safetensors_hold_the_adapted_model_and_the_losses_are_told(method, capsys):
    adapter = adapted(method)
    assert main(["export", *MODEL, "--classes", "a,b,c,d,e", "--state", "state", "--out", "out.safetensors"]) == 0
    said = capsys.readouterr().out
    assert all(note in said for note in ["adapts no further", *adapter.export_notes()])
    again, images = load_model(MODEL[1], "out.safetensors"), dark_images()[:8]
    assert again.classes == tuple("abcde")
    assert torch.equal(again.module(images), adapter.export()(images))
    # auto leaves a model alone where it finds no sure sign of a shift.
    assert method == "auto" or not torch.allclose(again.module(images), trained_net()(images), atol=1e-2)


def test_onnx_runtime_agrees_with_the_export_at_any_batch_size():
    runtime = pytest.importorskip("onnxruntime")
    plain = adapted("tent").export()
    assert main(["export", *MODEL, "--state", "state", "--out", "out.onnx"]) == 0
    session = runtime.InferenceSession("out.onnx", providers=["CPUExecutionProvider"])
    for images in dark_images()[:8].split([1, 7]):
        (logits,) = session.run(["logits"], {"images": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), plain(images), atol=1e-4, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["driftwise_model"])["num_classes"] == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "out.pt"], ".safetensors or .onnx"),
        (["--out", "taken.onnx"], "--overwrite"),
        (["--out", "out.onnx"], "Give --size"),
        (["--out", "out.safetensors", "--adaptive"], ".onnx"),
        (["--out", "out.onnx", "--source", "photos"], "for --adaptive"),
        (["--out", "out.onnx", "--state", "nowhere"], "no state file"),
        (["--out", "out.onnx", "--state", "state"], "mean was [0.25]"),
        (["--out", "state.safetensors", "--state", "state.safetensors", "--overwrite"], "is also read"),
    ],
)
def test_refusals_name_the_remedy(tmp_path, capsys, flags, message):
    driftwise.adapt(trained_net(), "bn1", normalization=(0.25, 1)).save("state")
    (tmp_path / "taken.onnx").touch()
    assert main(["export", *MODEL, *flags]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out.*"))
