"""BN-1: Schneider et al., "Improving robustness against common corruptions by covariate shift adaptation", 2020."""

from torch import Tensor, nn

from driftwise.core import Adapter, BatchStatistics, Network, captured
from driftwise.core.state import Stored


class BN1(Adapter):
    """Normalises each batch with its own statistics, and trains nothing."""

    name = "bn1"
    stored = Stored("network")
    handles_multilabel = True
    dense_tasks = ("segmentation", "detection")

    def build(self, model: nn.Module) -> Network:
        self.network = Network(model, BatchStatistics)
        self.network.require_batch_norm()
        return self.network

    @captured
    def step(self, x: Tensor) -> Tensor:
        return self.network(x)
