"""An export takes most of a minute, so there are three: the tiny classifier's, a segmenter's and a YOLO's."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from dense_models import build
from onnx_files import write_yolo
from pictures import MODEL, write_classes
from scenes import Detector
from tiny import source_data, stream_data, trained_net
from torch import nn

import driftwise
from driftwise import DriftwiseError
from driftwise.cli import main
from driftwise.data import Preprocessing
from driftwise.deploy.adaptation import Adaptation, create
from driftwise.deploy.adaptive_onnx import step
from driftwise.deploy.adaptive_onnx.export import export_adaptive
from driftwise.models import Classifier, load_model
from driftwise.tasks.outputs import main_tensor

pytestmark = pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning")
BATCHES, LABELS = stream_data()
NOISY = BATCHES[14:27]
TINY = Classifier(trained_net(), Preprocessing(size=12), None, 5, "tiny")


def opened(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


class Stream:
    def __init__(self, session):
        self.session, self.state = session, np.zeros(session.get_inputs()[1].shape, np.float32)

    def __call__(self, images):
        logits, self.state = self.session.run(None, {"images": images.numpy(), "state": self.state})
        return torch.from_numpy(logits)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adaptive")
    source, out = write_classes(folder / "photos"), folder / "adaptive.onnx"
    assert main(["export", *MODEL, "--size", "12", "--source", str(source), "--adaptive", "--out", str(out)]) == 0
    return folder


@pytest.fixture(scope="module")
def session(folder):
    return opened(folder / "adaptive.onnx")


@pytest.fixture
def adapter(folder):
    return create(TINY, Adaptation(source=str(folder / "photos")))


def assert_agree(stream, adapter, batches):
    for batch in batches:
        torch.testing.assert_close(stream(batch), main_tensor(adapter(batch)), atol=2e-3, rtol=0, equal_nan=True)


def test_the_file_has_the_promised_form_and_standard_operators(folder, session):
    model = onnx.load(folder / "adaptive.onnx")
    onnx.checker.check_model(model)
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == [
        *("images", "state", "logits", "next_state")
    ]
    assert [entry.domain for entry in model.opset_import] == [""]
    assert json.loads(session.get_modelmeta().custom_metadata_map["driftwise_model"])["origin"]["adaptive"]
    assert str(Path(driftwise.__file__).parent).encode() not in model.SerializeToString()


@pytest.mark.parametrize("sizes", [[10], [1], [3, 1, 25, 2]], ids=str)
def test_it_answers_as_torch_does_through_two_shifts(session, adapter, sizes):
    images = BATCHES[10:31].flatten(0, 1)[:: 1 if max(sizes) > 1 else 3]
    cuts = np.cumsum(sizes * len(images))
    assert_agree(Stream(session), adapter, images.tensor_split(cuts[cuts < len(images)].tolist()))


def test_it_answers_as_torch_does_on_runs_of_one_class_and_foreign_frames(session, adapter):
    images = NOISY.flatten(0, 1)[LABELS[14:27].flatten().argsort(stable=True)].repeat(2, 1, 1, 1)
    images[75::50] *= 0.05
    assert_agree(Stream(session), adapter, images.split(10))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_frame_that_is_not_finite_is_left_out(session, value):
    plain, disturbed = Stream(session), Stream(session)
    for batch in NOISY[:4]:
        bad = batch[:1].clone()
        bad[0, 1, 2, 3] = value
        before = disturbed.state
        assert disturbed(bad).isnan().all() and np.array_equal(disturbed.state, before)
        logits = disturbed(torch.cat([batch[:4], bad, batch[4:]]))
        assert logits[4].isnan().all() and torch.equal(torch.cat([logits[:4], logits[5:]]), plain(batch))


def test_an_empty_batch_and_an_overflow_leave_the_state(session):
    stream = Stream(session)
    stream(NOISY[0])
    before = stream.state
    assert stream(NOISY[0, :0]).shape == (0, 5)
    stream(NOISY[1] * 1e30)
    assert np.array_equal(stream.state[3:], before[3:])


def test_blank_and_stuck_frames_are_answered_and_not_learnt(session, adapter):
    stream = Stream(session)
    # After a change, the next frame is searched for an overlay, even if it is stuck.
    assert_agree(stream, adapter, [*NOISY[:3], NOISY[2, -1:]])
    before = stream.state
    assert_agree(stream, adapter, [NOISY[2, -1:], NOISY[3] / 200, NOISY[4, :1].repeat(7, 1, 1, 1), NOISY[4, :1]])
    assert np.array_equal(stream.state[3:], before[3:])
    assert_agree(stream, adapter, [NOISY[5, :1]])
    assert not np.array_equal(stream.state[3:], before[3:])


def test_the_state_of_another_file_starts_a_new_stream(session):
    used = Stream(session)
    used(NOISY[0])
    used.state[0] += 1
    assert torch.equal(used(BATCHES[0]), Stream(session)(BATCHES[0]))


def test_the_manuals_loop_gains_under_noise_without_torch(folder, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    (loop,) = re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert "torch" not in loop and len([line for line in loop.splitlines() if line]) <= 10
    monkeypatch.chdir(folder)
    printed = []
    exec(loop, {"batches": NOISY.numpy(), "print": printed.append})
    frozen = trained_net()(NOISY.flatten(0, 1)).argmax(1).view(-1, 10)
    assert (np.stack(printed) == LABELS[14:27].numpy()).sum() > (frozen == LABELS[14:27]).sum() + 15


def test_a_file_that_differs_from_torch_is_not_written(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(step, "step_model", lambda *_: onnx.load(folder / "adaptive.onnx"))
    other = trained_net()
    other.fc.bias.data[0] += 1
    with pytest.raises(DriftwiseError, match="differs from torch"):
        export_adaptive(replace(TINY, module=other), driftwise.adapt(other, source=source_data()), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_a_segmenter_goes_on_from_a_used_state(tmp_path):
    module = build("fcn")
    adapter = driftwise.adapt(module, source=source_data()[0][:30])
    adapter(BATCHES[30])
    export_adaptive(replace(TINY, module=module, task="segmentation"), adapter, tmp_path / "a.onnx")
    stream, frames = Stream(opened(tmp_path / "a.onnx")), BATCHES[31].clone()
    frames[5, 0, 0, 0] = torch.nan
    assert_agree(stream, adapter, frames.split([1, 3, 4, 2]))
    assert adapter.alignment.acts.any()


def test_a_detectors_file_keeps_its_own_ends_and_reports_the_status(tmp_path):
    model = load_model(write_yolo(tmp_path / "yolo.onnx"))
    pictures = nn.functional.interpolate(source_data()[0][:50], 64, mode="bilinear")
    adapter = driftwise.adapt(model.module, source=pictures[:30])
    export_adaptive(model, adapter, tmp_path / "a.onnx")
    session = opened(tmp_path / "a.onnx")
    ends = [(each.name, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]
    assert ends[::2] == [("x", [1, 3, 64, 64]), ("y", [1, 7, 64])]
    assert [name for name, _ in ends[1::2]] == ["state", "next_state"]
    assert "green" in session.get_modelmeta().custom_metadata_map["names"]
    state = np.zeros(ends[1][1], np.float32)
    for frame in (0.2 * pictures[30:]).split(1):
        output, state = session.run(None, {"x": frame.numpy(), "state": state})
        torch.testing.assert_close(torch.from_numpy(output), adapter(frame), atol=2e-3, rtol=0)
        assert ("steady", "adapting", "holding back")[int(state[1])] == adapter.status()
    assert adapter.stages["colour"].acts


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.mean() > 0 else -x)


@pytest.mark.parametrize(
    ("model", "method", "cause"),
    [
        (TINY, "tent", "Only auto"),
        (replace(TINY, module=Detector().eval(), task="detection"), "auto", "returns lists"),
        (replace(TINY, preprocessing=Preprocessing()), "auto", "Give --size"),
        (replace(TINY, module=trained_net(torch.float64)), "auto", "float32"),
        (replace(TINY, module=Branching(trained_net()).eval()), "auto", "depends on the values"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(tmp_path, model, method, cause):
    with pytest.raises(DriftwiseError, match=cause):
        export_adaptive(model, driftwise.adapt(model.module, method), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())
