"""DUA: Mirza et al., "The norm must go on: dynamic unsupervised domain adaptation by normalization", 2022."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from driftwise.core import Adapter, Network, Statistics, captured, settings
from driftwise.core.model.normalization import Call, moments
from driftwise.core.state import Stored


class Momentum(nn.Module):
    """The share that the present batch gets in every layer's statistics."""

    stored = Stored("decaying")

    def __init__(self, start: float, least: float) -> None:
        super().__init__()
        self.decaying, self.least = nn.Buffer(torch.tensor(start)), least


class RunningStatistics(Statistics):
    def __init__(self, layer: nn.Module, call: Call, momentum: Momentum) -> None:
        super().__init__(layer, call)
        # In a tuple, since it belongs to the adapter.
        self._momentum = (momentum,)

    def adapt(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        (momentum,), count = self._momentum, x[:, 0].numel()
        if count > 1 and self.call.mode == "observe":
            mean, var = moments(x)
            rate = (momentum.decaying + momentum.least).clamp(max=1).to(self.mean.dtype)
            self.keep(mean, var * count / (count - 1), rate)
        return self.normalize(x, self.mean, self.var, weight, bias)


class DUA(Adapter):
    """Goes on with BatchNorm's running statistics, at a momentum that decays, and normalises with them.

    The authors' code updates them on augmented copies of an image, and predicts in another pass. Here one pass over
    the batch itself does both.
    """

    name = "dua"
    stored = Stored("network", "momentum")
    handles_multilabel = True
    dense_tasks = ("segmentation", "detection")

    @dataclass(frozen=True, kw_only=True)
    class Settings(settings.Settings):
        first_momentum: settings.Share = 0.1
        decay: settings.Share = 0.94
        least_momentum: settings.Share = 0.005

    settings: Settings

    def build(self, model: nn.Module) -> Network:
        self.momentum = Momentum(self.settings.first_momentum, self.settings.least_momentum)
        self.network = Network(model, partial(RunningStatistics, momentum=self.momentum))
        self.network.require_batch_norm()
        return self.network

    @captured
    def step(self, x: Tensor) -> Tensor:
        self.momentum.decaying.mul_(self.settings.decay)
        return self.network(x)
