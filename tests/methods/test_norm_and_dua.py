"""Each rule against torch's own running statistics, on one layer."""

import copy

import torch
from torch import nn

import driftwise

BATCHES = (1 + 2 * torch.rand(3, 2, 3, 4, 4, dtype=torch.float64)).unbind()


def after_update(layer, x, momentum):
    layer.momentum = momentum
    layer.train()(x)
    return layer.eval()(x)


def test_norm_gives_the_stored_statistics_their_share():
    layer = nn.BatchNorm2d(3).double().eval()
    adapter = driftwise.adapt(layer, "norm")
    for x in BATCHES:
        torch.testing.assert_close(adapter(x), after_update(copy.deepcopy(layer), x, 2 / (128 + 2)))


def test_duas_momentum_decays():
    layer = nn.BatchNorm2d(3).double().eval()
    adapter = driftwise.adapt(copy.deepcopy(layer), "dua")
    for step, x in enumerate(BATCHES, 1):
        torch.testing.assert_close(adapter(x), after_update(layer, x, 0.1 * 0.94**step + 0.005), atol=1e-6, rtol=0)
    torch.testing.assert_close(adapter.export().running_var, layer.running_var)
