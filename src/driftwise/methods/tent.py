"""TENT: Wang et al., "Tent: fully test-time adaptation by entropy minimization", 2021."""

from dataclasses import dataclass

from torch import Tensor, nn

from driftwise.core import BatchStatistics, Network, Optimizer, captured
from driftwise.core.learning.losses import entropy
from driftwise.core.settings import NonNegative
from driftwise.core.state import Stored
from driftwise.methods.presets import LOW, MIDDLE, by_benchmark
from driftwise.methods.replaying import Replaying, ReplaySettings


class TENT(Replaying):
    """Trains the normalisation layers' scale and shift to make the predictions more confident."""

    name = "tent"
    stored = Stored("network", "optimizer")
    handles_multilabel = True
    dense_tasks = ("segmentation",)
    presets = by_benchmark(lr=(LOW, LOW, MIDDLE, LOW, LOW))

    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        lr: NonNegative = LOW

    settings: Settings

    def build(self, model: nn.Module) -> Network:
        self.network = Network(model, BatchStatistics)
        self.optimizer = Optimizer(self.network.trainable(self.settings.layers, affine_only=True), self.settings)
        self.build_memory()
        return self.network

    @captured
    def step(self, x: Tensor) -> Tensor:
        logits = self.network(x)
        self.optimizer.minimize(self.with_replay(entropy(logits).mean(), self.network, self.exemplars(x)))
        return logits
