"""The gate: how much of a difference from the source is a shift, and how much the classes and chance can explain."""

import torch
from torch import Tensor, nn

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.window import CHANCE_MARGIN

CLASS_SHARE = 0.6
"""A class's squared distance as a share of one image's, and what is left of it once its prediction is allowed for."""
_CLASS_MARGIN = 1.5
"""How many times the farthest source class's distance is allowed for, since that is itself an estimate."""
_MISREAD_RUN = 4.0
"""A run of one class that is half recognised shows a quarter of the imbalance of one that is fully recognised."""
_TINY = 1e-12


def unexplained_share(squared_distance: Tensor, explained: Tensor) -> Tensor:
    """The share of a distance that goes beyond what is explained: exactly 0 if none does."""
    return 1 - ((explained + _TINY) / (squared_distance + _TINY)).clamp(max=1).sqrt()


class ClassMix(nn.Module):
    """Tells from the predictions how far the pooled images are from the source's mix of classes.

    The imbalance is the share of the predictions' spread about the source's average that they have in common: 0 for
    the source's mix, and 1 if the pool may be all of one class.
    """

    stored = Stored(
        *("lean", "spread", "sameness"),
        constant=("source", "source_chance", "known"),
        at={"lean": "prior_shift", "sameness": "imbalance"},
    )

    def __init__(self, size: tuple[int, ...], shapes: Shapes, dense: bool) -> None:
        super().__init__()
        self.source = nn.Buffer(shapes.zeros(*size) + 1 / shapes.classes)
        self.source_chance = nn.Buffer(shapes.zeros())
        self.known: Tensor = nn.Buffer(shapes.zeros(0, dtype=torch.long))
        self.prior_shift = nn.Buffer(shapes.zeros(*size))
        self.spread = nn.Buffer(shapes.zeros())
        # One frame of a dense task holds many classes, so none fills the pool.
        self.imbalance = nn.Buffer(shapes.zeros() + (not dense))

    def calibrate(self, probabilities: Tensor, known: Tensor, dense: bool) -> None:
        self.source_chance.fill_(1 / len(probabilities))
        if dense:
            return
        self.known = known
        # One more image of each class, since a small source misses most of a thousand classes.
        self.source.copy_((probabilities.sum(0) + 1) / (len(probabilities) + probabilities.shape[-1]))

    def allowance(self, chance: Tensor) -> Tensor:
        """The squared distance that needs no shift to explain it, as multiples of one image's and of one class's.

        `chance` is one over the effective number of pooled images.
        """
        return torch.stack([CHANCE_MARGIN * (chance + self.source_chance), _CLASS_MARGIN * self.imbalance])

    def observe(self, logits: Tensor, rate: Tensor, chance: Tensor) -> None:
        shift = logits.softmax(-1) - self.source
        self.prior_shift.lerp_(shift.mean(0), rate)
        self.spread.lerp_(shift.square().mean(0).sum(), rate)
        agreement = self.prior_shift.square().sum() / self.spread.clamp(min=_TINY)
        self.imbalance.copy_((chance + _MISREAD_RUN * (agreement - chance).clamp(min=0)).clamp(max=1))
