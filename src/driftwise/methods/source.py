"""The frozen model: what every method has to beat."""

from torch import Tensor, nn

from driftwise.core import Adapter, Network, captured
from driftwise.core.state import Stored


class Frozen(Adapter):
    """The model as it is, with its stored statistics."""

    name = "source"
    stored = Stored("network")
    handles_multilabel = True
    dense_tasks = ("segmentation", "detection")

    def build(self, model: nn.Module) -> Network:
        self.network = Network(model)
        return self.network

    @captured
    def step(self, x: Tensor) -> Tensor:
        return self.network(x)
