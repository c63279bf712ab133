"""Classification: one class an image, one yes-or-no logit, or several of those."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from driftwise.errors import DriftwiseError
from driftwise.tasks.outputs import logits_of, with_scores
from driftwise.tasks.task import Task


def _class_numbers(labels: Tensor, dimensions: int) -> Tensor:
    if labels.ndim != dimensions or (labels != labels.long()).any():
        raise DriftwiseError(
            "Source labels must be one class number an image or, with multilabel=True, one row of 0s and 1s."
        )
    return labels.long()


class SingleLabel(Task):
    name = "classification"

    def scores(self, output: Any) -> Tensor:
        return logits_of(output, self.place)

    def answer(self, logits: Tensor, output: Any = None) -> Any:
        return with_scores(output, self.activated(logits), self.place)

    def targets(self, labels: Tensor) -> Tensor:
        return _class_numbers(labels[:, 0] if labels.shape[1:] == (1,) else labels, 1)

    def row(self, answer: Tensor, classes: Sequence[str] | None) -> dict[str, Any]:
        confidence, index = self.probabilities(answer)[0].max(0)
        return {"prediction": int(index), "class": classes and classes[int(index)], "confidence": float(confidence)}


class ZeroShot(SingleLabel):
    """A CLIP-style model, made a classifier by the names of its classes."""

    name = "zero_shot"


class OneLogit(SingleLabel):
    """The log-odds of yes. Methods see two classes."""

    def logits(self, output: Any) -> Tensor:
        odds = self.model_logits(output)
        return torch.cat([-odds, odds], -1) / 2

    def answer(self, logits: Tensor, output: Any = None) -> Any:
        return super().answer(logits if logits.shape[1] == 1 else logits[:, 1:] - logits[:, :1], output)


class MultiLabel(Task):
    """Independent yes-or-no answers. Methods see (images, labels, 2)."""

    name = "multilabel"

    def scores(self, output: Any) -> Tensor:
        return logits_of(output, self.place)

    def logits(self, output: Any) -> Tensor:
        odds = self.model_logits(output)
        return torch.stack([-odds, odds], -1) / 2

    def answer(self, logits: Tensor, output: Any = None) -> Any:
        odds = logits if logits.ndim == 2 else logits[..., 1] - logits[..., 0]
        return with_scores(output, self.activated(odds), self.place)

    def targets(self, labels: Tensor) -> Tensor:
        return _class_numbers(labels, 2)

    def row(self, answer: Tensor, classes: Sequence[str] | None) -> dict[str, Any]:
        (odds,) = self.model_logits(answer).float()
        present = (odds > 0).nonzero().flatten().tolist()
        names = [classes[index] for index in present] if classes and len(classes) == len(odds) else None
        return {"prediction": present, "class": names, "confidence": float(odds.abs().min().sigmoid())}


def classification(output: Any) -> SingleLabel:
    """The task of a classifier that gives this output."""
    return OneLogit() if logits_of(output).shape[1] == 1 else SingleLabel()
