"""NORM: Schneider et al., "Improving robustness against common corruptions by covariate shift adaptation", 2020."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from driftwise.core import Adapter, Network, captured, settings
from driftwise.core.model.normalization import Call
from driftwise.core.state import Stored
from driftwise.methods.alpha_bn import BlendedStatistics


class PriorStatistics(BlendedStatistics):
    def __init__(self, layer: nn.Module, call: Call, source_size: float) -> None:
        super().__init__(layer, call, alpha=0.0)
        self.source_size = source_size

    def batch_share(self) -> float:
        return self.call.images / (self.source_size + self.call.images)


class NORM(Adapter):
    """Blends the stored statistics, which count as `source_size` images, with those of the batch."""

    name = "norm"
    stored = Stored("network")
    handles_multilabel = True
    dense_tasks = ("segmentation", "detection")

    @dataclass(frozen=True, kw_only=True)
    class Settings(settings.Settings):
        source_size: settings.NonNegative = 128

    settings: Settings

    @property
    def uses_batch_statistics(self) -> bool:
        return self.settings.source_size <= 1

    def build(self, model: nn.Module) -> Network:
        self.network = Network(model, partial(PriorStatistics, source_size=self.settings.source_size))
        self.network.require_batch_norm()
        return self.network

    @captured
    def step(self, x: Tensor) -> Tensor:
        return self.network(x)
