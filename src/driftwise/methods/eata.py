"""EATA: Niu et al., "Efficient test-time model adaptation without forgetting", 2022."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core import BatchStatistics, Network, Optimizer, Shapes, Source, captured
from driftwise.core.learning.losses import cross_entropy, entropy, masked_mean
from driftwise.core.learning.teacher import anchor
from driftwise.core.progress import with_progress
from driftwise.core.settings import Count, NonNegative, OptimizerName
from driftwise.core.state import Buffers, Stored
from driftwise.errors import DriftwiseError
from driftwise.methods.filtering import Filtering
from driftwise.methods.presets import HIGH, LOW, MIDDLE, by_benchmark
from driftwise.methods.replaying import ReplaySettings


class EATA(Filtering):
    """TENT on confident images unlike the recent ones, held near the source by a Fisher penalty."""

    name = "eata"
    stored = Stored("network", "optimizer", "average", constant=("start", "fisher"))
    presets = by_benchmark(lr=(MIDDLE, MIDDLE, HIGH, MIDDLE, LOW), epsilon=(0.4, 0.05, 0.4, 0.05, 0.6))

    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        lr: NonNegative = MIDDLE
        optimizer: OptimizerName = "sgd"
        entropy_coeff: NonNegative = 0.4
        epsilon: NonNegative = 0.4
        fisher_weight: NonNegative = 1.0
        fisher_samples: Count = 2000
        fisher_batch: Count = 64
        fisher_reduce: Literal["sum", "mean"] = "sum"

    settings: Settings

    def without_source(self) -> None:
        super().without_source()
        if self.settings.fisher_weight:
            raise DriftwiseError(
                f"{self.name} needs source data for its Fisher penalty. Pass source= (or --source), or set "
                "fisher_weight=0 to run without the penalty."
            )

    def build(self, model: nn.Module) -> Network:
        self.network = Network(model, BatchStatistics)
        trained = self.network.trainable(self.settings.layers, affine_only=True)
        self.optimizer = Optimizer(trained, self.settings)
        self.start = anchor(trained)
        self.fisher = Buffers(torch.zeros_like(parameter) for parameter in trained)
        self.build_memory()
        return self.network

    def allocate(self, shapes: Shapes) -> None:
        super().allocate(shapes)
        # All zeros until an image has been kept.
        self.average = nn.Buffer(shapes.zeros(shapes.classes))

    def prepare(self, source: Source) -> None:
        settings = self.settings
        if settings.fisher_weight:
            batches = source.shuffled(settings.fisher_samples).split(settings.fisher_batch)
            for rows in with_progress(f"{self.name}, computing Fisher weights", batches):
                logits = self.network(source.load(rows)[0], "aside")
                gradients = self.optimizer.gradients(cross_entropy(logits, logits.argmax(1)).mean())
                for fisher, gradient in zip(self.fisher, gradients, strict=True):
                    fisher += 0 if gradient is None else gradient.square()
            torch._foreach_div_(list(self.fisher), len(batches) if settings.fisher_reduce == "mean" else 1)
        super().prepare(source)

    @captured
    def step(self, x: Tensor) -> Tensor:
        return self.predict_and_learn(x)

    def predict_and_learn(self, x: Tensor) -> Tensor:
        settings = self.settings
        logits = self.network(x)
        entropies, probabilities = entropy(logits), logits.detach().softmax(1)
        margin = settings.entropy_coeff * math.log(logits.shape[1])
        has_average = self.average.any()
        novel = F.cosine_similarity(self.average[None], probabilities) < settings.epsilon
        kept = (entropies < margin) & (novel | ~has_average)
        self.count(kept)

        loss = masked_mean((margin - entropies.detach()).exp() * entropies, kept)
        if settings.fisher_weight:
            now, start, fisher = (
                torch.cat([t.flatten() for t in ts]) for ts in (self.optimizer.trained, self.start, self.fisher)
            )
            loss = loss + settings.fisher_weight * (fisher * (now - start).square()).sum()
        loss = self.with_replay(loss, self.network, self.exemplars(x))
        self.optimizer.minimize(loss, skip=None if settings.replay else ~kept.any())

        latest = masked_mean(probabilities, kept)
        updated = torch.where(has_average, 0.9 * self.average + 0.1 * latest, latest)
        self.average.copy_(updated.where(kept.any(), self.average))
        return logits
