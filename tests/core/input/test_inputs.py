import numpy as np
import pytest
import torch
from tiny import source_data, stream_data, trained_net
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import driftwise
from driftwise import DriftwiseError, DriftwiseWarning
from driftwise.core.state import snapshot, state_of
from driftwise.methods import METHODS

BATCHES, _ = stream_data()
BATCH = BATCHES[0]
MEAN, STD = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.2, 0.25, 0.3]).view(3, 1, 1)


class TakesNormalised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = trained_net(torch.float64)

    def forward(self, x):
        return self.net(x * STD + MEAN)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((BATCH * 255).byte(), r"uint8.*normalization=\(mean, std\)"),
        (BATCH * 255, "Divide 0–255 images by 255"),
        (BATCH.permute(0, 2, 3, 1), r"permute\(0, 3, 1, 2\)"),
        (BATCH.permute(0, 2, 3, 1).numpy(), r"permute\(0, 3, 1, 2\)"),
        (BATCH[0], r"image\[None\]"),
        (BATCH[:, :2], "channels and size"),
        ((BATCH, torch.zeros(10)), "without labels"),
        (BATCH.long(), "int64"),
        (torch.tensor(1.0), "shape"),
    ],
)
def test_refused_input_changes_nothing(batch, message):
    adapter = driftwise.adapt(trained_net(), "tent", monitor=True)
    adapter(BATCH)
    before = snapshot(state_of(adapter))
    with pytest.raises(DriftwiseError, match=message):
        adapter(batch)
    torch.testing.assert_close(state_of(adapter), dict(before), atol=0, rtol=0)


def test_other_forms_of_a_batch_give_the_same_logits():
    expected = driftwise.adapt(trained_net(), "bn1")(BATCH)
    forms = [
        BATCH.numpy(),
        BATCH.double(),
        (BATCH * 255).round().byte(),
        BATCH.contiguous(memory_format=torch.channels_last),
    ]
    for form in [*forms, BATCH.clone().requires_grad_(), np.ascontiguousarray(BATCH.numpy()[::-1])[::-1]]:
        torch.testing.assert_close(driftwise.adapt(trained_net(), "bn1", normalization=(0, 1))(form), expected)


def test_an_empty_batch_has_the_models_width():
    assert driftwise.adapt(trained_net(), "tent")(BATCH[:0]).shape == (0, 5)


def test_a_model_that_takes_0_to_255_can_say_so():
    for options in ({"normalization": (0, 1 / 255)}, {"source": (BATCH * 255, torch.zeros(10))}):
        assert driftwise.adapt(trained_net(), "tent", **options)(BATCH * 255).isfinite().all()


def test_augmenting_methods_need_to_know_the_normalisation():
    with pytest.raises(DriftwiseError, match="augments images in"):
        driftwise.adapt(TakesNormalised(), "cotta")((BATCH - MEAN) / STD)
    with pytest.raises(DriftwiseError, match="once its normalisation is undone"):
        driftwise.adapt(TakesNormalised(), "tent", normalization=(MEAN, STD))(BATCH * 255)
    with pytest.raises(DriftwiseError, match="std above 0"):
        driftwise.adapt(trained_net(), "tent", normalization=([0.5] * 3, [0.2] * 2))


@pytest.mark.parametrize(
    ("method", "options"), [("cotta", {"confidence_threshold": 1}), ("artta", {"replay": "concat"})]
)
def test_augmentations_see_unnormalised_images(method, options):
    images, labels = source_data(torch.float64)
    options = {**options, "optimizer": "sgd", "teacher_momentum": 0.5}
    plain = driftwise.adapt(trained_net(torch.float64), method, source=(images, labels), **options)
    source = ((images - MEAN) / STD, labels)
    normalised = driftwise.adapt(TakesNormalised(), method, source=source, normalization=(MEAN, STD), **options)
    for batch in BATCHES[:3].double():
        torch.testing.assert_close(normalised((batch - MEAN) / STD), plain(batch))


def test_bad_frames_are_reported():
    adapter, batch = driftwise.adapt(trained_net(), "tent", monitor=True), BATCH.clone()
    batch[3, 1, 5, 5], batch[7, 0, 0, 0] = torch.nan, -torch.inf
    with pytest.warns(DriftwiseWarning, match=r"Rows \[3, 7\]"):
        assert adapter(batch).isnan().any(1).nonzero().flatten().tolist() == [3, 7]
    with pytest.warns(DriftwiseWarning):
        assert adapter(batch * torch.nan).isnan().all()
    assert adapter.health.rejected == 12


def test_a_stuck_or_dark_camera_at_batch_size_one_is_not_learnt():
    adapter, reference = (driftwise.adapt(trained_net(), "tent", lr=0.01) for _ in range(2))
    reference(BATCH[:1])
    for _ in range(20):
        adapter(BATCH[:1])
    for _ in range(20):
        adapter(torch.rand(1, 3, 12, 12) * 3 / 255)
    assert torch.equal(adapter(BATCHES[1]), reference(BATCHES[1]))


def test_replay_follows_a_change_of_image_size():
    adapter = driftwise.adapt(trained_net(), "artta", source=source_data())
    assert adapter(torch.rand(4, 3, 16, 20)).isfinite().all()


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(*source_data(), strict=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.numpy(), y.tolist()),
        TensorDataset,
        lambda x, y: list(zip(x, y.tolist(), strict=True)),
        lambda x, y: DataLoader(TensorDataset(x, y), 7, shuffle=True),
        lambda x, y: DataLoader(
            TensorDataset(x.repeat(2, 1, 1, 1), y.repeat(2)), 7, sampler=SubsetRandomSampler(range(200))
        ),
        lambda x, y: Streamed(),
    ],
)
def test_every_form_of_source_data_gives_the_same_adapter(form):
    model, draws = trained_net(), torch.get_rng_state()
    ours, theirs = (driftwise.adapt(model, "eata", source=s) for s in (form(*source_data()), source_data()))
    assert torch.equal(draws, torch.get_rng_state())
    torch.testing.assert_close(state_of(ours), state_of(theirs))


def test_the_memory_is_balanced_and_held_as_bytes_where_that_is_exact():
    images, labels = source_data()
    skewed = torch.cat([(labels == 0).nonzero()[:, 0], torch.arange(30)])
    memory = driftwise.adapt(
        trained_net(), "artta", source=TensorDataset(images[skewed], labels[skewed]), memory_size=52
    ).memory
    assert memory.labels.bincount().tolist() == [11, 11, 10, 10, 10]
    assert memory.images.dtype == torch.uint8
    assert driftwise.adapt(trained_net(), "artta", source=(images * 0.77, labels)).memory.images.dtype == torch.float32


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((BATCH, torch.arange(10)), "label 5. Number the model's classes 0 to 4"),
        ((BATCH, torch.zeros(9)), "as many labels"),
        ((BATCH, ["cat"] * 10), "as numbers"),
        ((BATCH[:0], torch.zeros(0)), "empty"),
        ((BATCH * torch.nan, torch.zeros(10)), "NaN"),
        ((BATCH, torch.eye(10)), "multilabel=True"),
        (BATCH, "needs the source data's labels"),
        ("images/", "must be images, or a pair"),
        (["a.png", "b.png", "c.png"], "with tensors as images"),
        (TensorDataset(BATCH), "needs the source data's labels"),
    ],
)
def test_bad_source_data_is_explained(source, message):
    with pytest.raises(DriftwiseError, match=message):
        driftwise.adapt(trained_net(), "artta", source=source)


def test_methods_say_when_they_lack_source_data():
    for method, options in (("eata", {}), ("tent", {"replay": True})):
        with pytest.raises(DriftwiseError, match="Pass source="):
            driftwise.adapt(trained_net(), method, **options)
    with pytest.warns(DriftwiseWarning, match="without replay"):
        assert driftwise.adapt(trained_net(), "artta").settings.replay == "none"


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("tnet", {}, "Did you mean 'tent'"),
        ("artta", {"gama": 1}, "Did you mean 'gamma'.*beta_init, beta_rate"),
        ("bn1", {"lr": 1}, "It has no settings"),
        ("tent", {"lr": -1}, "tent.lr cannot be -1"),
        ("tent", {"lr": "nan"}, "tent.lr cannot be 'nan'"),
        ("tent", {"optimizer": "lion"}, "'sgd' or 'adam'"),
        ("tent", {"preset": "mnist"}, "cifar10c"),
    ],
)
def test_bad_settings_are_explained(method, settings, message):
    with pytest.raises(DriftwiseError, match=message):
        driftwise.adapt(trained_net(), method, **settings)


def test_settings_may_be_text_and_override_a_preset():
    settings = METHODS["artta"].configure(preset="cifar101", lr="1e-2", affine_only="True", layers="a, b.c")
    assert (settings.gamma, settings.lr, settings.affine_only, settings.layers) == (0.1, 0.01, True, ("a", "b.c"))
    for method in METHODS.values():
        assert all(method.configure(preset=preset) for preset in method.presets)
