"""RoTTA: Yuan et al., "Robust test-time adaptation in dynamic scenarios", 2023."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from driftwise.core import Adapter, Network, Optimizer, Shapes, Statistics, captured
from driftwise.core.learning.image_ops import resize
from driftwise.core.learning.losses import masked_mean, soft_cross_entropy
from driftwise.core.learning.teacher import update_teacher
from driftwise.core.model.normalization import Call, moments
from driftwise.core.settings import Count, Share, TrainingSettings
from driftwise.core.state import Stored
from driftwise.errors import DriftwiseWarning

_EMPTY = -1


class SlowStatistics(Statistics):
    """A slow average of the memory's statistics, with a gradient through the newest part."""

    def __init__(self, layer: nn.Module, call: Call, rate: float) -> None:
        super().__init__(layer, call)
        self.rate = rate

    def adapt(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        batch_mean, batch_var = moments(x, self.call.mask)
        mean = (1 - self.rate) * self.mean + self.rate * batch_mean
        var = (1 - self.rate) * self.var + self.rate * batch_var
        self.keep(mean, var)
        return self.normalize(x, mean, var, weight, bias)


@dataclass
class Slot:
    label: int
    age: int
    uncertainty: float


def choose_slot(slots: list[Slot], new: Slot, classes: int) -> int | None:
    """Where a new image goes in the class-balanced memory, if anywhere."""
    counts = Counter(slot.label for slot in slots)
    empty = counts.pop(_EMPTY, 0)
    under_quota = counts[new.label] < len(slots) / classes
    if under_quota and empty:
        return [slot.label for slot in slots].index(_EMPTY)
    rivals = {label for label, count in counts.items() if count == max(counts.values())} if under_quota else {new.label}

    def staleness(slot: Slot) -> float:
        return 1 / (1 + math.exp(-slot.age / len(slots))) + slot.uncertainty / math.log(classes)

    candidates = [index for index, slot in enumerate(slots) if slot.label in rivals]
    worst = max(candidates, key=lambda index: (staleness(slots[index]), slots[index].label, -slots[index].age))
    return worst if staleness(slots[worst]) > staleness(new) else None


class RoTTA(Adapter):
    """A mean teacher that learns only from a memory of fresh, certain test images, balanced over predicted classes."""

    name = "rotta"
    stored = Stored("student", "teacher", "optimizer", "images", "labels", "ages", "uncertainties", "seen")

    @dataclass(frozen=True, kw_only=True)
    class Settings(TrainingSettings):
        teacher_momentum: Share = 0.999
        capacity: Count = 64
        update_every: Count = 64
        bn_rate: Share = 0.05

    settings: Settings

    def needs_images(self) -> bool:
        return True

    def build(self, model: nn.Module) -> Network:
        statistics = partial(SlowStatistics, rate=self.settings.bn_rate)
        self.student, self.teacher = Network(model, statistics), Network(model, statistics)
        self.optimizer = Optimizer(self.student.trainable(self.settings.layers, affine_only=True), self.settings)
        self.teacher.follow(self.student)
        return self.teacher

    def allocate(self, shapes: Shapes) -> None:
        capacity = self.settings.capacity
        if capacity < shapes.classes:
            warnings.warn(
                f"{self.name}'s memory has {capacity} slots for {shapes.classes} classes, so it holds at most one "
                f"image of a class and leaves some classes out. Set capacity={shapes.classes} or more to balance it.",
                DriftwiseWarning,
                stacklevel=2,
            )
        self.images = nn.Buffer(shapes.zeros(capacity, *shapes.input))
        self.labels = nn.Buffer(shapes.zeros(capacity, dtype=torch.long) + _EMPTY)
        self.ages = nn.Buffer(shapes.zeros(capacity, dtype=torch.long))
        self.uncertainties = nn.Buffer(shapes.zeros(capacity))
        self.seen = nn.Buffer(shapes.zeros(dtype=torch.long))

    def step(self, x: Tensor) -> Tensor:
        logits, uncertainties = self.predict(x)
        columns = (self.labels, self.ages, self.uncertainties)
        slots = [Slot(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
        arrivals = zip(resize(x, self.images.shape[2:]), logits.argmax(1).tolist(), uncertainties.tolist(), strict=True)
        for seen, (image, label, uncertainty) in enumerate(arrivals, int(self.seen) + 1):
            new = Slot(label, 0, uncertainty)
            if (index := choose_slot(slots, new, logits.shape[1])) is not None:
                slots[index], self.images[index] = new, image
            for slot in slots:
                slot.age += 1
            if seen % self.settings.update_every == 0:
                self.write(slots)
                self.learn(self.ages.to(x.dtype), self.labels != _EMPTY)
        self.write(slots)
        self.seen.add_(len(x))
        return logits

    def write(self, slots: list[Slot]) -> None:
        for column, field in ((self.labels, "label"), (self.ages, "age"), (self.uncertainties, "uncertainty")):
            column.copy_(column.new_tensor([getattr(slot, field) for slot in slots]))

    @captured
    def predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.teacher(x, "recall")
        probabilities = logits.softmax(1)
        return logits, -(probabilities * (probabilities + 1e-6).log()).sum(1)

    @captured
    def learn(self, ages: Tensor, filled: Tensor) -> Tensor:
        targets = self.teacher(self.images, mask=filled).softmax(1)
        losses = soft_cross_entropy(self.student(self.augment(self.images), mask=filled), targets)
        loss = masked_mean((-ages / len(ages)).sigmoid() * losses, filled)
        self.optimizer.minimize(loss)
        update_teacher(self.teacher, self.student, self.settings.teacher_momentum)
        return loss
