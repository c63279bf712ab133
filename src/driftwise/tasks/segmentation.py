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
from driftwise.tasks.task import Task

COTTA_SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0)


@dataclass(frozen=True)
class Segmentation(Task):
    """Methods see (images, height, width, classes). A mask of one channel is two classes to them."""

    name = "segmentation"
    dense = True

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
        scores = main_tensor(output)
        return scores[..., None] if scores.ndim == 3 else scores.movedim(1, -1)

    def logits(self, output: Any) -> Tensor:
        logits = self.model_logits(output)
        return torch.cat([-logits, logits], -1) / 2 if logits.shape[-1] == 1 else logits

    def answer(self, logits: Tensor, output: Any = None) -> Any:
        output = self.form if output is None else output
        old = main_tensor(output)
        if self.scores(old).shape[-1] == 1:
            logits = logits[..., 1:] - logits[..., :1]
        scores = self.activated(logits)
        new = (scores[..., 0] if old.ndim == 3 else scores.movedim(-1, 1)).contiguous()
        return nested.map_tensors(lambda part: new if part is old else part, output)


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
