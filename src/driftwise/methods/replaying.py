"""The simple replay that AR-TTA's Table 5 adds to TENT, EATA, SAR and CoTTA."""

from dataclasses import dataclass

from torch import Tensor

from driftwise.core import Adapter, Memory, Network, Source
from driftwise.core.learning.losses import cross_entropy
from driftwise.core.settings import Count, TrainingSettings
from driftwise.core.state import Stored
from driftwise.errors import DriftwiseError

Exemplars = tuple[Tensor, Tensor] | None


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(TrainingSettings):
    """`replay` adds the cross-entropy on a batch of class-balanced exemplars to the method's loss."""

    replay: bool = False
    memory_size: Count = 2000


class Replaying(Adapter):
    """A method that has the setting `replay`."""

    uses_source = True
    stored = Stored(constant=("memory",))
    memory: Memory

    def build_memory(self) -> None:
        self.memory = Memory(self.intake, self.random)

    def without_source(self) -> None:
        if self.settings.replay:
            raise DriftwiseError(f"{self.name} with replay needs labelled source data. Pass source= (or --source).")

    def prepare(self, source: Source) -> None:
        if self.settings.replay:
            self.memory.fill(source, self.settings.memory_size)

    def exemplars(self, x: Tensor) -> Exemplars:
        return self.memory.draw(x) if self.settings.replay else None

    def with_replay(self, loss: Tensor, network: Network, exemplars: Exemplars) -> Tensor:
        if exemplars is None:
            return loss
        images, labels = exemplars
        return loss + cross_entropy(network(images, "aside"), labels).mean()
