"""RMT: Döbler et al., "Robust mean teacher for continual and gradual test-time adaptation", 2023."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from driftwise.core import Adapter, BatchStatistics, Memory, Network, Optimizer, Shapes, Source, captured
from driftwise.core.learning.losses import cosine_table, cross_entropy, one_hot, symmetric_cross_entropy
from driftwise.core.learning.teacher import update_teacher
from driftwise.core.progress import with_progress
from driftwise.core.settings import Count, NonNegative, Positive, Share, TrainingSettings
from driftwise.core.state import Stored
from driftwise.errors import DriftwiseWarning
from driftwise.methods.presets import LOW, MIDDLE, by_benchmark

_MOST_FOR_PROTOTYPES = 100_000


class RMT(Adapter):
    """A mean teacher with symmetric cross-entropy, a contrastive pull towards source prototypes, and replay."""

    name = "rmt"
    stored = Stored(
        "student",
        "teacher",
        "optimizer",
        "projector",
        "projector_optimizer",
        "cursor",
        constant=("memory", "prototypes"),
    )
    uses_source = uses_features = True
    presets = by_benchmark(
        lr=(MIDDLE, LOW, LOW, MIDDLE, MIDDLE),
        warmup_steps=[50_000] * 5,
        memory_size=(50_000, 10_000, 50_000, 10_000, 10_000),
    )

    @dataclass(frozen=True, kw_only=True)
    class Settings(TrainingSettings):
        lr: NonNegative = MIDDLE
        teacher_momentum: Share = 0.999
        temperature: Positive = 0.1
        projector_dim: Annotated[int, Field(ge=0)] = 128
        """0 leaves the features unprojected."""
        replay: bool = True
        memory_size: Count = 10_000
        source_batch: Count = 64
        warmup_steps: Annotated[int, Field(ge=0)] | None = None
        """None is one pass over the source data."""

    settings: Settings

    def without_source(self) -> None:
        warnings.warn(
            f"{self.name} has no source data, so it runs as a mean teacher alone: without its warm-up, replay and "
            "contrastive loss. Pass source= (or --source) for the published method.",
            DriftwiseWarning,
            stacklevel=4,
        )
        self.settings = replace(self.settings, replay=False, warmup_steps=0, projector_dim=0)

    def needs_images(self) -> bool:
        return True

    def export_notes(self) -> list[str]:
        return ["The export is RMT's teacher alone; the adapter adds the student's logits to the teacher's."]

    def build(self, model: nn.Module) -> Network:
        self.student, self.teacher = Network(model, BatchStatistics), Network(model, BatchStatistics)
        self.optimizer = Optimizer(self.student.trainable(self.settings.layers), self.settings)
        self.teacher.follow(self.student)
        self.memory = Memory(self.intake, self.random)
        return self.teacher

    def allocate(self, shapes: Shapes) -> None:
        width = self.settings.projector_dim
        layers = [nn.Linear(shapes.features, width), nn.ReLU(), nn.Linear(width, width)] if width else []
        self.projector = nn.Sequential(*layers).to(shapes.device, shapes.dtype)
        # Its own optimizer, because the warm-up must not count as steps of the projector's Adam.
        self.projector_optimizer = Optimizer(list(self.projector.parameters()), self.settings).to(shapes.device)
        self.prototypes = nn.Buffer(shapes.zeros(shapes.classes, shapes.features))
        self.cursor = nn.Buffer(shapes.zeros(dtype=torch.long))

    def prepare(self, source: Source) -> None:
        settings, order = self.settings, source.shuffled()
        counts = torch.zeros_like(self.prototypes[:, 0])
        batches = order[:_MOST_FOR_PROTOTYPES].split(settings.source_batch)
        for rows in with_progress(f"{self.name}, computing prototypes", batches):
            images, labels = source.load(rows)
            members = one_hot(labels, counts)
            self.prototypes.add_(members.T @ self.teacher.with_features(images, "aside")[0])
            counts += members.sum(0)
        self.prototypes.div_(counts.clamp(min=1)[:, None])

        steps = (
            math.ceil(len(source) / settings.source_batch) if settings.warmup_steps is None else settings.warmup_steps
        )
        for step in with_progress(f"{self.name}, warming up", range(1, steps + 1)):
            images, _ = source.load(order[self.next_rows(len(order))])
            loss = symmetric_cross_entropy(self.student(images, "aside"), self.teacher(images, "aside")).mean()
            self.optimizer.minimize(loss, lr_scale=step / steps)
            update_teacher(self.teacher, self.student, settings.teacher_momentum)
        if settings.replay:
            self.memory.store(source, order[: settings.memory_size])

    def next_rows(self, total: int) -> Tensor:
        rows = (self.cursor + torch.arange(self.settings.source_batch, device=self.cursor.device)) % total
        self.cursor.add_(self.settings.source_batch)
        return rows

    @captured
    def step(self, x: Tensor) -> Tensor:
        features, logits = self.student.with_features(x)
        view_features, view_logits = self.student.with_features(self.augment(x), "aside")
        targets = self.teacher(x)
        loss = 0.5 * (symmetric_cross_entropy(logits, targets) + symmetric_cross_entropy(view_logits, targets)).mean()
        if self.has_source:
            loss = loss + self.contrastive_loss(features, view_features)
        if self.settings.replay:
            images, labels = self.memory.take(self.next_rows(len(self.memory.images)), x)
            loss = loss + cross_entropy(self.student(images, "aside"), labels).mean()
        self.optimizer.minimize_with(self.projector_optimizer, loss)
        update_teacher(self.teacher, self.student, self.settings.teacher_momentum)
        return logits + targets

    def contrastive_loss(self, features: Tensor, view_features: Tensor) -> Tensor:
        # A class that the source data lacks has no prototype.
        closeness = cosine_table(features.detach(), self.prototypes).where(self.prototypes.any(1), -2.0)
        points = self.projector(torch.cat([self.prototypes[closeness.argmax(1)], features, view_features]))
        position = torch.arange(len(points), device=points.device)
        others = position[:, None] != position
        positives = others & ((position[:, None] - position) % len(features) == 0)
        scores = (cosine_table(points, points) / self.settings.temperature).where(others, -torch.inf)
        return -scores.log_softmax(1).where(positives, 0.0).sum() / (2 * len(points))
