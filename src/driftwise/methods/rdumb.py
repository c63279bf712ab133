"""RDumb: Press et al., "RDumb: a simple approach that questions our progress in continual test-time adaptation"."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from driftwise.core import Shapes, captured
from driftwise.core.learning.teacher import restore_if
from driftwise.core.settings import Count, NonNegative, OptimizerName
from driftwise.core.state import Stored
from driftwise.methods.eata import EATA
from driftwise.methods.presets import LARGE_IMAGES


class RDumb(EATA):
    """EATA without its penalty, started afresh at fixed intervals."""

    name = "rdumb"
    stored = Stored("batches")
    presets: ClassVar = {"imagenetc": {**LARGE_IMAGES, "epsilon": 0.05}, "domainnet": {**LARGE_IMAGES, "epsilon": 0.1}}

    @dataclass(frozen=True, kw_only=True)
    class Settings(EATA.Settings):
        lr: NonNegative = 1e-3
        optimizer: OptimizerName = "adam"
        fisher_weight: NonNegative = 0.0
        reset_every: Count = 1000

    settings: Settings

    def allocate(self, shapes: Shapes) -> None:
        super().allocate(shapes)
        self.batches = nn.Buffer(shapes.zeros(dtype=torch.long))

    @captured
    def step(self, x: Tensor) -> Tensor:
        logits = self.predict_and_learn(x)
        due = self.batches.add_(1) % self.settings.reset_every == 0
        restore_if(due, self.optimizer.trained, list(self.start))
        self.optimizer.clear(due)
        self.average.mul_(~due)
        return logits
