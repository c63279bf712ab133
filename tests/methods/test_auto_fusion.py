"""Folding the correction into the convolutions changes nothing but rounding."""

import pytest
import timm
import torch
from tiny import TinyNet, source_data, stream_data, trained_net
from torch import nn

import driftwise
from driftwise.methods.auto import fusion
from driftwise.methods.auto.audit import Candidate

DARK = stream_data()[0][30:33]


class Tangled(nn.Module):
    """Only the convolutions `alone` and `grouped` may take in the BatchNorm after them."""

    def __init__(self):
        super().__init__()
        self.alone, self.grouped = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, padding=1, groups=2, padding_mode="reflect")
        self.skipped, self.twice, self.tied, self.twin, self.changed, self.left, self.right = (
            nn.Conv2d(4, 4, 1) for _ in range(7)
        )
        self.twin.weight = self.tied.weight
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))
        self.norms = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(8))
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        first, second, third, fourth, fifth, sixth, seventh, shared = self.norms
        x = second(self.grouped(first(self.alone(x)).relu_()))
        x = self.skipped(x)
        x = torch.cat([third(x), x], 2)
        x = self.twice(fourth(self.twice(x)))
        x = self.twin(fifth(self.tied(x)))
        x = seventh(self.normed(sixth(self.changed(x).relu_())))
        return self.head((shared(self.left(x)) + shared(self.right(x))).mean((2, 3)))


def fused_layers(adapter):
    names = {layer: name for name, layer in adapter.network.model.named_modules()}
    return {names[pair.convolution] for pair in adapter.fusion.pairs}


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (trained_net, {"conv1", "conv2", "conv3"}),
        (Tangled, {"alone", "grouped"}),
        (lambda: nn.Sequential(timm.layers.ConvNormAct(3, 4, 3), nn.Flatten(), nn.Linear(576, 5)), {"0.conv"}),
    ],
)
def test_each_candidate_answers_as_without_it_while_the_correction_moves(build, expected):
    torch.manual_seed(0)
    adapter = driftwise.adapt(build().eval(), source=source_data())
    assert fused_layers(adapter) == expected
    for x in DARK:
        adapter.alignment.undone.normal_(0, 0.2)
        unfused = adapter.copy()
        unfused.fusion = None
        # The last comes first too, so that kernels of the earlier correction would show.
        for candidate in torch.tensor([Candidate.ALL_LAYERS, *Candidate], dtype=x.dtype):
            ours, theirs = (each.corrected(x, candidate) for each in (adapter, unfused))
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_the_scaled_kernels_keep_within_their_room(monkeypatch):
    monkeypatch.setattr(fusion, "_MOST_WEIGHTS", 1100)
    assert fused_layers(driftwise.adapt(trained_net(), source=source_data())) == {"conv1", "conv2"}


def test_a_failed_pass_leaves_the_weights(monkeypatch):
    adapter = driftwise.adapt(trained_net(), source=source_data())
    before = adapter.frozen(DARK[0])
    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
        patches.setattr(TinyNet, "forward", lambda *_: 1 / 0)
        adapter.corrected(DARK[0], torch.tensor(3.0))
    assert torch.equal(adapter.frozen(DARK[0])[0], before[0])
    torch.testing.assert_close(adapter.corrected(DARK[0], torch.tensor(0.0)), before, atol=1e-4, rtol=1e-4)
