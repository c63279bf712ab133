import warnings

import pytest
import torch
from dense_models import build, pictures
from tiny import source_data, stream_data, trained_net
from torch import nn

import driftwise
from driftwise import DriftwiseError, DriftwiseWarning
from driftwise.core.model.normalization import Call

BATCHES = stream_data()[0]
MEAN, STD = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.2, 0.25, 0.3]).view(3, 1, 1)


class Clips(nn.Module):
    """Folds the frames of normalised clips into the batch."""

    def __init__(self, frames_axis):
        super().__init__()
        self.net, self.axis = trained_net(), frames_axis

    def forward(self, x):
        frames = x.movedim(self.axis, 1).flatten(0, 1) * STD + MEAN
        return self.net(frames).unflatten(0, (len(x), -1)).mean(1)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("method", ["auto", "cotta", "artta", "roid", "lame", "deyo", "rmt"])
def test_clips_are_ordinary_input(method, axis):
    def clips(x, normalised=True):
        frames = (x - MEAN) / STD if normalised else (x * 255).round().byte()
        return torch.stack([frames, frames.flip(3)], axis)

    images, labels = source_data()
    options = {"source": (clips(images[:20]), labels[:20]), "normalization": (MEAN, STD)}
    options |= {"views": 2, "confidence_threshold": 1} if method == "cotta" else {}
    floats = driftwise.adapt(Clips(axis).eval(), method, **options)
    as_bytes = floats.copy()
    torch.testing.assert_close(as_bytes(clips(BATCHES[30], False)), floats(clips(BATCHES[30])), atol=1e-3, rtol=0)


@pytest.mark.parametrize("axis", [1, 2])
def test_assess_takes_clips(axis):
    def clips(x):
        return (torch.stack([x, x.flip(3)], 1) - MEAN).div(STD).movedim(1, axis)

    images, labels = source_data()
    source, dark = (clips(images[:60]), labels[:60]), clips(BATCHES[27:].flatten(0, 1))
    result = driftwise.assess(Clips(axis).eval(), source=source, data=dark, normalization=(MEAN, STD))
    assert result.adapted_accuracy > result.frozen_accuracy


def test_folded_rows_go_back_to_their_images():
    clips = torch.rand(2, 5, 3, 4, 4)
    assert torch.equal(Call(images=2).by_image(clips.flatten(0, 1)), clips.transpose(1, 2))
    assert Call(images=3).by_image(clips.flatten(0, 1)) is None


def test_layers_that_never_run_are_reported():
    model = nn.Sequential(nn.Conv2d(3, 5, 12))
    model[0].fused_away = nn.BatchNorm2d(5)
    with pytest.warns(DriftwiseWarning, match="norm can do nothing here: the model never calls"):
        driftwise.adapt(model, "norm")(BATCHES[0])


def test_input_that_is_never_learnt_from_is_reported():
    adapter = driftwise.adapt(trained_net(), "norm")
    with pytest.warns(DriftwiseWarning, match="learnt nothing from the last 25 batches"):
        for batch in BATCHES[:25]:
            adapter(batch / 255)


def test_lame_says_that_it_needs_batches():
    adapter = driftwise.adapt(trained_net(), "lame")
    with pytest.warns(DriftwiseWarning, match="lame can do nothing here"):
        for image in BATCHES[0].split(1):
            adapter(image)


@pytest.mark.parametrize(
    ("model", "method", "sizes", "expected"),
    [
        (trained_net, "tent", [1, 1, 10, 2, 2, 2], 1),
        (trained_net, "bn1", [10, 2, 2, 2], 1),
        (trained_net, "bn1", [10, 10, 2], 0),
        (trained_net, "norm", [1, 1, 1], 0),
        (lambda: build("tensor"), "bn1", [1, 1, 1], 0),
    ],
)
def test_very_small_batches_are_warned_of_once(model, method, sizes, expected):
    adapter = driftwise.adapt(model(), method)
    with warnings.catch_warnings(record=True, action="always") as said:
        for seed, size in enumerate(sizes):
            adapter(pictures(size, seed=seed))
    assert sum("statistics of each batch" in str(warning.message) for warning in said) == expected
    assert adapter.uses_batch_statistics == (method != "norm")


def test_a_classifiers_source_may_be_images_alone():
    images, labels = source_data()
    alone, labelled = (driftwise.adapt(trained_net(), "eata", source=s) for s in (images, (images, labels)))
    assert all(torch.equal(alone(batch), labelled(batch)) for batch in BATCHES[28:31])
    for method, options in (("rmt", {}), ("tent", {"replay": True})):
        with pytest.raises(DriftwiseError, match="needs the source data's labels"):
            driftwise.adapt(trained_net(), method, source=images, **options)
