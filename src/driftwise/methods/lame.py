"""LAME: Boudiaf et al., "Parameter-free online test-time adaptation", 2022."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core import Adapter, Network, captured, settings
from driftwise.core.state import Stored

_MOST_PASSES = 100
_LONE_IMAGES_BEFORE_WARNING = 3


class LAME(Adapter):
    """Leaves the model frozen, and makes images with close features agree. It returns log-probabilities."""

    name = "lame"
    stored = Stored("network")
    uses_features = True
    lone_images = 0

    @dataclass(frozen=True, kw_only=True)
    class Settings(settings.Settings):
        knn: settings.Count = 5

    settings: Settings

    def export_notes(self) -> list[str]:
        return ["LAME changes only each batch's predictions, so the export is the original model."]

    def build(self, model: nn.Module) -> Network:
        self.network = Network(model)
        return self.network

    def step(self, x: Tensor) -> Tensor:
        self.lone_images = self.lone_images + 1 if len(x) == 1 else 0
        if self.lone_images == _LONE_IMAGES_BEFORE_WARNING:
            self.warn_idle("it compares the images of a batch, and gets them one by one", "Pass batches, or use auto.")
        unary, affinity = self.terms(x)
        assignment, previous = (-unary).softmax(1), 0.0
        for done in range(_MOST_PASSES):
            assignment, energy = self.refine(unary, affinity, assignment)
            if done >= 2 and abs(float(energy) - previous) <= 1e-8 * abs(previous):
                break
            previous = float(energy)
        return assignment.clamp(min=torch.finfo(assignment.dtype).tiny).log()

    @captured
    def terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features, logits = self.network.with_features(x)
        points = F.normalize(features, dim=1)
        distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
        width = distances.sort(1).values[:, min(self.settings.knn, len(x)) - 1].mean()
        affinity = (-distances.square() / (2 * width.square()).clamp(min=1e-30)).exp()
        return -(logits.softmax(1) + 1e-10).log(), affinity

    @captured
    def refine(self, unary: Tensor, affinity: Tensor, assignment: Tensor) -> tuple[Tensor, Tensor]:
        pairwise = affinity @ assignment
        assignment = (pairwise - unary).softmax(1)
        return assignment, (assignment * (unary - pairwise + assignment.clamp(min=1e-20).log())).sum()
