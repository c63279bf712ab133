"""A frozen export of `auto` keeps most of what its input filter gains, however the model begins."""

from functools import cache

import pytest
import torch
from timm.layers import BatchNormAct2d, StdConv2d
from tiny import layer_norm_net, source_data, stream_data, trained_net
from torch import nn

import driftwise
from driftwise.core.model.cloning import plain_copy
from driftwise.methods.auto.folding import fold_input_stage

pytestmark = pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning")
NOISY, LABELS = (part[14:27].flatten(0, 1) for part in stream_data())


def accuracy(logits):
    return 100 * (logits.argmax(1) == LABELS).float().mean().item()


def adapted(model, prepare=torch.clone):
    images, labels = source_data()
    adapter = driftwise.adapt(model, source=(prepare(images), labels))
    for batch in prepare(NOISY).split(10):
        adapter(batch)
    return adapter


class Recolouring(nn.Module):
    """Takes BGR images from -1 to 1."""

    def forward(self, x):
        return x.flip(1) / 2 + 0.5


class Cropping(nn.Module):
    """Takes images with a margin."""

    def forward(self, x):
        return x[..., 1:-1, 1:-1]


@pytest.mark.parametrize(
    ("start", "prepare"),
    [
        (nn.Identity(), torch.clone),
        (Recolouring(), lambda x: 2 * x.flip(1) - 1),
        (Cropping(), nn.ReflectionPad2d(1)),
    ],
    ids=["as it is", "recoloured", "cropped"],
)
def test_the_gain_is_kept_and_the_loss_is_measured(start, prepare):
    model = nn.Sequential(start, trained_net()).eval()
    with pytest.warns(driftwise.DriftwiseWarning, match=r"On the latest 100 images.* keeps \d+%"):
        exported = adapted(model, prepare).export()
    assert accuracy(exported(prepare(NOISY))) > accuracy(model(prepare(NOISY))) + 10
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in exported.modules())


def with_layer(name, layer):
    model = trained_net()
    layer.load_state_dict(getattr(model, name).state_dict(), strict=False)
    setattr(model, name, layer)
    return model.eval()


@cache
def noise_filter():
    adapter = adapted(trained_net())
    return adapter.stages.filter, adapter.input_shift, adapter._screen.look(NOISY)[2].colour


@pytest.mark.parametrize(
    "model",
    [
        layer_norm_net(),
        with_layer("bn1", nn.GroupNorm(2, 8)),
        with_layer("bn1", BatchNormAct2d(8)),
        with_layer("conv1", StdConv2d(3, 8, 3)),
        trained_net(torch.bfloat16),
    ],
    ids=["LayerNorm", "GroupNorm", "fused activation", "standardised weights", "bfloat16"],
)
@torch.no_grad()
def test_other_layers_take_the_filter_in(model):
    input_filter, shift, colour = noise_filter()
    filtered = input_filter(NOISY, colour)
    fold_input_stage(folded := plain_copy(model), input_filter, shift, NOISY.shape[1:])
    raw, wanted = NOISY.to(model.fc.weight), model(filtered.to(model.fc.weight))
    assert (folded(raw) - wanted).norm() < 0.7 * (model(raw) - wanted).norm()
