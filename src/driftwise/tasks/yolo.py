"""The outputs of the YOLO family, which hold boxes in the input's pixels and scores from 0 to 1."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from driftwise.tasks.detection import LISTED_BOXES, Boxes, Detection
from driftwise.tasks.outputs import main_tensor
from driftwise.tasks.placement import Placement

_LEAST_SCORE, _MOST_OVERLAP = 0.005, 0.6
_MOST_CANDIDATES = 3000
"""Of the boxes before suppression, whose time grows with the square of their number."""
_STRIDES = (4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Yolo(Detection):
    """By its `layout`, the output is:

    - "v5": (images, boxes, 5 + classes), with the centre, the size, the objectness and the class scores;
    - "v8", which 11 shares: (images, 4 + classes, boxes), without objectness;
    - "end to end": (images, boxes, 6), with two corners, a score and a class, and no overlaps to suppress.
    """

    layout: Literal["v5", "v8", "end to end"] = "v8"
    classes: int = 1
    """Of an end-to-end model, whose output does not show them. If it names none, its boxes count as of one class."""

    @classmethod
    def recognised(cls, model: nn.Module, x: Tensor, output: Any) -> Self | None:
        if (table := main_tensor(output)).ndim != 3 or x.ndim != 4:
            return None
        _, rows, columns = table.shape
        is_listed = columns == 6 and not (table[..., 5] % 1).any() and not _has_three_anchors(rows, x)
        if is_listed and (not table.any() or _holds_boxes(table[..., :5])):
            return cls(layout="end to end", classes=len(getattr(model, "names", None) or "1"))
        if columns > 5 and _holds_boxes(table):
            return cls(layout="v5")
        return cls(layout="v8") if rows > 4 and _holds_boxes(table.mT) else None

    def scores(self, output: Any) -> Tensor:
        """Of each image's best boxes."""
        rows = self._best(output, LISTED_BOXES)
        if self.layout != "end to end":
            return self._class_scores(rows)
        return rows[..., 4:5] * (rows[..., 5:].clamp(max=self.classes - 1) == torch.arange(self.classes).to(rows))

    def boxes(self, answer: Any, size: tuple[int, int]) -> Boxes:
        from torchvision.ops import batched_nms, box_convert

        rows = self._best(answer, _MOST_CANDIDATES)[0].float()
        if self.layout == "end to end":
            rows = rows[rows[:, 4] > _LEAST_SCORE][:LISTED_BOXES]
            return Boxes(rows[:, :4], rows[:, 5], rows[:, 4])
        # A box stands once for each class that it may be of, as in YOLO's own validation.
        table = self._class_scores(rows)
        pairs = (table > _LEAST_SCORE).nonzero()
        scores, best = table[pairs[:, 0], pairs[:, 1]].topk(min(_MOST_CANDIDATES, len(pairs)))
        boxes, labels = box_convert(rows[pairs[best, 0], :4], "cxcywh", "xyxy"), pairs[best, 1]
        kept = batched_nms(boxes, scores, labels, _MOST_OVERLAP)[:LISTED_BOXES]
        return Boxes(boxes[kept], labels[kept], scores[kept])

    def located(self, answer: Any, placement: Placement) -> Boxes:
        """Boxes end where the picture does, and not in the padding."""
        found = super().located(answer, placement)
        return found._replace(boxes=placement.clipped(found.boxes))

    def _best(self, output: Any, count: int) -> Tensor:
        """(images, boxes, fields), the best first. v5's are ranked by their objectness, which bounds every score."""
        table = main_tensor(output, self.place)
        ranks, table = (table[:, 4:].amax(1), table.mT) if self.layout == "v8" else (table[..., 4], table)
        best = ranks.topk(min(count, ranks.shape[1])).indices
        return table.gather(1, best[..., None].expand(-1, -1, table.shape[2]))

    def _class_scores(self, rows: Tensor) -> Tensor:
        return rows[..., 4:] if self.layout == "v8" else rows[..., 4:5] * rows[..., 5:]


def _holds_boxes(rows: Tensor) -> bool:
    """Whether each row is a box in pixels and then only scores. Masks' coefficients and key points are none."""
    scores = rows[..., 4:]
    return bool(rows[..., :4].max() > 2 and scores.min() >= 0 and scores.max() <= 1)


def _has_three_anchors(boxes: int, x: Tensor) -> bool:
    """For each cell of some consecutive strides. That tells a v5 of one class from an end-to-end model."""
    cells = [3 * math.ceil(x.shape[2] / stride) * math.ceil(x.shape[3] / stride) for stride in _STRIDES]
    return any(boxes == sum(cells[first : first + count]) for first in range(3) for count in (2, 3, 4))
