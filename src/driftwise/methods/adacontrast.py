"""AdaContrast: Chen et al., "Contrastive test-time adaptation", 2022."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core import Adapter, BatchStatistics, Network, Optimizer, Shapes, captured
from driftwise.core.learning.augmentation import strong_view, weak_view
from driftwise.core.learning.losses import cross_entropy
from driftwise.core.learning.teacher import update_teacher
from driftwise.core.model.layers import select_parameters
from driftwise.core.settings import Count, Names, NonNegative, OptimizerName, Positive, Share, TrainingSettings
from driftwise.core.state import Stored

# The bank grows by whole batches until it has `queue_size` rows, so it may end up to a batch longer.
_BANK_SLACK = 1024


class AdaContrast(Adapter):
    """Self-training on labels refined by neighbours, with a contrastive loss. It predicts after each update."""

    name = "adacontrast"
    stored = Stored(
        "student",
        "teacher",
        "optimizer",
        "head_optimizer",
        "keys",
        "key_labels",
        "bank_features",
        "bank_probabilities",
        "bank_size",
        "bank_pointer",
        "seen",
    )
    uses_features = True
    presets: ClassVar = {
        "domainnet": {"weak_crop": 0.875, "strong_area": 0.2, "head": ("encoder.0.fc", "encoder.1", "fc")}
    }

    @dataclass(frozen=True, kw_only=True)
    class Settings(TrainingSettings):
        lr: NonNegative = 2e-4
        optimizer: OptimizerName = "sgd"
        nesterov: bool = True
        weight_decay: NonNegative = 1e-4
        head: Names = ()
        """Layers that train at ten times the rate."""
        teacher_momentum: Share = 0.999
        temperature: Positive = 0.07
        queue_size: Count = 16384
        neighbours: Annotated[int, Field(ge=1, le=_BANK_SLACK)] = 10
        refine_after: Count = 1024
        weak_crop: Share = 1.0
        strong_area: Share = 1.0

    settings: Settings

    def needs_images(self) -> bool:
        return True

    def build(self, model: nn.Module) -> Network:
        settings = self.settings
        self.student, self.teacher = Network(model, BatchStatistics), Network(model, BatchStatistics)
        trained = self.student.trainable(settings.layers)
        head = set(select_parameters(self.student.model, settings.head, False).values()) if settings.head else set()
        self.optimizer = Optimizer([weight for weight in trained if weight not in head], settings)
        self.head_optimizer = Optimizer([w for w in trained if w in head], replace(settings, lr=10 * settings.lr))
        self.teacher.follow(self.student)
        return self.student

    def allocate(self, shapes: Shapes) -> None:
        size = self.settings.queue_size
        self.keys = nn.Buffer(F.normalize(self.random.normal(size, shapes.features).to(shapes.dtype), dim=1))
        self.key_labels = nn.Buffer(self.random.indices(size, shapes.classes))
        self.bank_features = nn.Buffer(shapes.zeros(size + _BANK_SLACK, shapes.features))
        self.bank_probabilities = nn.Buffer(shapes.zeros(size + _BANK_SLACK, shapes.classes))
        self.bank_size = nn.Buffer(shapes.zeros(dtype=torch.long))
        self.bank_pointer = nn.Buffer(shapes.zeros(dtype=torch.long))
        self.seen = nn.Buffer(shapes.zeros(dtype=torch.long))

    @captured
    def step(self, x: Tensor) -> Tensor:
        settings, rows = self.settings, torch.arange(len(x), device=x.device)
        weak = self.augment(x, weak_view, crop=settings.weak_crop)
        first, second = (self.augment(x, strong_view, least_area=settings.strong_area) for _ in range(2))
        with torch.no_grad():
            labels = self.pseudo_labels(*self.student.with_features(weak))
        queries, logits = self.student.with_features(first)
        update_teacher(self.teacher, self.student, settings.teacher_momentum)
        queries, keys = F.normalize(queries, dim=1), F.normalize(self.teacher.with_features(second)[0], dim=1)

        # Similarities are to the queue before this batch is written, the mask is by its labels after.
        slots = (self.seen + rows) % settings.queue_size
        self.key_labels[slots] = labels
        negatives = (queries @ self.keys.T).where(labels[:, None] != self.key_labels, -torch.inf)
        scores = torch.cat([(queries * keys).sum(1, keepdim=True), negatives], 1) / settings.temperature
        shares = logits.softmax(1).mean(0)
        loss = (cross_entropy(logits, labels) - scores.log_softmax(1)[:, 0]).mean()
        self.optimizer.minimize_with(self.head_optimizer, loss + (shares * (shares + 1e-8).log()).sum())

        with torch.no_grad():
            self.keys[slots] = keys
            self.add_to_bank(rows, *self.teacher.with_features(weak))
            self.seen.add_(len(x))
            return self.student(x, "recall")

    def pseudo_labels(self, features: Tensor, logits: Tensor) -> Tensor:
        filled = torch.arange(len(self.bank_features), device=features.device) < self.bank_size
        closeness = (F.normalize(features, dim=1) @ self.bank_features.T).where(filled, -torch.inf)
        votes = self.bank_probabilities[closeness.topk(self.settings.neighbours).indices].sum(1)
        return torch.where(self.seen >= self.settings.refine_after, votes.argmax(1), logits.argmax(1))

    def add_to_bank(self, rows: Tensor, features: Tensor, logits: Tensor) -> None:
        growing = self.bank_size < self.settings.queue_size
        size = (self.bank_size + growing * len(rows)).clamp(max=len(self.bank_features))
        slots = (torch.where(growing, self.bank_size, self.bank_pointer) + rows) % size
        self.bank_features[slots], self.bank_probabilities[slots] = F.normalize(features, dim=1), logits.softmax(1)
        self.bank_pointer.copy_((self.bank_pointer + len(rows)) % size)
        self.bank_size.copy_(size)
