"""CoTTA: Wang et al., "Continual test-time domain adaptation", 2022."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from driftwise.core import BatchStatistics, Network, Optimizer, captured
from driftwise.core.learning.losses import soft_cross_entropy
from driftwise.core.learning.teacher import update_teacher
from driftwise.core.settings import Count, NonNegative, Share
from driftwise.core.state import Stored
from driftwise.methods.presets import LOW, MIDDLE, by_benchmark
from driftwise.methods.replaying import Replaying, ReplaySettings


class CoTTA(Replaying):
    """A mean teacher that averages many views where the source model is unsure; weights return to it at random."""

    name = "cotta"
    stored = Stored("student", "teacher", "frozen", "optimizer")
    handles_multilabel = True
    presets = by_benchmark(lr=(MIDDLE, LOW, MIDDLE, MIDDLE, MIDDLE))

    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        lr: NonNegative = MIDDLE
        teacher_momentum: Share = 0.999
        restore_prob: Share = 0.01
        confidence_threshold: Share = 0.92
        augment: bool = True
        views: Count = 32
        views_per_call: Count = 32

    settings: Settings

    def needs_images(self) -> bool:
        return self.settings.augment

    def build(self, model: nn.Module) -> Network:
        self.student, self.teacher, self.frozen = (Network(model, BatchStatistics) for _ in range(3))
        self.optimizer = Optimizer(self.student.trainable(self.settings.layers), self.settings)
        self.teacher.follow(self.student)
        self.build_memory()
        return self.teacher

    def export_notes(self) -> list[str]:
        note = "The export is CoTTA's teacher, without the averaging over augmented views."
        return [note] if self.settings.augment else []

    def step(self, x: Tensor) -> Tensor:
        unsure = self.settings.augment and float(self.source_confidence(x)) < self.settings.confidence_threshold
        targets = self.averaged_views(x) if unsure else self.teach(x)
        self.learn(x, targets)
        return targets

    @captured
    def source_confidence(self, x: Tensor) -> Tensor:
        return self.frozen(x).softmax(-1).amax(-1).mean()

    @captured
    def teach(self, x: Tensor) -> Tensor:
        return self.teacher(x)

    @captured
    def averaged_views(self, x: Tensor) -> Tensor:
        views = self.augment(x, views=self.settings.views).split(self.settings.views_per_call * len(x))
        logits = torch.cat([self.teacher(part, "aside", views=len(part) // len(x)) for part in views])
        return logits.unflatten(0, (self.settings.views, -1)).mean(0)

    @captured
    def learn(self, x: Tensor, targets: Tensor) -> Tensor:
        loss = soft_cross_entropy(self.student(x), targets.softmax(-1)).mean()
        self.optimizer.minimize(self.with_replay(loss, self.student, self.exemplars(x)))
        update_teacher(self.teacher, self.student, self.settings.teacher_momentum)
        if self.settings.restore_prob:
            self.restore_at_random()
        return loss

    @torch.no_grad()
    def restore_at_random(self) -> None:
        for (name, weight), original in zip(self.student.named_parameters(), self.frozen.parameters(), strict=True):
            if weight.requires_grad and name.endswith((".weight", ".bias")):
                weight.copy_(
                    torch.where(self.random.chance(self.settings.restore_prob, *weight.shape), original, weight)
                )

    def exported(self) -> nn.Module:
        # The teacher may have seen augmented views only; the student sees every test batch as it is.
        return self.teacher.export(statistics_of=self.student)
