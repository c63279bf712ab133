"""CoTTA: Wang et al., "Continual test-time domain adaptation", 2022."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from driftwise.core import BatchStatistics, Network, Optimizer, Source, captured
from driftwise.core.learning.losses import soft_cross_entropy
from driftwise.core.learning.teacher import update_teacher
from driftwise.core.progress import with_progress
from driftwise.core.settings import Count, NonNegative, Share
from driftwise.core.state import Stored
from driftwise.errors import DriftwiseError
from driftwise.methods.presets import LOW, MIDDLE, by_benchmark
from driftwise.methods.replaying import Replaying, ReplaySettings
from driftwise.tasks.segmentation import averaged_over_scales

# A calibrated threshold lies this margin below this quantile of the confidence on source images.
_QUANTILE, _MARGIN = 0.05, 0.05
_CALIBRATION_IMAGES, _CALIBRATION_BATCH = 2000, 64


class CoTTA(Replaying):
    """A mean teacher that averages many views where the source model is unsure; weights return to it at random."""

    name = "cotta"
    stored = Stored("student", "teacher", "frozen", "optimizer", constant=("calibrated",))
    handles_multilabel = True
    dense_tasks = ("segmentation",)
    presets = by_benchmark(lr=(MIDDLE, LOW, MIDDLE, MIDDLE, MIDDLE))

    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        lr: NonNegative = MIDDLE
        teacher_momentum: Share = 0.999
        restore_prob: Share = 0.01
        confidence_threshold: Share | Literal["source"] = 0.92
        """The value "source" calibrates it on the source images."""
        augment: bool = True
        views: Count = 32
        """Of a classifier. A segmenter gets 14: seven scales, each also mirrored."""
        views_per_call: Count = 32

    settings: Settings

    def without_source(self) -> None:
        super().without_source()
        if self.settings.confidence_threshold == "source":
            raise DriftwiseError(
                f"{self.name} needs source data to calibrate its threshold. Pass source= (or --source), or set "
                "confidence_threshold to a number."
            )

    def needs_images(self) -> bool:
        return self.settings.augment and not self.uses_scales

    @property
    def uses_scales(self) -> bool:
        """A segmenter's views must be mapped back to the image. A user's augmentation has to leave pixels in place."""
        return self.task.dense and self._augmentation == (None,)

    def build(self, model: nn.Module) -> Network:
        self.student, self.teacher, self.frozen = (Network(model, BatchStatistics) for _ in range(3))
        self.optimizer = Optimizer(self.student.trainable(self.settings.layers), self.settings)
        self.teacher.follow(self.student)
        self.build_memory()
        if self.settings.confidence_threshold == "source":
            self.calibrated = nn.Buffer(torch.zeros(()))
        return self.teacher

    def prepare(self, source: Source) -> None:
        if self.settings.confidence_threshold == "source":
            batches = source.shuffled(_CALIBRATION_IMAGES).split(1 if self.task.dense else _CALIBRATION_BATCH)
            confidences = [
                self.frozen(source.load(rows)[0], "aside").softmax(-1).amax(-1).reshape(len(rows), -1).mean(1)
                for rows in with_progress(f"{self.name}, calibrating the threshold", batches)
            ]
            self.calibrated.copy_((torch.cat(confidences).quantile(_QUANTILE) - _MARGIN).clamp(min=0))
        super().prepare(source)

    @property
    def threshold(self) -> float:
        """A batch is augmented if the source model's mean confidence is below this, whether given or calibrated."""
        given = self.settings.confidence_threshold
        return float(self.calibrated) if given == "source" else given

    def export_notes(self) -> list[str]:
        note = "The export is CoTTA's teacher, without the averaging over augmented views."
        return [note] if self.settings.augment else []

    def step(self, x: Tensor) -> Tensor:
        unsure = self.settings.augment and float(self.source_confidence(x)) < self.threshold
        targets = self.averaged_views(x) if unsure else self.teacher_answer(x)
        self.learn(x, targets)
        return targets

    @captured
    def source_confidence(self, x: Tensor) -> Tensor:
        return self.frozen(x).softmax(-1).amax(-1).mean()

    @captured
    def teacher_answer(self, x: Tensor) -> Tensor:
        return self.teacher(x)

    @captured
    def averaged_views(self, x: Tensor) -> Tensor:
        if self.uses_scales:
            return averaged_over_scales(lambda view: self.teacher(view, "aside"), x)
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
