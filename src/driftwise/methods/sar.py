"""SAR: Niu et al., "Towards stable test-time adaptation in dynamic wild world", 2023."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from driftwise.core import BatchStatistics, Network, Optimizer, Shapes, captured
from driftwise.core.learning.losses import entropy, masked_mean
from driftwise.core.learning.teacher import anchor, restore_if
from driftwise.core.settings import NonNegative, OptimizerName
from driftwise.core.state import Stored
from driftwise.methods.filtering import Filtering
from driftwise.methods.presets import HIGH, MIDDLE, by_benchmark
from driftwise.methods.replaying import ReplaySettings


def is_top_layer(name: str) -> bool:
    """The last stage of a ResNet or a ViT, which SAR leaves frozen."""
    return name == "norm" or any(part in name for part in ("layer4", "blocks.9", "blocks.10", "blocks.11", "norm."))


class SAR(Filtering):
    """Sharpness-aware entropy minimisation on confident images, restoring the source weights when entropy vanishes."""

    name = "sar"
    stored = Stored("network", "optimizer", "average", "has_average", constant=("start",))
    handles_multilabel = True
    presets = by_benchmark(lr=(HIGH, MIDDLE, HIGH, MIDDLE, MIDDLE))

    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        optimizer: OptimizerName = "sgd"
        entropy_coeff: NonNegative = 0.4
        rho: NonNegative = 0.05
        reset_below: NonNegative = 0.2
        reset_clears_average: bool = False

    settings: Settings

    def build(self, model: nn.Module) -> Network:
        self.network = Network(model, BatchStatistics)
        trained = self.network.trainable(self.settings.layers, affine_only=True, skip=is_top_layer)
        self.optimizer = Optimizer(trained, self.settings)
        self.start = anchor(trained)
        self.build_memory()
        return self.network

    def allocate(self, shapes: Shapes) -> None:
        super().allocate(shapes)
        self.average = nn.Buffer(shapes.zeros())
        self.has_average = nn.Buffer(shapes.zeros(dtype=torch.bool))

    @captured
    def step(self, x: Tensor) -> Tensor:
        settings, trained, exemplars = self.settings, self.optimizer.trained, self.exemplars(x)
        logits = self.network(x)
        margin = settings.entropy_coeff * math.log(logits.shape[-1])
        entropies = entropy(logits)
        kept = entropies < margin
        first_loss = self.with_replay(masked_mean(entropies, kept), self.network, exemplars)
        pairs = zip(self.optimizer.gradients(first_loss), trained, strict=True)
        uphill = [torch.zeros_like(weight) if gradient is None else gradient for gradient, weight in pairs]

        with torch.no_grad():
            here = torch._foreach_mul(trained, 1.0)
            length = torch.stack(torch._foreach_norm(uphill)).norm()
            torch._foreach_add_(trained, torch._foreach_mul(uphill, settings.rho / (length + 1e-12)))
        entropies = entropy(self.network(x, "aside"))
        kept = kept & (entropies < margin)
        self.count(kept)
        loss = masked_mean(entropies, kept)
        gradients = self.optimizer.gradients(self.with_replay(loss, self.network, exemplars))
        with torch.no_grad():
            torch._foreach_copy_(trained, here)
        self.optimizer.step(gradients)

        updated = torch.where(self.has_average, 0.9 * self.average + 0.1 * loss.detach(), loss.detach())
        self.average.copy_(updated.where(kept.any(), self.average))
        self.has_average.logical_or_(kept.any())
        collapsed = self.has_average & (self.average < settings.reset_below)
        restore_if(collapsed, trained, list(self.start))
        if settings.reset_clears_average:
            self.has_average.logical_and_(~collapsed)
        return logits
