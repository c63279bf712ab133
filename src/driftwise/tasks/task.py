"""The interface of a task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from driftwise.tasks import nested
from driftwise.tasks.placement import Placement

Activation = Literal["sigmoid", "softmax"]


@dataclass(frozen=True)
class Task:
    """A kind of output.

    Methods work on *logits*: a tensor with a row for each image and the classes last, so that softmax applies. The
    caller gets the *answer*, which has the model's own form.

    Some outputs hold more than their logits, such as boxes (`carries_more`). The adapter then remembers the output of
    every pass that a step makes, and gives each image the output of the pass whose logits for it are nearest to those
    that the step returns. So a step may return any pass's logits, a copy of them, or rows of several passes.
    """

    name: ClassVar[str]
    dense: ClassVar[bool] = False
    """Whether one image holds many samples (pixels or boxes), so that it gives sound statistics alone."""

    columns: ClassVar[tuple[str, ...]] = ()
    """The fields that `located_row` has besides those of every task."""

    activation: Activation | None = None
    """What the model ends in, if it returns probabilities. `logits` undoes it, and `answer` applies it again."""
    carries_more: bool = False
    listed: bool = False
    """Whether the output is a list with an entry for each image."""
    place: int | None = None
    """That of the scores among the output's tensors, if there was a choice."""

    @classmethod
    def of(cls, model: nn.Module, output: Any) -> Self:
        """The task of a model that gives this output."""
        return cls()

    def scores(self, output: Any) -> Tensor:
        """The class scores in a model's output, with their values as they are and the classes last."""
        raise NotImplementedError

    def logits(self, output: Any) -> Tensor:
        """The logits in a model's output, or in an answer."""
        return self.model_logits(output)

    def answer(self, logits: Tensor, output: Any = None) -> Any:
        """What the caller gets. `output` is that of the pass which gave the logits, if the task `carries_more`."""
        raise NotImplementedError

    def targets(self, labels: Tensor) -> Tensor:
        """Source labels as class numbers, one for each softmax in the logits. Raises if they have another form."""
        raise NotImplementedError

    def probabilities(self, answer: Any) -> Tensor:
        return self.logits(answer).float().softmax(-1)

    def row(self, answer: Any, classes: Sequence[str] | None) -> dict[str, Any]:
        """The answer for a batch of one image, as `prediction`, `class` and `confidence`."""
        raise NotImplementedError

    def located(self, answer: Any, placement: Placement) -> Any:
        """A dense task's answer for a batch of one image, as a mask or as boxes in the image's own pixels."""
        raise NotImplementedError

    def located_row(
        self, answer: Any, classes: Sequence[str] | None, placement: Placement, min_score: float
    ) -> dict[str, Any] | None:
        """`row` with the task's `columns`, and without boxes below `min_score`. None if the answer is not finite."""
        logits = self.model_logits(answer)
        return None if logits.isnan().any() or logits.isposinf().any() else self.row(answer, classes)

    def sampled(self, logits: Tensor) -> Tensor:
        """Enough of the logits for `margins` and `disagreement`."""
        return logits

    def confidence(self, logits: Tensor) -> Tensor:
        """(images,): a score from 0 to 1 that needs no labels, and in which higher is better."""
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
        return 1 - entropy.reshape(len(logits), -1).mean(1) / math.log(logits.shape[-1])

    def margins(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Two scores (images,) of how clear the answers are, which compare two versions of a model without labels.

        The first is the gap between the two highest logits. The second is that gap in standard deviations of the
        logits, which a version cannot raise just by scaling them.
        """
        top = logits.topk(2).values
        gap = top[..., 0] - top[..., 1]
        # Of two logits, the gap is all the spread that there is.
        relative = gap / logits.std(-1).clamp(min=1e-6) if logits.shape[-1] > 2 else gap
        return gap.reshape(gap.shape[0], -1).mean(1), relative.reshape(gap.shape[0], -1).mean(1)

    def disagreement(self, a: Tensor, b: Tensor) -> Tensor:
        """(images,): the share of probability that lies elsewhere in one set of logits than in the other, 0 to 1."""
        return 0.5 * (a.softmax(-1) - b.softmax(-1)).abs().sum(-1).reshape(a.shape[0], -1).mean(1)

    def model_logits(self, output: Any) -> Tensor:
        """The scores before the model's final sigmoid or softmax, if it has one."""
        scores = self.scores(output)
        if self.activation is None:
            return scores
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        limits = torch.finfo(scores.dtype)
        scores = scores.clamp(min=limits.tiny)
        return scores.log() if self.activation == "softmax" else scores.clamp(max=1 - limits.eps).logit()

    def activated(self, logits: Tensor) -> Tensor:
        """The inverse of `model_logits`."""
        if self.activation is None:
            return logits
        return logits.softmax(-1) if self.activation == "softmax" else logits.sigmoid()

    def take(self, output: Any, rows: list[int], count: int) -> Any:
        """These rows of an output or answer for `count` images."""
        if self.listed:
            return [output[row] for row in rows]
        return nested.map_tensors(lambda part: part[rows] if part.shape[:1] == (count,) else part, output)

    def join(self, outputs: Sequence[Any]) -> Any:
        """Outputs or answers for one image each, as one for them all."""
        if self.listed:
            return [entry for output in outputs for entry in output]
        return nested.map_tensors(lambda *parts: torch.cat(parts) if parts[0].shape[:1] == (1,) else parts[0], *outputs)

    def no_answer(self, answer: Any) -> Any:
        """What stands for an image that was left out, in the form of this answer for one image: NaN, or no boxes."""
        if self.listed:
            return nested.map_tensors(lambda part: part[:0] if part.ndim else part, answer)
        return nested.map_tensors(lambda part: part * (torch.nan if part.is_floating_point() else False), answer)
