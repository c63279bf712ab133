"""The interface of a task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor


@dataclass(frozen=True)
class Task:
    """A kind of output.

    Methods work on *logits*: a tensor with a row for each image and the classes last, so that softmax applies. The
    caller gets the *answer*, which has the model's own form.
    """

    name: ClassVar[str]

    def logits(self, output: Any) -> Tensor:
        """The logits in a model's output, or in an answer."""
        raise NotImplementedError

    def answer(self, logits: Tensor) -> Any:
        raise NotImplementedError

    def targets(self, labels: Tensor) -> Tensor:
        """Source labels as class numbers, one for each softmax in the logits. Raises if they have another form."""
        raise NotImplementedError

    def probabilities(self, answer: Any) -> Tensor:
        return self.logits(answer).float().softmax(-1)

    def row(self, answer: Any, classes: Sequence[str] | None) -> dict[str, Any]:
        """The answer for a batch of one image, as `prediction`, `class` and `confidence`."""
        raise NotImplementedError
