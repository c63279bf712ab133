"""What `auto` promises, on the tiny network and on a little real data. benchmarks/gauntlet.py has the long runs."""

import math

import numpy as np
import pytest
import torch
from tiny import source_data, stream_data, trained_net
from torch import nn

import driftwise
from driftwise.core.input.screen import Screen
from driftwise.methods.auto import method
from driftwise.methods.auto.audit import Audit
from driftwise.methods.auto.colour import Colour
from driftwise.methods.auto.evidence import unexplained_share
from driftwise.methods.auto.input_filter import InputFilter
from driftwise.methods.auto.stage import AnswerStage, Setting
from driftwise.models import load_model

BATCHES, LABELS = stream_data()
CLEAN, NOISY, DARK = slice(0, 13), slice(14, 27), slice(27, 40)


def answers(predict, images, batch_size=10):
    return torch.cat([predict(batch) for batch in images.split(batch_size)])


def accuracy(predict, images, labels, batch_size=10):
    return 100 * (answers(predict, images, batch_size).argmax(1) == labels).float().mean().item()


def part(batches):
    return BATCHES[batches].flatten(0, 1), LABELS[batches].flatten()


def test_it_is_the_default_and_trains_nothing():
    adapter = driftwise.adapt(trained_net())
    assert (adapter.name, adapter.describe().trained_parameters) == ("auto", 0)


def test_without_a_shift_the_logits_are_the_frozen_models():
    images, _ = part(CLEAN)
    adapter = driftwise.adapt(trained_net(), source=source_data())
    torch.testing.assert_close(answers(adapter, images), trained_net()(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("batch_size", [1, 10])
@pytest.mark.parametrize("source", [source_data(), source_data()[0]], ids=["labelled", "images alone"])
def test_it_gains_under_a_shift(source, batch_size):
    images, labels = part(NOISY)
    adapter = driftwise.adapt(trained_net(), source=source, monitor=True)
    assert accuracy(adapter, images, labels, batch_size) > accuracy(trained_net(), images, labels) + 15
    assert adapter.status() == "adapting"


def test_it_lets_go_when_the_shift_ends():
    adapter = driftwise.adapt(trained_net(), source=source_data())
    answers(adapter, part(DARK)[0].repeat(5, 1, 1, 1))
    images, labels = (half[30:] for half in part(CLEAN))
    answers(adapter, part(CLEAN)[0][:30])
    assert accuracy(adapter, images, labels) >= accuracy(trained_net(), images, labels) - 2


def test_it_keeps_no_source_image():
    images, labels = source_data()
    state = driftwise.adapt(trained_net(), source=(images, labels)).state_dict()
    assert sum(tensor.numel() for tensor in state.values()) < images.numel() / 5


def test_it_aligns_a_model_with_group_norm():
    images, labels = source_data()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(432, 32), nn.GroupNorm(1, 32), nn.ReLU(), nn.Linear(32, 5))
    # Not pictures, so that no input filter does the work.
    rows = images.flatten(1)
    shifted = rows + torch.linspace(-2, 2, 432)
    adapter = driftwise.adapt(model, source=(rows, labels), label_memory=False)
    answers(adapter, shifted.repeat(2, 1))
    # The model is untrained, so its answers give the audit nothing to go by.
    adapted, _ = adapter.aligned_pass(shifted, torch.tensor(True))
    assert (adapted - model(rows)).norm() < 0.6 * (model(shifted) - model(rows)).norm()


@pytest.mark.parametrize(("distance", "explained", "share"), [(4, 1, 0.5), (1, 1, 0), (1, 9, 0), (0, 0, 0), (1, 0, 1)])
def test_the_unexplained_share(distance, explained, share):
    assert unexplained_share(torch.tensor(float(distance)), torch.tensor(float(explained))) == pytest.approx(
        share, abs=1e-5
    )


@pytest.mark.parametrize("size", [(12, 9), (150, 300)])
def test_a_filter_with_one_gain_is_the_plain_correction(size):
    x = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    adapter = driftwise.adapt(trained_net(), source=(x, torch.arange(2)))
    plain, filtering = adapter.input_stages
    for stage in (plain, filtering):
        stage.log_gain.fill_(0.7), stage.offset.fill_(0.2), stage.derive()
    colour = adapter._screen.judge(x).colour
    torch.testing.assert_close(filtering(x, colour), plain(x, colour), atol=1e-4, rtol=0)


def novelty_of(images, batch_size, source=None):
    adapter = driftwise.adapt(trained_net(), source=source)
    # With no picture before it, noise is taken for a scene.
    return torch.cat([adapter.forward_with_step(batch)[1].grounds.novelty for batch in images.split(batch_size)])


def noise(count):
    return torch.rand(count, 3, 12, 12, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("batch_size", [1, 4, 30])
def test_a_scene_counts_once_whatever_its_brightness(batch_size):
    frames = noise(3).repeat_interleave(10, 0) * torch.linspace(1, 0.5, 30)[:, None, None, None]
    assert novelty_of(frames, batch_size).tolist() == ([1] + [0] * 9) * 3


def test_a_slow_change_of_scene_counts():
    first, last = noise(2)
    frames = torch.stack([first.lerp(last, step) for step in torch.linspace(0, 1, 100)])
    assert novelty_of(frames, 1)[1:].count_nonzero() > 0


def test_a_background_that_the_source_shares_is_no_repeat():
    images = 0.8 * noise(121)[0] + 0.2 * noise(121)[1:]
    assert novelty_of(images[:20], 10).sum() == 1
    assert novelty_of(images[:20], 10, (images[20:], torch.arange(100) % 5)).sum() == 20


@pytest.fixture(scope="module")
def cifar(shared_data):
    """The model, and a function from a file's name to its first images as the model takes them."""
    model = load_model("builtin:resnet20", shared_data / "cifar10/resnet20.safetensors")

    def load(name, count):
        with np.load(shared_data / "cifar10" / name) as file:
            images = torch.from_numpy(file["images"][:count]).permute(0, 3, 1, 2) / 255
            return model.preprocessing.normalize(images), torch.from_numpy(file["labels"][:count]).long()

    return model.module.requires_grad_(False), load


@pytest.mark.parametrize("with_source", [True, False])
def test_long_runs_of_one_class_do_no_harm(cifar, with_source):
    model, load = cifar
    images, labels = load("test.npz", 2000)
    rows = torch.cat([(labels == label).nonzero()[:, 0] for label in (0, 3, 6)])
    adapter = driftwise.adapt(model, source=load("train.npz", 500) if with_source else None, label_memory=False)
    assert accuracy(adapter, images[rows], labels[rows]) >= accuracy(model, images[rows], labels[rows]) - 0.5


@pytest.mark.parametrize("with_source", [True, False])
def test_a_video_of_unshifted_scenes_does_no_harm(cifar, with_source):
    model, load = cifar
    images, labels = (part.repeat_interleave(25, 0) for part in load("test.npz", 20))
    frames = torch.stack([image.roll(index % 3, 2) for index, image in enumerate(images)])
    adapter = driftwise.adapt(model, source=load("train.npz", 500) if with_source else None, label_memory=False)
    assert accuracy(adapter, frames, labels) >= accuracy(model, frames, labels) - 0.5


def test_label_memory_gains_on_runs_and_keeps_still_without_them(cifar):
    model, load = cifar
    images, labels = load("test.npz", 400)
    frozen = model(images)
    torch.testing.assert_close(answers(driftwise.adapt(model), images).argmax(1), frozen.argmax(1))
    runs = labels.argsort(stable=True)
    assert accuracy(driftwise.adapt(model), images[runs], labels[runs]) > accuracy(model, images, labels) + 3


def test_it_undoes_heavy_noise(cifar):
    model, load = cifar
    images, labels = load("corrupted/gaussian_noise.npz", 300)
    adapter = driftwise.adapt(model, source=load("train.npz", 500))
    assert accuracy(adapter, images, labels) > accuracy(model, images, labels) + 30


def test_a_correction_that_harms_is_held_back(cifar, monkeypatch):
    model, load = cifar
    images, labels = load("corrupted/brightness.npz", 100)
    adapter = driftwise.adapt(model, source=load("train.npz", 200), monitor=True)
    for stage in (Colour, InputFilter):
        monkeypatch.setattr(stage, "derive", lambda own: own.acts.fill_(True))
        monkeypatch.setattr(stage, "forward", lambda _, x, colour: x + torch.arange(1024.0).view(32, 32).square().sin())
    assert accuracy(adapter, images, labels) >= accuracy(model, images, labels) - 1
    assert adapter.health.status == "holding back"


def audited(adapter, batches):
    """An audit of one correction, after each batch of the frozen and the corrected logits and features."""
    audit = Audit(2, Setting(adapter.shapes, (adapter.shapes.classes,), adapter.task.dense, *[None] * 5))
    audit.source = adapter.audit.source
    for outputs in batches:
        logits, features = map(torch.stack, zip(*outputs, strict=True))
        used = torch.ones(logits.shape[1])
        audit.observe(adapter.task, (torch.ones(2, dtype=torch.bool), logits, features), used, used.sum())
        audit.choose(presumed=torch.zeros(2, dtype=torch.bool))
        yield audit


def verdict(model, inputs, correct):
    """Whether the audit, without source data, follows a correction that is given as a function of the logits."""
    adapter = driftwise.adapt(model)
    adapter(inputs[:1])
    batches = [
        [(adapter.task.sampled(adapter.task.logits(each)), torch.zeros(10, 0)) for each in (logits, correct(logits))]
        for logits in model(inputs).split(10)
    ]
    *_, audit = audited(adapter, batches)
    return bool(audit.choice)


@pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning")
def test_a_correction_that_is_chance_alone_is_seldom_followed_however_often_it_is_judged():
    draws, followed = torch.Generator().manual_seed(0), 0
    adapter = driftwise.adapt(nn.Linear(5, 5), source=(torch.randn(50, 5, generator=draws), torch.arange(50) % 5))
    for _ in range(40):
        batches = [[(each, each) for each in 3 * torch.randn(2, 8, 5, generator=draws)] for _ in range(12)]
        followed += any(bool(audit.choice) for audit in audited(adapter, batches))
    # The level of the test is e to the power of minus its 1.4 nats.
    assert followed <= 40 * math.exp(-1.4)


@pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning")
def test_the_audit_takes_no_bias_towards_one_class_for_help():
    model, inputs = nn.Linear(4, 4).requires_grad_(False), torch.randn(200, 4, generator=torch.manual_seed(0))
    model.weight.copy_(torch.eye(4)), model.bias.zero_()
    assert verdict(model, inputs, lambda logits: logits + 3 * (logits == logits.amax(1, keepdim=True)))
    assert not verdict(model, inputs, lambda logits: logits + torch.tensor([9.0, 0, 0, 0]))


@pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning")
def test_the_audit_frees_a_model_that_is_sure_of_one_class():
    model, inputs = nn.Linear(4, 4).requires_grad_(False), torch.randn(200, 4, generator=torch.manual_seed(0))
    model.weight.copy_(torch.eye(4)), model.bias.copy_(torch.tensor([4.0, 0, 0, 0]))
    # The correction's margins are no larger than the frozen model's.
    assert verdict(model, inputs, lambda logits: 4 * (logits - model.bias))


@pytest.mark.parametrize(("away", "followed"), [(-2.0, True), (2.5, False)])
def test_a_push_towards_one_class_is_followed_only_if_the_features_come_nearer_to_the_source(away, followed):
    draws, labels = torch.Generator().manual_seed(0), torch.arange(300) % 2
    source, field = torch.randn(2, 300, 8, generator=draws)
    source[:, 0] += 2 * labels - 1
    source[:, -1], field[:, -1] = 0, 2
    head = nn.Linear(8, 2, bias=False).requires_grad_(False)
    head.weight.zero_()[:, 0] = torch.tensor([-0.3, 0.3])
    adapter = driftwise.adapt(nn.Sequential(head).eval(), source=(source, labels))
    push = torch.tensor([2.5, *[0] * 6, away])
    *_, audit = audited(adapter, [[(head(each), each) for each in (part, part + push)] for part in field.split(10)])
    assert audit.leads[1, 0, :2].min() > 0 > audit.leads[1, 0, 2]
    assert bool(audit.choice) == followed


def test_with_two_classes_no_correction_is_followed_without_source_data():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).requires_grad_(False).eval()
    with pytest.warns(driftwise.DriftwiseWarning, match="two classes"):
        assert not verdict(model, torch.randn(200, 2, generator=torch.manual_seed(0)), lambda logits: 2 * logits)


def test_with_two_classes_source_data_of_one_is_said_to_be_too_little():
    model, inputs = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval(), torch.randn(20, 2)
    with pytest.warns(driftwise.DriftwiseWarning, match="source images of both"):
        driftwise.adapt(model, source=(inputs, torch.zeros(20, dtype=torch.long)))(inputs)


@pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning")
def test_the_audit_takes_no_mask_of_one_class_for_help():
    model = nn.Conv2d(3, 3, 1, bias=False).requires_grad_(False)
    model.weight.copy_(torch.eye(3)[..., None, None])
    inputs = torch.randn(30, 3, 16, 16, generator=torch.manual_seed(0))
    assert verdict(model, inputs, lambda logits: 2 * logits)
    assert not verdict(model, inputs, lambda logits: logits + torch.tensor([9.0, 0, 0]).view(3, 1, 1))


def test_class_means_follow_a_shift_of_the_features_and_keep_still_without_one():
    draws = torch.Generator().manual_seed(0)
    means, labels = torch.randn(5, 32, generator=draws), torch.arange(600) % 5
    rows = means[labels] + 1.2 * torch.randn(600, 32, generator=draws)
    head = nn.Linear(32, 5).requires_grad_(False)
    head.weight.copy_(means), head.bias.copy_(-means.square().sum(1) / 2)
    model, shifted = nn.Sequential(head), rows[300:] + 0.6 * (means[0] - means[1:].mean(0))
    steady, moved = (driftwise.adapt(model, source=(rows[:300], labels[:300]), label_memory=False) for _ in range(2))
    torch.testing.assert_close(answers(steady, rows[300:]), model(rows[300:]), atol=1e-4, rtol=0)
    frozen = accuracy(model, shifted, labels[300:])
    assert accuracy(moved, shifted, labels[300:]) > frozen + 5
    with pytest.warns(driftwise.DriftwiseWarning, match=r"keeps \d+% of that change"):
        assert accuracy(moved.export(), shifted, labels[300:]) > frozen + 5


def test_class_means_keep_still_where_one_class_fills_the_stream():
    draws = torch.Generator().manual_seed(0)
    means, labels = torch.randn(5, 32, generator=draws), torch.arange(300) % 5
    source, shown = (means[own] + torch.randn(300, 32, generator=draws) for own in (labels, 0 * labels))
    head = nn.Linear(32, 5).requires_grad_(False)
    head.weight.copy_(means), head.bias.copy_(-means.square().sum(1) / 2)
    adapter = driftwise.adapt(nn.Sequential(head), source=(source, labels), label_memory=False)
    shown = shown + torch.randn(32, generator=draws) / 2 + means[0]
    torch.testing.assert_close(answers(adapter, shown), head(shown), atol=1e-4, rtol=0)
    assert adapter.stages.class_means.gain() > 0.1, "The means should have had a gain."


def trembling(image, count, seed=0):
    return image + 0.03 * torch.randn(count, *image.shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("batch_size", [1, 10])
@pytest.mark.parametrize("between", ["sensor noise", "other scenes in the dark"])
def test_a_returning_scene_is_answered_as_before(cifar, between, batch_size):
    model, load = cifar
    images, _ = load("test.npz", 41)
    scene = trembling(images[0], 10)
    dark = trembling(images[0] * 0 - 1.9, 40) if between == "sensor noise" else 0.05 * images[1:] - 1.8
    adapter = driftwise.adapt(model, source=load("train.npz", 100), monitor=True)
    answers(adapter, torch.cat([scene, dark]), batch_size)
    assert (adapter.health.status == "input unusable") == (between == "sensor noise")
    assert torch.equal(answers(adapter, scene, batch_size).argmax(1), model(scene).argmax(1))


@pytest.mark.parametrize("turned", [False, True])
def test_a_fine_weave_is_no_blackout(turned):
    rows = torch.arange(32.0)[:, None].expand(1, 3, 32, 32)
    weave = 0.5 + 0.2 * (-1) ** rows + 0.05 * torch.randn(rows.shape, generator=torch.manual_seed(0))
    adapter = driftwise.adapt(trained_net())
    screen = Screen(adapter.try_input_size(rows), adapter.intake)
    assert not any(screen(rows / 32)[:2])
    assert not any(screen(weave.mT if turned else weave)[:2])
    assert screen(torch.rand(rows.shape))[1] and screen(torch.full(rows.shape, 0.3))[0]


def test_a_frame_of_static_leaves_the_correction_alone(cifar):
    model, load = cifar
    images, _ = load("corrupted/contrast.npz", 70)
    plain = driftwise.adapt(model, source=load("train.npz", 100))
    answers(plain, images[:50])
    disturbed = plain.copy()
    disturbed(2 * torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)) - 1)
    torch.testing.assert_close(answers(disturbed, images[50:]), answers(plain, images[50:]), atol=0.05, rtol=0)


def test_label_memory_settles_a_doubtful_answer_and_leaves_a_clear_one():
    model = nn.Sequential(nn.Linear(4, 4, bias=False)).requires_grad_(False)
    model[0].weight.copy_(torch.eye(4))
    run = torch.tensor([8.0, 0, 0, 0]) + torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
    with pytest.warns(driftwise.DriftwiseWarning, match="stores no statistics"):
        adapter = driftwise.adapt(model)
        answers(adapter, torch.cat([part.roll(turn, 1) for turn, part in enumerate(run.split(80))]))
    doubtful, clear = torch.tensor([[4.0, 4.5, 0, 0]]), torch.tensor([[0.0, 6, 0, 0]])
    assert (adapter.copy()(doubtful).argmax(), adapter(clear).argmax()) == (0, 1)


def test_streams_that_need_one_plain_pass_share_it():
    together, passes = driftwise.adapt(trained_net(), source=source_data()), []
    alone = {name: together.copy() for name in "ab"}
    together.network.model.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    clean, noisy = (part(each)[0].repeat(4, 1, 1, 1).split(10) for each in (CLEAN, NOISY))
    for a, b in zip(clean, noisy, strict=True):
        logits = together(torch.cat([a, b]), stream=["a"] * 10 + ["b"] * 10)
        torch.testing.assert_close(logits, torch.cat([alone["a"](a), alone["b"](b)]), atol=1e-3, rtol=0)
    assert 20 in passes


class Clips(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = trained_net()

    def forward(self, x):
        return self.net(x.flatten(0, 1)).unflatten(0, x.shape[:2]).mean(1)


@pytest.mark.parametrize("frames", [2, 3])
def test_layers_that_get_several_rows_of_each_clip_are_calibrated(frames):
    images, labels = source_data()
    adapter = driftwise.adapt(Clips().eval(), source=(torch.stack([images] * frames, 1), labels))
    answers(adapter, torch.stack([part(DARK)[0]] * frames, 1))
    assert adapter.alignment.acts.any()


def test_a_single_frame_gets_at_most_two_passes_and_a_settled_one_mostly_one(cifar):
    model, load = cifar
    adapter, passes = driftwise.adapt(model, source=load("train.npz", 200), monitor=True), []
    images, _ = load("corrupted/gaussian_noise.npz", 660)
    answers(adapter, images[:1], 1)
    adapter.network.model.register_forward_hook(lambda *_: passes.append(passes.pop() + 1))
    for batch in (*images[1:30].split(1), *images[30:600].split(30), *images[600:].split(1)):
        passes.append(0)
        adapter(batch)
    # The frame from which the layers first learn may need a third.
    assert sorted(passes[:29])[-2] == 2
    assert sum(passes[-30:]) < 40


def test_a_plain_large_shift_is_acted_on_within_a_few_frames(cifar):
    model, load = cifar
    adapter = driftwise.adapt(model, source=load("train.npz", 200), monitor=True)
    images, _ = load("test.npz", 110)
    answers(adapter, images[:100])
    answers(adapter, 0.15 * images[100:106] - 1.5, 1)
    assert adapter.health.status == "adapting"


class FirstClass(AnswerStage):
    name, title = "first_class", "the first class"

    @staticmethod
    def suits(setting):
        return True

    def learn(self, logits, features, novelty, usable):
        self.acts.fill_(True)

    def forward(self, logits, features, usable, foreign):
        return logits + 1000 * (torch.arange(logits.shape[1]) == 0)


def test_a_new_stage_needs_only_its_entry_in_the_list(monkeypatch, tmp_path):
    monkeypatch.setattr(method, "STAGES", (*method.STAGES[:-1], FirstClass))
    adapter = driftwise.adapt(trained_net(), source=source_data())
    adapter(BATCHES[0])
    adapter.save(tmp_path / "state")
    assert not driftwise.load(tmp_path / "state", trained_net())(BATCHES[1, :1]).argmax(1).any()
    assert adapter.status() == "adapting"


def test_a_subclass_may_change_the_logits_of_its_step():
    class Reversed(driftwise.methods.Auto):
        def step(self, x):
            return -super().step(x)

    own, plain = (
        kind(trained_net(), source=source_data(), monitor=True) for kind in (Reversed, driftwise.methods.Auto)
    )
    torch.testing.assert_close(answers(own, part(NOISY)[0]), -answers(plain, part(NOISY)[0]))
