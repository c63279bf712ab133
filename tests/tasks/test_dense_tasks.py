import pytest
import torch
from dense_models import CLASSES, DETECTORS, OPTIONS, SEGMENTERS, build, pictures
from torch import nn
from torch.utils.data import DataLoader

import driftwise
from driftwise import DriftwiseError, DriftwiseWarning
from driftwise.checks import CHECKS, Trial
from driftwise.core import BatchStatistics, Network
from driftwise.core.state import snapshot, state_of
from driftwise.tasks import nested
from driftwise.tasks.segmentation import averaged_over_scales


def adapt(kind, method, **options):
    return driftwise.adapt(build(kind), method, **OPTIONS.get(kind, {}), **options)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    torch.testing.assert_close(nested.tensors(ours), nested.tensors(theirs))


@pytest.mark.parametrize("kind", SEGMENTERS + DETECTORS)
@torch.no_grad()
def test_the_task_is_recognised_and_the_output_has_the_models_form(kind):
    frozen, adapting = adapt(kind, "source"), adapt(kind, "norm", source_size=1, monitor=True)
    for x in (pictures(2), pictures(1, 24, 20)):
        assert_same(frozen(x), build(kind)(x))
        assert not torch.allclose(frozen.task.logits(adapting(x)), logits := frozen.predictor(x), atol=1e-7, rtol=0)
    task = frozen.task
    assert task.dense and task.name == ("segmentation" if kind in SEGMENTERS else "detection")
    assert logits.shape[-1] == (2 if kind == "one channel" else CLASSES + (kind in DETECTORS))
    assert logits.ndim == (4 if kind in SEGMENTERS else 3)
    assert task.confidence(logits).shape == (1,) and task.disagreement(logits, logits) == 0
    assert 0 < task.disagreement(logits, logits.roll(1, -1)) <= 1
    assert adapting.health.strength > 0


@pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning")
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("tensor", "dua"),
        ("fcn", "tent"),
        ("fcn", "cotta"),
        ("segformer", "norm"),
        ("faster_rcnn", "dua"),
        ("detr", "dua"),
        ("yolo", "norm"),
        ("clip", "tent"),
        *((kind, "auto") for kind in ("fcn", "segformer", "faster_rcnn", "detr", "clip")),
    ],
)
def test_keeps_the_contract(kind, method, monkeypatch):
    monkeypatch.setattr(averaged_over_scales, "__defaults__", ((1.5,),))  # Fewer views, for speed.
    options = {"source": pictures(3, seed=1), **OPTIONS.get(kind, {})}
    trial = Trial(method, options, build(kind), pictures(9).split(3))
    for check in CHECKS.values():
        check(trial)


class TwoPasses(driftwise.Adapter):
    """Answers even rows with the frozen model and odd rows with the batch's statistics."""

    dense_tasks = ("segmentation", "detection")

    def build(self, model):
        self.network = Network(model, BatchStatistics)
        return self.network

    def step(self, x):
        logits, adapted = self.network(x, "stored").clone(), self.network(x)
        logits[1::2] = adapted[1::2]
        return logits


@pytest.mark.parametrize("kind", ["fcn", "faster_rcnn", "detr", "yolo"])
def test_each_image_gets_the_output_of_the_pass_that_gave_its_logits(kind):
    x, adapter = pictures(3), adapt(kind, TwoPasses)
    answer, take = adapter(x), adapter.task.take
    assert_same(take(answer, [0, 2], 3), take(adapt(kind, "source")(x), [0, 2], 3))
    assert_same(take(answer, [1], 3), take(adapt(kind, "bn1")(x), [1], 3))


def test_torchvisions_detectors_take_lists_of_any_sizes():
    images = [*pictures(2), pictures(1, 20, 28)[0], torch.full((3, 8, 8), torch.nan)]
    adapter, alone = adapt("ssd", "dua"), adapt("ssd", "dua")
    with pytest.warns(DriftwiseWarning, match="no boxes"):
        found = adapter(images, stream=["a", "b", "a", "a"])
    assert_same([found[0], found[2]], alone([images[0]]) + alone([images[2]]))
    assert found[3]["boxes"].shape == (0, 4) and adapter([]) == []
    with pytest.raises(DriftwiseError, match="one by one"):
        adapt("detr", "dua")(images[:3])


def test_an_image_with_no_objects_is_ordinary():
    model = driftwise.adapt(build("faster_rcnn"), "source").export()
    model.rpn.score_thresh = 1.1
    adapter = driftwise.adapt(model, "bn1")
    assert [len(found["boxes"]) for found in adapter(list(pictures(2)))] == [0, 0]


class Skip(nn.Module):
    """Takes only even sides, and finds that out after its normalisation layers have run."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.BatchNorm2d(4)), nn.ConvTranspose2d(4, 3, 2, 2)

    def forward(self, x):
        return self.up(self.down(x)) + x


def test_a_size_that_the_model_cannot_take_changes_nothing():
    adapter = driftwise.adapt(Skip().eval(), "dua")
    adapter(pictures(1))
    before = snapshot(state_of(adapter))
    for stream in (None, "new"):
        with pytest.raises(DriftwiseError, match=r"fails on shape \(1, 3, 15, 15\)"):
            adapter(pictures(1, 15, 15), stream)
    torch.testing.assert_close(state_of(adapter), dict(before), atol=0, rtol=0)
    assert not adapter.streams


@pytest.mark.parametrize(
    ("kind", "method", "options", "message"),
    [
        ("fcn", "lame", {}, "cannot adapt a model for segmentation. Use auto"),
        ("detr", "tent", {}, "cannot adapt a model for detection"),
        ("detr", "cotta", {}, "cannot adapt a model for detection"),
        ("tensor", "eata", {"source": pictures(2)}, "segmentation"),
        ("tensor", "sar", {"task": "segmentation"}, "segmentation"),
        ("tensor", "tent", {"replay": True, "source": (pictures(2), torch.zeros(2, 4, 4))}, "Switch its replay off"),
        ("tensor", "norm", {"task": "depth"}, "Choose one of: classification"),
        ("tensor", "norm", {"task": "detection", "multilabel": True}, "different tasks"),
        ("tensor", "norm", {"task": "classification", "source": pictures(2)}, "with its head"),
        ("yolo", "norm", {"source": pictures(2)}, "pass scores="),
        ("yolo", "norm", {"source": pictures(2), "scores": lambda output: output[0]}, "from 0 to 1"),
        ("yolo", "norm", {"source": pictures(2), "scores": lambda output: output["scores"]}, "scores= fails"),
        ("clip", "tent", {}, "Pass classes="),
        ("clip", "tent", {"classes": ["cat", "dog"]}, "tokenizer="),
        ("clip", "tent", {"classes": "cat,dog"}, "a list of two or more"),
        ("tensor", "tent", {"classes": torch.eye(2).long()}, "CLIP-style"),
    ],
)
def test_what_cannot_work_is_refused_at_once(kind, method, options, message):
    with pytest.raises(DriftwiseError, match=message):
        driftwise.adapt(build(kind), method, **options)


def test_a_score_reader_must_be_passed_again(tmp_path):
    adapt("yolo", "dua").save(tmp_path / "state")
    with pytest.raises(DriftwiseError, match="again as scores="):
        driftwise.load(tmp_path / "state", build("yolo"))


class KeepsSource(TwoPasses):
    def prepare(self, source):
        self.extra = {"labelled": source.labelled, "one": source.load(torch.tensor([1]))}
        self.extra["all"] = source.load(torch.arange(len(source)))[0]


UNEVEN = [pictures(1, 16, 24)[0], pictures(1, 20, 16)[0]]
BOXES = [{"boxes": torch.zeros(count, 4)} for count in (0, 2)]


@pytest.mark.parametrize(
    "source",
    [
        UNEVEN,
        (UNEVEN, BOXES),
        (UNEVEN, [image[0].long() for image in UNEVEN]),
        [{"pixel_values": image} for image in UNEVEN],
        DataLoader(UNEVEN),
        DataLoader(UNEVEN, 2, collate_fn=list),
        DataLoader(list(zip(UNEVEN, BOXES, strict=True)), 2, collate_fn=lambda items: tuple(zip(*items, strict=True))),
    ],
)
def test_source_images_may_differ_in_size(source):
    seen = adapt("tensor", KeepsSource, source=source).extra
    assert not seen["labelled"] and seen["one"][1] is None
    assert torch.equal(seen["one"][0][0], UNEVEN[1])
    assert torch.equal(seen["all"], torch.stack([UNEVEN[0][:, :, 4:20], UNEVEN[1][:, 2:18]]))


def test_tent_minimises_the_mean_entropy_of_the_pixels():
    model, x = driftwise.adapt(build("tensor"), "source").export().requires_grad_(), pictures(1)
    adapter = driftwise.adapt(model, "tent", optimizer="sgd", lr=1.0)
    adapter(x)
    torch.distributions.Categorical(logits=model.train()(x).movedim(1, -1)).entropy().mean().backward()
    torch.testing.assert_close(adapter.export()[0][1].bias, model[0][1].bias - model[0][1].bias.grad)


def test_cotta_answers_with_its_teachers_mean_over_scales_and_learns_from_that():
    x, model = 4 * pictures(1, 64, 64) - 2, adapt("tensor", "source").export().train().requires_grad_()
    options = {"task": "segmentation", "optimizer": "sgd", "lr": 1.0, "restore_prob": 0, "teacher_momentum": 0}
    adapter = adapt("tensor", "cotta", confidence_threshold=1.0, **options)
    answer = adapter(x)
    with torch.no_grad():
        expected = averaged_over_scales(lambda view: model(view).movedim(1, -1), x).movedim(-1, 1)
    torch.testing.assert_close(answer, expected)
    nn.functional.cross_entropy(model(x), expected.softmax(1)).backward()
    torch.testing.assert_close(adapter.exported()[1].bias, model[1].bias - model[1].bias.grad)


def test_views_are_mapped_back_to_the_image():
    ramp = torch.linspace(0, 4, 64).expand(1, 1, 64, 64)
    x, sizes = torch.cat([ramp, ramp.transpose(2, 3)], 1), []

    def predict(view):
        sizes.append(view.shape[3])
        return view.movedim(1, -1)

    averaged = averaged_over_scales(predict, x, (0.5, 1, 2))
    torch.testing.assert_close(averaged.softmax(-1), x.movedim(1, -1).softmax(-1), atol=0.01, rtol=0)
    assert sorted(sizes) == [32, 32, 64, 64, 128, 128]


def test_pictures_of_a_tiny_scale_are_not_taken_for_blank():
    adapter, ramp = adapt("tensor", "dua"), torch.linspace(-0.006, 0.002, 64).expand(1, 3, 64, 64)
    adapter((pictures(1, 64, 64) - 0.5) / 255)
    assert adapter.momentum.decaying == 0.1
    adapter(ramp)
    assert adapter.momentum.decaying < 0.1
