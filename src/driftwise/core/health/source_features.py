"""The features and labels of source images, as a second opinion on a model's answers."""

from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored


class SourceFeatures(nn.Module):
    """Unit vectors about the source's mean. It is empty until `fill`, and keeps no image."""

    stored = Stored(constant=("centre", "directions", "labels"))

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.centre: Tensor = nn.Buffer(shapes.zeros(0))
        self.directions: Tensor = nn.Buffer(shapes.zeros(0, 0))
        self.labels: Tensor = nn.Buffer(shapes.zeros(0).long())

    @property
    def size(self) -> int:
        return len(self.labels)

    def fill(self, features: Tensor, labels: Tensor) -> None:
        self.centre = features.mean(0)
        self.directions, self.labels = F.normalize(features - self.centre), labels.clone()

    def vote(self, features: Tensor, predictions: Tensor, neighbours: int = 10) -> Tensor:
        """For each image, the mean cosine to its nearest source images, in which those of another class count as 0."""
        cosines, rows = (F.normalize(features - self.centre) @ self.directions.T).topk(min(neighbours, self.size))
        return (cosines * (self.labels[rows] == predictions[:, None])).mean(1)
