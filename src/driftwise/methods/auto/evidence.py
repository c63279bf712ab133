"""How much of a difference from the source is a shift, and how much the classes and chance can explain."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.constants import CONSTANTS, constants_for

_TINY = 1e-12


class Evidence(NamedTuple):
    """What the pooled images are worth in this step."""

    rate: Tensor
    """This batch's share of the pool."""
    new_images: Tensor
    """How many independent images this batch is worth."""
    prior_shift: Tensor
    """How much more often than on the source each known class is predicted."""
    allowance: Tensor
    """The squared distance that needs no shift to explain it, as multiples of one image's and of one class's."""
    strength: float = 1.0
    """The share of the rest to undo."""


def unexplained_share(squared_distance: Tensor, explained: Tensor) -> Tensor:
    """The share of a distance that goes beyond what is explained: exactly 0 if none does."""
    return 1 - ((explained + _TINY) / (squared_distance + _TINY)).clamp(max=1).sqrt()


class ClassMix(nn.Module):
    """Tells from the predictions how far the pooled images are from the source's mix of classes.

    The imbalance is the share of the predictions' spread about the source's average that they have in common: 0 for
    the source's mix, and 1 if the pool may be all of one class.
    """

    stored = Stored(
        "lean",
        "spread",
        "sameness",
        constant=("source", "source_chance", "known"),
        at={"lean": "prior_shift", "sameness": "imbalance"},
    )

    def __init__(self, size: tuple[int, ...], shapes: Shapes, dense: bool) -> None:
        super().__init__()
        self.dense = dense
        self.source = nn.Buffer(shapes.zeros(*size) + 1 / shapes.classes)
        self.source_chance = nn.Buffer(shapes.zeros())
        self.known: Tensor = nn.Buffer(shapes.zeros(0, dtype=torch.long))
        self.prior_shift = nn.Buffer(shapes.zeros(*size))
        self.spread = nn.Buffer(shapes.zeros())
        # One frame of a dense task holds many classes, so none fills the pool.
        self.imbalance = nn.Buffer(shapes.zeros() + (not dense))

    def calibrate(self, probabilities: Tensor, known: Tensor) -> None:
        self.known = known
        # One more image of each class, since a small source misses most of a thousand classes.
        self.source.copy_((probabilities.sum(0) + 1) / (len(probabilities) + probabilities.shape[-1]))
        self.source_chance.fill_(1 / len(probabilities))

    def weigh(self, rate: Tensor, new_images: Tensor, chance: Tensor) -> Evidence:
        """`chance` is one over the effective number of pooled images."""
        prior_shift = self.prior_shift.flatten()[self.known]
        return Evidence(rate, new_images, prior_shift, self.allowance(chance))

    def allowance(self, chance: Tensor) -> Tensor:
        by_image = CONSTANTS.chance_margin * (chance + self.source_chance)
        return torch.stack([by_image, CONSTANTS.class_margin * self.imbalance])

    def for_layers(self, evidence: Evidence, distances: Tensor, spreads: Tensor, calibrated: bool) -> Evidence:
        """The plainer the shift, the less is allowed for. `distances` and `spreads` are the last step's."""
        by_image, by_class = evidence.allowance.unbind()
        if calibrated:
            # Where the predicted classes leave much unexplained, drop the allowance for whatever classes might do.
            explained = CONSTANTS.class_residual * spreads[:, 1] + by_image * spreads[:, 0]
            unknown = 1 - evidence.prior_shift.square().sum() / self.prior_shift.square().sum().clamp(min=_TINY)
            by_class = by_class * (_fading(distances, explained) + unknown).clamp(CONSTANTS.least_class_allowance, 1.0)
        else:
            # The reference, which is the layers' stored statistics, is itself in doubt.
            by_class = CONSTANTS.class_per_image * by_class
            fading = _fading(distances, spreads[:, 0] * (by_image + CONSTANTS.stored_slack + by_class))
            by_image = by_image + (CONSTANTS.stored_slack * fading).clamp(min=CONSTANTS.least_stored_slack)
        own = constants_for(self.dense)
        return evidence._replace(allowance=own.allowance * torch.stack([by_image, by_class]), strength=own.strength)

    def observe(self, logits: Tensor, evidence: Evidence, chance: Tensor) -> None:
        if self.dense:
            return
        shift = logits.softmax(-1) - self.source
        self.prior_shift.lerp_(shift.mean(0), evidence.rate)
        self.spread.lerp_(shift.square().mean(0).sum(), evidence.rate)
        agreement = self.prior_shift.square().sum() / self.spread.clamp(min=_TINY)
        self.imbalance.copy_((chance + CONSTANTS.misread_run * (agreement - chance).clamp(min=0)).clamp(max=1))


def _fading(distances: Tensor, explained: Tensor) -> Tensor:
    """1 while every layer's distance is explained, and falling to 0 as the worst one's is not."""
    return (distances / (explained + _TINY)).amax(0).clamp(min=1) ** -CONSTANTS.severity_power
