"""α-BN: You et al., "Test-time batch statistics calibration for covariate shift", 2021."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from driftwise.core import Adapter, Network, Statistics, captured, settings
from driftwise.core.model.normalization import BatchStatistics, Call, moments
from driftwise.core.state import Stored


class BlendedStatistics(Statistics):
    def __init__(self, layer: nn.Module, call: Call, alpha: float) -> None:
        super().__init__(layer, call)
        self.alpha = alpha

    def batch_share(self) -> float:
        return self.alpha

    def adapt(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        count = x[:, 0].numel()
        mean, var = self.layer.running_mean, self.layer.running_var
        if count > 1:
            (batch_mean, batch_var), share = moments(x), self.batch_share()
            mean, var = mean.lerp(batch_mean, share), var.lerp(batch_var * count / (count - 1), share)
        self.keep(mean, var, BatchStatistics.rate)
        return self.normalize(x, mean, var, weight, bias)


class AlphaBN(Adapter):
    """Normalises with a fixed blend of the source's and the batch's statistics."""

    name = "alpha_bn"
    stored = Stored("network")
    handles_multilabel = True
    dense_tasks = ("segmentation", "detection")

    @dataclass(frozen=True, kw_only=True)
    class Settings(settings.Settings):
        alpha: settings.Share = 0.1

    settings: Settings

    @property
    def uses_batch_statistics(self) -> bool:
        return self.settings.alpha >= 0.5

    def build(self, model: nn.Module) -> Network:
        self.network = Network(model, partial(BlendedStatistics, alpha=self.settings.alpha))
        self.network.require_batch_norm()
        return self.network

    @captured
    def step(self, x: Tensor) -> Tensor:
        return self.network(x)
