"""A segmenter's metrics, from counts of pixels."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from driftwise.data.annotations import IGNORED


@dataclass
class PixelTally:
    metric: ClassVar[str] = "mIoU"
    per_class: ClassVar[str] = "IoU"
    columns: ClassVar[tuple[str, ...]] = ("labels", "predictions", "pixels")

    images: int = 0
    true: Counter[int] = field(default_factory=Counter)
    predicted: Counter[int] = field(default_factory=Counter)
    right: Counter[int] = field(default_factory=Counter)

    @staticmethod
    def measure(mask: Tensor, truth: np.ndarray) -> dict[str, Any]:
        """An image's confusion matrix, as its cells that are not 0."""
        scored = truth != IGNORED
        predictions = mask.numpy()[scored] + 1  # No answer is -1.
        width = int(predictions.max(initial=0)) + 1
        cells, pixels = np.unique(truth[scored].astype(np.int64) * width + predictions, return_counts=True)
        return {"labels": cells // width, "predictions": cells % width - 1, "pixels": pixels}

    def add(self, row: Mapping[str, Any]) -> Self:
        self.images += 1
        for label, prediction, pixels in np.array([row[name] for name in self.columns]).T.tolist():
            self.true[label] += pixels
            self.predicted[prediction] += pixels
            self.right[label] += pixels * (label == prediction)
        return self

    def __add__(self, other: Self) -> Self:
        counts = (getattr(self, name) + getattr(other, name) for name in ("images", "true", "predicted", "right"))
        return type(self)(*counts)

    @property
    def by_class(self) -> dict[int, float]:
        """The intersection over union of each class that the masks have."""
        return {
            label: 100 * self.right[label] / (pixels + self.predicted[label] - self.right[label])
            for label, pixels in sorted(self.true.items())
        }

    @property
    def accuracy(self) -> float:
        return sum(self.by_class.values()) / max(len(self.true), 1)

    @property
    def measures(self) -> dict[str, float]:
        return {"mIoU": self.accuracy, "Pixel accuracy": 100 * self.right.total() / max(self.true.total(), 1)}
