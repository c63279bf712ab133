"""CMF: Lee and Chang, "Continual momentum filtering on parameter space for online test-time adaptation", 2024."""

from dataclasses import dataclass

from torch import nn

from driftwise.core import Shapes
from driftwise.core.learning.teacher import anchor, move_towards
from driftwise.core.settings import NonNegative, Share
from driftwise.core.state import Stored
from driftwise.methods.roid import ROID, WeightingSettings

# The number of scales and shifts in ViT-B, for which the noise was tuned.
_REFERENCE_SIZE = 38400


class CMF(ROID):
    """ROID, pulled towards a Kalman-filtered estimate of the weights instead of towards the source."""

    name = "cmf"
    stored = Stored("hidden", "variance")

    @dataclass(frozen=True, kw_only=True)
    class Settings(WeightingSettings):
        alpha: Share = 0.99
        gamma: Share = 0.99
        q_base: NonNegative = 0.005

    def allocate(self, shapes: Shapes) -> None:
        super().allocate(shapes)
        self.hidden = anchor(self.optimizer.trained)
        self.variance = nn.Buffer(shapes.zeros())

    def pull_back(self) -> None:
        settings, trained, hidden = self.settings, self.optimizer.trained, list(self.hidden)
        noise = settings.q_base * sum(parameter.numel() for parameter in trained) / _REFERENCE_SIZE
        move_towards(hidden, list(self.start), 1 - settings.alpha)
        predicted = settings.alpha**2 * self.variance + noise
        trust = ((1 - noise) / (predicted + 1 - noise)).clamp(min=0.89)
        trust = trust.where(trust < 0.9999, 1.0)
        self.variance.copy_(trust * predicted)
        move_towards(hidden, trained, 1 - trust)
        move_towards(trained, hidden, 1 - settings.gamma)
