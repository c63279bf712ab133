"""Semantic segmentation: class scores for each pixel, at any stride."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.errors import DriftwiseError
from driftwise.tasks import nested
from driftwise.tasks.outputs import main_tensor
from driftwise.tasks.placement import Placement
from driftwise.tasks.task import Task

COTTA_SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0)
_MOST_UPSAMPLED = 2**24
_SCORED_PIXELS = 4096


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=1e-12).log()).sum(-1)


@dataclass(frozen=True)
class Segmentation(Task):
    """Methods see (images, height, width, classes). A mask of one channel is two classes to them."""

    name = "segmentation"
    dense = True
    columns = ("mask",)

    form: Any = field(default=None, compare=False, repr=False)
    """An output for no images, into which the logits go back."""

    @classmethod
    def of(cls, model: nn.Module, output: Any) -> Self:
        if (scores := main_tensor(output)).ndim < 3:
            raise DriftwiseError(
                f"The model returns shape {tuple(scores.shape)}, and a segmenter returns (images, classes, height, "
                "width). Leave out task=, if it is a classifier."
            )
        form = nested.map_tensors(lambda part: part[:0].cpu().clone() if part.ndim else part, output)
        return cls(carries_more=len(nested.tensors(output)) > 1, form=form)

    def scores(self, output: Any) -> Tensor:
        scores = main_tensor(output, self.place)
        return scores[..., None] if scores.ndim == 3 else scores.movedim(1, -1)

    def logits(self, output: Any) -> Tensor:
        logits = self.model_logits(output)
        return torch.cat([-logits, logits], -1) / 2 if logits.shape[-1] == 1 else logits

    def answer(self, logits: Tensor, output: Any = None) -> Any:
        output = self.form if output is None else output
        old = main_tensor(output, self.place)
        if self.scores(old).shape[-1] == 1:
            logits = logits[..., 1:] - logits[..., :1]
        scores = self.activated(logits)
        new = (scores[..., 0] if old.ndim == 3 else scores.movedim(-1, 1)).contiguous()
        return nested.map_tensors(lambda part: new if part is old else part, output)

    def sampled(self, logits: Tensor) -> Tensor:
        """(images, pixels, classes), on an even grid."""
        if len(sides := logits.shape[1:-1]) == 1:
            return logits
        step = max(int((math.prod(sides) / _SCORED_PIXELS) ** (1 / len(sides))), 1)
        return logits[(slice(None), *[slice(None, None, step)] * len(sides))].flatten(1, -2)

    def margins(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """In the dark, a segmenter is very sure that everything is one class. So the score is the mutual information
        between a pixel and its class: the entropy of the image's mix of classes, less that of the average pixel."""
        probabilities = self.sampled(logits).softmax(-1)
        information = _entropy(probabilities.mean(1)) - _entropy(probabilities).mean(1)
        return information, information

    def disagreement(self, a: Tensor, b: Tensor) -> Tensor:
        return super().disagreement(self.sampled(a), self.sampled(b))

    def located(self, answer: Any, placement: Placement) -> Tensor:
        """(height, width) class numbers, with -1 for no class: the scores are NaN, or sigmoids all below a half."""
        planes = self.logits(answer).float().movedim(-1, 1)
        has_no_background = self.activation == "sigmoid" and self.scores(answer).shape[-1] > 1
        best = planes.new_full(placement.image, 0 if has_no_background else -torch.inf)
        mask = torch.full_like(best, -1, dtype=torch.int64)
        # A few classes at a time: all of them at a camera's full size could take gigabytes.
        count = max(_MOST_UPSAMPLED // max(best.numel(), math.prod(placement.input)), 1)
        for first in range(0, planes.shape[1], count):
            part = planes[:, first : first + count]
            if placement.scaled != placement.input:
                part = placement.unpadded(F.interpolate(part, placement.input, mode="bilinear"))
            if part.shape[2:] != placement.image:
                part = F.interpolate(part, placement.image, mode="bilinear")
            top, labels = part[0].max(0)
            mask, best = torch.where(top > best, first + labels, mask), torch.maximum(top, best)
        return mask.cpu()

    def located_row(
        self, answer: Any, classes: Sequence[str] | None, placement: Placement, min_score: float
    ) -> dict[str, Any] | None:
        """The classes in the mask, the largest first, and the mean confidence of the pixels."""
        if self.scores(answer).isnan().any():
            return None
        mask = self.located(answer, placement)
        areas = mask[mask >= 0].bincount()
        present = areas.argsort(descending=True, stable=True)[: int(areas.count_nonzero())].tolist()
        return {
            "prediction": present,
            "class": [classes[label] for label in present] if classes else None,
            "confidence": float(self.probabilities(answer).amax(-1).mean()),
            "mask": mask,
        }


def averaged_over_scales(
    predict: Callable[[Tensor], Tensor], x: Tensor, scales: Sequence[float] = COTTA_SCALES
) -> Tensor:
    """The logits of a segmenter's mean probabilities over resized and mirrored views, each mapped back to the image."""
    plain = predict(x)
    total = torch.zeros_like(plain)
    for scale in scales:
        # Many segmenters take only multiples of their stride, so a view's sides divide as the image's do.
        steps = [math.gcd(side, 32) for side in x.shape[2:]]
        size = [max(round(side * scale / step), 1) * step for side, step in zip(x.shape[2:], steps, strict=True)]
        view = x if scale == 1 else F.interpolate(x, size, mode="bilinear")
        for logits in (plain if scale == 1 else predict(view), predict(view.flip(3)).flip(2)):
            mapped_back = F.interpolate(logits.movedim(-1, 1), plain.shape[1:3], mode="bilinear")
            total = total + mapped_back.movedim(1, -1).softmax(-1)
    return (total / (2 * len(scales))).clamp(min=torch.finfo(total.dtype).tiny).log()
