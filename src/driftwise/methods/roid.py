"""ROID: Marsden et al., "Universal test-time adaptation through weight ensembling, diversity weighting, and prior
correction", 2024."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core import Adapter, BatchStatistics, Network, Optimizer, Shapes, captured
from driftwise.core.learning.losses import entropy, symmetric_cross_entropy
from driftwise.core.learning.teacher import anchor, move_towards
from driftwise.core.settings import Positive, Share, TrainingSettings
from driftwise.core.state import Stored
from driftwise.methods.presets import DOBLER


def spread_to_unit(values: Tensor) -> Tensor:
    """Scaled to run from 0 to 1 within the batch; all 0 where they are all equal, as in a batch of one."""
    low, high = values.aminmax()
    return (values - low) / (high - low).where(high > low, 1.0)


@dataclass(frozen=True, kw_only=True)
class WeightingSettings(TrainingSettings):
    temperature: Positive = 1 / 3
    probs_momentum: Share = 0.9
    consistency: bool = True
    prior_correction: bool = True


class ROID(Adapter):
    """Learns from diverse, certain images, drifts back towards the source, and corrects for the batch's class prior."""

    name = "roid"
    stored = Stored("network", "optimizer", "average", constant=("start",))
    presets = DOBLER

    @dataclass(frozen=True, kw_only=True)
    class Settings(WeightingSettings):
        source_momentum: Share = 0.99

    def needs_images(self) -> bool:
        return self.settings.consistency

    def export_notes(self) -> list[str]:
        note = "The export lacks the prior correction, which depends on each batch's predictions."
        return [note] if self.settings.prior_correction else []

    def build(self, model: nn.Module) -> Network:
        self.network = Network(model, BatchStatistics)
        self.optimizer = Optimizer(self.network.trainable(self.settings.layers, affine_only=True), self.settings)
        self.start = anchor(self.optimizer.trained)
        return self.network

    def allocate(self, shapes: Shapes) -> None:
        self.average = nn.Buffer(shapes.zeros(shapes.classes) + 1 / shapes.classes)

    @captured
    def step(self, x: Tensor) -> Tensor:
        settings = self.settings
        logits = self.network(x)
        with torch.no_grad():
            probabilities = logits.softmax(1)
            prior = probabilities.mean(0)
            diversity = spread_to_unit(1 - F.cosine_similarity(self.average[None], probabilities))
            kept = diversity >= diversity.mean()
            weights = kept * (diversity * spread_to_unit(-entropy(logits)) / settings.temperature).exp()
            self.average.lerp_(prior, 1 - settings.probs_momentum)

        clipped = logits.softmax(1).clamp(max=0.99)
        losses = -(clipped * (clipped / (1 - clipped) + 1e-5).log()).sum(1)
        if settings.consistency:
            view_logits = self.network(self.augment(x, soft=False), "aside", mask=kept)
            losses = losses + symmetric_cross_entropy(view_logits, logits)
        self.optimizer.minimize((weights * losses).mean())
        self.pull_back()

        if not settings.prior_correction:
            return logits
        smoothing = max(1 / len(x), 1 / len(prior)) / prior.max()
        return logits * (prior + smoothing) / (1 + smoothing * len(prior))

    def pull_back(self) -> None:
        move_towards(self.optimizer.trained, list(self.start), 1 - self.settings.source_momentum)
