"""Object detection: class scores for each box. The boxes themselves pass through as the model gives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.errors import DriftwiseError
from driftwise.tasks.outputs import FOR_A_DETECTOR, main_tensor
from driftwise.tasks.placement import Placement
from driftwise.tasks.task import Task

ScoreReader = Callable[[Any], Any]

# Where the number of boxes varies, the logits hold this many of each image's best, as COCO's mAP does.
LISTED_BOXES = 100
_BOXES_IN_CONFIDENCE = 10
_LEAST_SCORE = 1e-6
MIN_SCORE = 0.5
"""Boxes below this score are not shown, unless the user asks for them."""


class Boxes(NamedTuple):
    """What a detector found in one image, the best first."""

    boxes: Tensor
    """(boxes, 4): left, top, right and bottom."""
    labels: Tensor
    scores: Tensor


@dataclass(frozen=True)
class Detection(Task):
    """Methods see (images, boxes, classes + 1). The last class is "no object", for every kind of detector."""

    name = "detection"
    dense = True
    columns = ("boxes",)

    carries_more: bool = True

    @classmethod
    def of(cls, model: nn.Module, output: Any) -> "Detection":
        if lists_boxes(output):
            return ListedBoxes(listed=True, classes=_torchvision_classes(model))
        if not has_queries(output):
            raise DriftwiseError(
                f"The model's output is not torchvision's, DETR's or a YOLO detector's. {FOR_A_DETECTOR}"
            )
        logits = main_tensor(output)
        counts = (getattr(getattr(part, "config", None), "num_labels", None) for part in model.modules())
        if (classes := next(filter(None, counts), None)) is not None:
            keeps_all = any(type(part).__name__.startswith(("RTDetr", "DFine")) for part in model.modules())
            return Queries(
                has_no_object=logits.shape[-1] > classes, kept=logits.shape[1] if keeps_all else LISTED_BOXES
            )
        # The output is that for a plain grey image, in which most queries find nothing.
        nothing = logits.argmax(-1) == logits.shape[-1] - 1
        return Queries(has_no_object=logits.shape[-1] > 1 and bool(nothing.float().mean() > 0.5))

    def logits(self, output: Any) -> Tensor:
        scores = self.scores(output)
        odds = scores.to(torch.promote_types(scores.dtype, torch.float32)).logit(_LEAST_SCORE)
        return F.pad(odds, (0, 1))

    def answer(self, logits: Tensor, output: Any = None) -> Any:
        return output

    def boxes(self, answer: Any, size: tuple[int, int]) -> Boxes:
        """Of the first image, in the pixels of an input of this height and width."""
        raise DriftwiseError("The boxes in this model's output cannot be read. Return them as torchvision does.")

    def located(self, answer: Any, placement: Placement) -> Boxes:
        boxes, labels, scores = (part.cpu() for part in self.boxes(answer, placement.input))
        best = scores.argsort(descending=True, stable=True)
        best = best[scores[best].isfinite() & boxes[best].isfinite().all(1)]
        return Boxes(placement.boxes_in_image(boxes[best].float()), labels[best].long(), scores[best].float())

    def located_row(
        self, answer: Any, classes: Sequence[str] | None, placement: Placement, min_score: float
    ) -> dict[str, Any] | None:
        """A list in each field, with an entry for each box."""
        if self.scores(answer).isnan().any():
            return None
        found = self.located(answer, placement)
        boxes, labels, scores = (part[found.scores >= min_score] for part in found)
        inside = placement.clipped(boxes)
        named = dict(enumerate(classes or ()))
        return {
            "prediction": labels.tolist(),
            "class": [named.get(label, str(label)) for label in labels.tolist()] if classes else None,
            "confidence": scores.tolist(),
            "boxes": inside.double().round(decimals=1).tolist(),
        }

    def confidence(self, logits: Tensor) -> Tensor:
        """The mean score of each image's ten best boxes."""
        best = logits.softmax(-1)[..., :-1].amax(-1)
        return best.topk(min(_BOXES_IN_CONFIDENCE, best.shape[1])).values.mean(1)

    def margins(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Most boxes are clearly of no object, and the more so the less a detector sees. So the score is the
        logarithm of how many objects are found, in which faint boxes count for next to nothing."""
        found = _objects(logits).sum(1).log1p()
        return found, found

    def disagreement(self, a: Tensor, b: Tensor) -> Tensor:
        """How much the number of objects of each class differs. Boxes come in no fixed order, so none are paired."""
        ours, theirs = _objects(a), _objects(b)
        return (ours - theirs).abs().sum(1) / (ours + theirs).sum(1).clamp(min=1)


@dataclass(frozen=True)
class Queries(Detection):
    """The DETR family. DETR has a softmax with a class for no object; most of its successors have sigmoids."""

    has_no_object: bool = True
    kept: int = LISTED_BOXES
    """Pairs of a box and a class, with sigmoids."""

    def scores(self, output: Any) -> Tensor:
        return main_tensor(output)

    def logits(self, output: Any) -> Tensor:
        return self.scores(output) if self.has_no_object else F.pad(self.scores(output), (0, 1))

    def boxes(self, answer: Any, size: tuple[int, int]) -> Boxes:
        """As the image processors of transformers choose: each query's best class, or with sigmoids the best pairs."""
        logits = self.scores(answer)[0].float()
        relative = query_boxes(answer)[0].float()
        if self.has_no_object:
            scores, labels = logits.softmax(-1)[:, :-1].max(1)
        else:
            scores, pairs = logits.sigmoid().flatten().topk(min(self.kept, logits.numel()))
            relative, labels = relative[pairs // logits.shape[1]], pairs % logits.shape[1]
        centres, sides = (relative * relative.new_tensor(size[::-1] * 2)).split(2, 1)
        return Boxes(torch.cat([centres - sides / 2, centres + sides / 2], 1), labels, scores)


@dataclass(frozen=True)
class ListedBoxes(Detection):
    """torchvision's form: for each image, a dict of `boxes`, `labels` and `scores`."""

    classes: int = 1
    """1 if the model does not show how many it has. Boxes are then objects of no particular class."""

    def scores(self, output: Any) -> Tensor:
        tables = []
        for found in output:
            labels = found.get("labels", torch.zeros_like(found["scores"])).long().clamp(0, self.classes - 1)
            tables.append(F.one_hot(labels, self.classes) * found["scores"][:, None])
        return _best_boxes(tables)

    def boxes(self, answer: Any, size: tuple[int, int]) -> Boxes:
        found = answer[0]
        return Boxes(found["boxes"], found.get("labels", torch.zeros_like(found["scores"])), found["scores"])


@dataclass(frozen=True)
class ReadScores(Detection):
    """Any other detector, with the user's function that reads the scores from its output."""

    read: ScoreReader = field(default=main_tensor, compare=False)

    @classmethod
    def using(cls, read: ScoreReader, output: Any) -> Self:
        task = cls(read=read)
        scores = task.scores(output)
        if scores.ndim != 3 or ((scores < 0) | (scores > 1)).any():
            raise DriftwiseError(
                f"scores= gives shape {tuple(scores.shape)} with values from {scores.min():.3g} to {scores.max():.3g}. "
                "Return (images, boxes, classes) with values from 0 to 1: apply sigmoid to logits, and leave out the "
                "boxes' coordinates."
            )
        listed = isinstance(output, list) and len(output) == len(scores) and not isinstance(read(output), Tensor)
        return cls(read=read, listed=listed)

    def scores(self, output: Any) -> Tensor:
        try:
            scores = self.read(output)
            if isinstance(scores, Tensor):
                return scores[..., None] if scores.ndim == 2 else scores
            return _best_boxes([table[:, None] if table.ndim == 1 else table for table in scores])
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            raise DriftwiseError(
                f"scores= fails on the model's output ({error}). It must return a tensor (images, boxes, classes), "
                "or a list with a tensor (boxes, classes) for each image."
            ) from error


def lists_boxes(output: Any) -> bool:
    first = output[0] if isinstance(output, list) and output else None
    return isinstance(first, Mapping) and "boxes" in first and "scores" in first


def has_queries(output: Any) -> bool:
    return "pred_boxes" in output if isinstance(output, Mapping) else hasattr(output, "pred_boxes")


def query_boxes(output: Any) -> Tensor:
    """(images, queries, 4): the centre, width and height, as shares of the input's."""
    return output["pred_boxes"] if isinstance(output, Mapping) else output.pred_boxes


def _objects(logits: Tensor) -> Tensor:
    """(images, classes). The scores are squared, so that thousands of faint boxes do not outweigh a few real ones."""
    return logits.softmax(-1)[..., :-1].square().sum(1)


def _best_boxes(tables: list[Tensor]) -> Tensor:
    """Each image's (boxes, classes), cut or filled up with zeros to one length."""
    best = [table[table.amax(1).argsort(descending=True, stable=True)[:LISTED_BOXES]] for table in tables]
    return torch.stack([F.pad(table, (0, 0, 0, LISTED_BOXES - len(table))) for table in best])


def _torchvision_classes(model: nn.Module) -> int:
    for name, part in model.named_modules():
        if name.endswith("box_predictor.cls_score"):
            return int(part.out_features)
        if name.endswith("classification_head"):
            return int(getattr(part, "num_classes", getattr(part, "num_columns", 1)))
    return 1
