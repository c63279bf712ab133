"""DeYO: Lee et al., "Entropy is not enough for test-time adaptation", 2024."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from driftwise.core import Adapter, BatchStatistics, Network, Optimizer, captured
from driftwise.core.learning.augmentation import shuffle_patches
from driftwise.core.learning.losses import entropy, masked_mean
from driftwise.core.settings import Count, NonNegative, Share, TrainingSettings
from driftwise.core.state import Stored
from driftwise.methods.presets import DOBLER
from driftwise.methods.sar import is_top_layer


class DeYO(Adapter):
    """Minimises the entropy of confident predictions that rest on shape: those that shuffling the patches destroys."""

    name = "deyo"
    stored = Stored("network", "optimizer")
    presets = DOBLER

    @dataclass(frozen=True, kw_only=True)
    class Settings(TrainingSettings):
        entropy_coeff: NonNegative = 0.5
        weight_coeff: NonNegative = 0.4
        plpd_threshold: Share = 0.2
        patch_grid: Count = 4

    settings: Settings

    def needs_images(self) -> bool:
        return True

    def build(self, model: nn.Module) -> Network:
        self.network = Network(model, BatchStatistics)
        trained = self.network.trainable(self.settings.layers, affine_only=True, skip=is_top_layer)
        self.optimizer = Optimizer(trained, self.settings)
        return self.network

    @captured
    def step(self, x: Tensor) -> Tensor:
        settings = self.settings
        logits = self.network(x)
        entropies, most_entropy = entropy(logits), math.log(logits.shape[1])
        with torch.no_grad():
            confident = entropies < settings.entropy_coeff * most_entropy
            shuffled = self.network(self.augment(x, shuffle_patches, grid=settings.patch_grid), "aside", mask=confident)
            drop = (logits.softmax(1) - shuffled.softmax(1)).gather(1, logits.argmax(1, keepdim=True))[:, 0]
            kept = confident & (drop > settings.plpd_threshold)
            weights = (settings.weight_coeff * most_entropy - entropies).exp() + drop.exp()
        self.optimizer.minimize(masked_mean(weights.where(kept, 0.0) * entropies, kept), skip=~kept.any())
        return logits
