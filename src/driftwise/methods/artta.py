"""AR-TTA: Sójka et al., "AR-TTA: a simple method for real-world continual test-time adaptation", 2023."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from driftwise.core import Adapter, BatchStatistics, Memory, Network, Optimizer, Source, Statistics, captured
from driftwise.core.learning.losses import one_hot, soft_cross_entropy
from driftwise.core.learning.teacher import update_teacher
from driftwise.core.model.normalization import Call, moments, symmetric_kl
from driftwise.core.settings import Count, NonNegative, OptimizerName, Positive, Share, TrainingSettings
from driftwise.core.state import Stored
from driftwise.errors import DriftwiseWarning
from driftwise.methods.presets import HIGH, MIDDLE, by_benchmark


class DynamicStatistics(Statistics):
    """The source's statistics, blended with the batch's the more the batch differs from the last blend (Eq. 5–8)."""

    stored = Stored("beta")

    def __init__(self, layer: nn.Module, call: Call, settings: "ARTTA.Settings") -> None:
        super().__init__(layer, call)
        self.gamma, self.rate = settings.gamma, settings.beta_rate
        self.beta = nn.Buffer(self.mean.new_tensor(settings.beta_init))

    def adapt(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        mean, var = self.layer.running_mean, self.layer.running_var
        if x.numel() > x.shape[1]:
            batch_mean, batch_var = moments(x.detach())
            distance = symmetric_kl(batch_mean, batch_var, self.mean, self.var, eps=1e-3)
            self.beta.lerp_(1 - (-self.gamma * distance).exp(), self.rate)
            mean, var = mean.lerp(batch_mean, self.beta), var.lerp(batch_var, self.beta)
            self.mean.copy_(mean)
            self.var.copy_(var)
        return self.normalize(x, mean, var, weight, bias)


class ARTTA(Adapter):
    """A mean teacher with dynamic normalisation, whose student learns from test images mixed with source exemplars."""

    name = "artta"
    stored = Stored("student", "teacher", "optimizer", constant=("memory", "mix_weights"))
    uses_source = handles_multilabel = True
    presets = by_benchmark(lr=(HIGH, MIDDLE, MIDDLE, HIGH, HIGH), gamma=(10.0, 10.0, 0.1, 0.1, 0.1))

    @dataclass(frozen=True, kw_only=True)
    class Settings(TrainingSettings):
        optimizer: OptimizerName = "sgd"
        teacher_momentum: Share = 0.999
        gamma: NonNegative = 10.0
        beta_init: Share = 0.1
        beta_rate: Share = 0.2
        bn: Literal["dynamic", "batch"] = "dynamic"
        replay: Literal["mixup", "concat", "none"] = "mixup"
        targets: Literal["teacher", "frozen_source"] = "teacher"
        memory_size: Count = 2000
        balanced_memory: bool = True
        mixup_psi: Positive = 0.4
        mixup_rho: Positive = 0.4
        affine_only: bool = False
        student_clean_pass: bool = True

    settings: Settings

    def without_source(self) -> None:
        if self.settings.replay != "none":
            message = "artta has no source data, so it runs without replay. Pass source= (or --source) to use replay."
            warnings.warn(message, DriftwiseWarning, stacklevel=4)
            self.settings = replace(self.settings, replay="none")

    def needs_images(self) -> bool:
        return self.settings.replay == "concat"

    def build(self, model: nn.Module) -> Network:
        settings = self.settings
        statistics = partial(DynamicStatistics, settings=settings) if settings.bn == "dynamic" else BatchStatistics
        self.student, self.teacher = Network(model, statistics), Network(model, statistics)
        if settings.replay == "none":
            # Nothing else would ever set the student apart from the teacher.
            self.student.require_batch_norm()
        self.optimizer = Optimizer(self.student.trainable(settings.layers, settings.affine_only), settings)
        self.teacher.follow(self.student)
        self.memory = Memory(self.intake, self.random)
        # Beta draws need rejection sampling, which cannot be captured, so each step picks one from this pool.
        pool = np.random.default_rng(0).beta(settings.mixup_psi, settings.mixup_rho, 16384)
        self.mix_weights = nn.Buffer(torch.from_numpy(pool).float())
        return self.teacher if settings.targets == "teacher" else self.student

    def prepare(self, source: Source) -> None:
        if self.settings.replay != "none":
            self.memory.fill(source, self.settings.memory_size, self.settings.balanced_memory)

    def exported(self) -> nn.Module:
        # A student that predicts has also seen mixed images; the other network sees test batches only.
        return self.predictor.export(statistics_of=self.teacher)

    @captured
    def step(self, x: Tensor) -> Tensor:
        settings = self.settings
        with torch.no_grad():
            prediction = self.teacher(x)
            targets = prediction.softmax(-1)
            if settings.targets == "frozen_source":
                prediction = self.student(x)
            elif settings.student_clean_pass and settings.bn == "dynamic":
                # Not in the paper, but in its runs: the pass advances the student's statistics.
                self.student(x)

        if settings.replay != "none":
            exemplars, labels = self.memory.draw(x)
            if settings.replay == "mixup":
                weight = self.random.pick(self.mix_weights).to(x.dtype)
                x, targets = exemplars.lerp(x, weight), one_hot(labels, targets).lerp(targets, weight)
            else:
                x, targets = torch.cat([x, self.augment(exemplars)]), torch.cat([targets, one_hot(labels, targets)])
        self.optimizer.minimize(soft_cross_entropy(self.student(x, "aside"), targets).mean())
        if settings.targets == "teacher":
            update_teacher(self.teacher, self.student, settings.teacher_momentum)
        return prediction
