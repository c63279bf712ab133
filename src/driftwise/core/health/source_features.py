"""The features and labels of source images, as a second opinion on a model's answers."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored

IMAGES_A_CLASS = 3
"""With fewer source images than this for each class, neither a vote nor a class mean says anything."""
_NEIGHBOURS = 10


def can_vote(labels: Tensor) -> bool:
    return labels.ndim == 1 and 1 < len(labels.unique()) <= len(labels) / IMAGES_A_CLASS


class SourceFeatures(nn.Module):
    """Unit vectors about the source's mean. It is empty until `fill`, and keeps no image."""

    stored = Stored(constant=("centre", "directions", "labels"))

    def __init__(self, shapes: Shapes | None = None) -> None:
        super().__init__()
        empty = shapes.zeros(0) if shapes else torch.zeros(0)
        self.centre: Tensor = nn.Buffer(empty)
        self.directions: Tensor = nn.Buffer(empty.new_zeros(0, 0))
        self.labels: Tensor = nn.Buffer(empty.long())

    @property
    def size(self) -> int:
        return len(self.labels)

    def fill(self, features: Tensor, labels: Tensor) -> None:
        self.centre = features.mean(0)
        self.directions, self.labels = F.normalize(features - self.centre), labels.clone()

    def vote(self, features: Tensor, predictions: Tensor, without: Tensor | None = None) -> Tensor:
        """For each image, the mean cosine to its nearest source images, in which those of another class count as 0.

        `without` names, for each image, a source image that has no say.
        """
        cosines, labels = self._nearest(features, without)
        return (cosines * (labels == predictions[:, None])).mean(1)

    def likeness(self, features: Tensor) -> Tensor:
        """The same mean, whatever their classes."""
        return self._nearest(features, None)[0].mean(1)

    def elect(self, features: Tensor, without: Tensor | None = None) -> Tensor:
        """For each image, the class with the highest `vote`."""
        cosines, labels = self._nearest(features, without)
        votes = (cosines[:, None] * (labels[:, None] == labels[..., None])).sum(2)
        return labels.gather(1, votes.argmax(1, keepdim=True))[:, 0]

    def _nearest(self, features: Tensor, without: Tensor | None) -> tuple[Tensor, Tensor]:
        cosines = F.normalize(features - self.centre) @ self.directions.T
        cosines = cosines if without is None else cosines.scatter(1, without[:, None], 0.0)
        cosines, rows = cosines.topk(min(_NEIGHBOURS, self.size))
        return cosines, self.labels[rows]
