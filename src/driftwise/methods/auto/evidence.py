"""How much of a difference from the source is a shift, and how much the classes and chance can explain."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from driftwise.core.model.probing import Shapes

CHANCE_MARGIN = 2.0
_CLASS_MARGIN = 1.5
# A run of one class that is half recognised shows a quarter of the agreement of one that is fully recognised.
_MISREAD_RUN = 4.0
# Stored statistics come from augmented images and moving weights, so clean images lie up to this far from them, as a
# share of one image's squared distance. Once a shift is plain, that matters little.
_STORED_SLACK, _LEAST_STORED_SLACK = 0.5, 0.05
_CLASS_PER_IMAGE = 0.6
# What may be left of a class's squared distance once the predicted classes are set aside.
_CLASS_LEFT = 0.6
_LEAST_DOUBT = 0.01
_POWER = 3
_TINY = 1e-12


class Evidence(NamedTuple):
    """What the pooled images are worth in this step."""

    rate: Tensor
    """This batch's share of the pool."""
    new_images: Tensor
    """How many independent images this batch is worth."""
    sameness: Tensor
    """0 if the pool has the source's mix of classes, 1 if it may be all of one class."""
    lean: Tensor
    """How much more often than on the source each known class is predicted."""
    allowance: Tensor
    """The squared distance that needs no shift to explain it, as multiples of one image's and of one class's."""


def unexplained_share(squared_distance: Tensor, explained: Tensor) -> Tensor:
    """The share of a distance that goes beyond what is explained: exactly 0 if none does."""
    return 1 - (explained / squared_distance).nan_to_num_(1.0).clamp_(max=1).sqrt_()


class ClassMix(nn.Module):
    """Tells from the predictions how far the pooled images lean to a few classes.

    The measure is the share of the predictions' spread about the source's average that they have in common.
    """

    def __init__(self, size: tuple[int, ...], shapes: Shapes) -> None:
        super().__init__()
        self.source = nn.Buffer(shapes.zeros(*size) + 1 / shapes.classes)
        self.source_chance = nn.Buffer(shapes.zeros())
        self.known: Tensor = nn.Buffer(shapes.zeros(0, dtype=torch.long))
        self.lean = nn.Buffer(shapes.zeros(*size))
        self.spread = nn.Buffer(shapes.zeros())
        self.sameness = nn.Buffer(shapes.zeros() + 1)

    def calibrate(self, probabilities: Tensor, known: Tensor) -> None:
        self.known = known
        # One more image of each class, since a small source misses most of a thousand classes.
        self.source.copy_((probabilities.sum(0) + 1) / (len(probabilities) + probabilities.shape[-1]))
        self.source_chance.fill_(1 / len(probabilities))

    def weigh(self, rate: Tensor, new_images: Tensor, chance: Tensor) -> Evidence:
        """`chance` is one over the effective number of pooled images."""
        allowance = torch.stack([CHANCE_MARGIN * (chance + self.source_chance), _CLASS_MARGIN * self.sameness])
        return Evidence(rate, new_images, self.sameness, self.lean.flatten()[self.known], allowance)

    def for_layers(self, evidence: Evidence, distances: Tensor, spreads: Tensor) -> Evidence:
        """Where the predicted classes leave much unexplained, drop the allowance for whatever classes might do.

        `distances` and `spreads` are those of all layers, at the last step.
        """
        severity = (distances / (_CLASS_LEFT * spreads[:, 1] + evidence.allowance[0] * spreads[:, 0] + _TINY)).max()
        unknown = 1 - evidence.lean.square().sum() / self.lean.square().sum().clamp(min=_TINY)
        doubt = (severity.clamp(min=1) ** -_POWER + unknown).clamp(_LEAST_DOUBT, 1)
        by_image, by_class = evidence.allowance
        return evidence._replace(allowance=torch.stack([by_image, doubt * by_class]))

    def for_stored_statistics(self, evidence: Evidence, distances: Tensor, spreads: Tensor) -> Evidence:
        """The same without source data, where the reference itself is in doubt."""
        by_image, by_class = evidence.allowance
        by_class = _CLASS_PER_IMAGE * by_class
        severity = (distances / (spreads[:, 0] * (by_image + _STORED_SLACK + by_class) + _TINY)).max()
        slack = (_STORED_SLACK * severity.clamp(min=1) ** -_POWER).clamp(min=_LEAST_STORED_SLACK)
        return evidence._replace(allowance=torch.stack([by_image + slack, by_class]))

    def observe(self, probabilities: Tensor, rate: Tensor, chance: Tensor) -> None:
        lean = probabilities - self.source
        self.lean.lerp_(lean.mean(0), rate)
        self.spread.lerp_(lean.square().sum() / len(lean), rate)
        agreement = self.lean.square().sum() / self.spread.clamp(min=_TINY)
        self.sameness.copy_((chance + _MISREAD_RUN * (agreement - chance).clamp(min=0)).clamp(max=1))
