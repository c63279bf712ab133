"""What one step of an adapter gives: the answer, and what it found on the way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Grounds(NamedTuple):
    """What a classifier's answers are judged by, with a row for each image."""

    logits: Tensor
    """Of the forward pass."""
    features: Tensor
    answers: Tensor
    """The logits that were answered."""
    out_of_context: Tensor
    """Those, without what the preceding images say of the class."""
    novelty: Tensor
    """From 0 for a repeat of a recent image to 1."""
    usable: Tensor
    """1, or 0 for a frame that shows nothing."""

    @property
    def context(self) -> Tensor:
        """A run of one class is evidence for an answer, and the same picture again is not."""
        return ((self.answers - self.out_of_context) * self.novelty[:, None]).nan_to_num(0.0, 0.0, 0.0)


class FrozenPass(NamedTuple):
    """The frozen model's answer on a batch, from a method that compares itself with that."""

    logits: Tensor
    adapted: Tensor
    """The method's logits, in the same form."""
    moments: Sequence[Tensor]
    """What the monitor measures drift on."""
    share: Tensor
    """Of this batch among those that were compared since the input last changed."""


class Step(NamedTuple):
    logits: Tensor
    answer: Any = None
    """In the model's own form. None if it follows from the logits."""
    usable: bool = True
    """Whether any frame showed a picture."""
    learnt: bool = True
    """Whether the batch left a trace in the state."""
    frozen: FrozenPass | None = None
    grounds: Grounds | None = None
    block: Grounds | None = None
    """Those of the latest images, if the method has just learnt from them. Each image is in one block."""
