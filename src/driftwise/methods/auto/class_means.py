"""Following each class to its new place among the features."""

import torch
from torch import Tensor, nn

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored


class ClassMeans(nn.Module):
    """A linear discriminant whose class means start at the source's, and move with the model's soft answers.

    Its own answers are never fed back, since it would then drift into a few classes.
    """

    stored = Stored("sums", "counts", "weight", constant=("classes", "centre", "whitening", "source_means"))

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.classes: Tensor = nn.Buffer(shapes.zeros(0, dtype=torch.long))
        self.centre: Tensor = nn.Buffer(shapes.zeros(0))
        self.whitening: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.source_means: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.sums: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.counts: Tensor = nn.Buffer(shapes.zeros(0))
        self.weight = nn.Buffer(shapes.zeros())

    def calibrate(self, features: Tensor, logits: Tensor, labels: Tensor) -> None:
        pass

    def forward(self, logits: Tensor, features: Tensor, weights: Tensor, kept: Tensor) -> Tensor:
        return logits
