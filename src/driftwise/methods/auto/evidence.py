"""How much of a difference from the source is a shift, and how much the classes and chance can explain."""

from dataclasses import dataclass

from torch import Tensor, nn

from driftwise.core.probing import Shapes

# A run of one class that is half recognised shows a quarter of the agreement of one that is fully recognised.
_MISREAD_RUN = 4.0
_CHANCE_MARGIN = 2.0
_CLASS_MARGIN = 1.5
TINY = 1e-12


@dataclass(frozen=True)
class Evidence:
    """What the pooled images are worth in this step."""

    rate: Tensor
    """This batch's share of the pool."""
    chance: Tensor
    """One over the effective number of pooled images."""
    sameness: Tensor
    """0 if the pool has the source's mix of classes, 1 if it may be all of one class."""

    def explained(self, by_image: Tensor, by_class: Tensor) -> Tensor:
        """The squared distance that needs no shift, given how far one source image and one class lie from the rest."""
        return _CHANCE_MARGIN * self.chance * by_image + _CLASS_MARGIN * self.sameness * by_class


def unexplained_share(squared_distance: Tensor, explained: Tensor) -> Tensor:
    """The share of a distance that goes beyond what is explained: exactly 0 if none does."""
    return (1 - (explained / squared_distance.clamp(min=TINY)).sqrt()).clamp(min=0)


class ClassMix(nn.Module):
    """Tells from the predictions how far the pooled images lean to a few classes.

    The measure is the share of the predictions' spread about the source's average that they have in common.
    """

    def __init__(self, size: tuple[int, ...], shapes: Shapes) -> None:
        super().__init__()
        self.source = nn.Buffer(shapes.zeros(*size) + 1 / shapes.classes)
        self.lean = nn.Buffer(shapes.zeros(*size))
        self.spread = nn.Buffer(shapes.zeros())
        self.agreement = nn.Buffer(shapes.zeros() + 1)

    def sameness(self) -> Tensor:
        return (_MISREAD_RUN * self.agreement).clamp(max=1)

    def observe(self, probabilities: Tensor, rate: Tensor, chance: Tensor) -> None:
        lean = probabilities - self.source
        self.lean.lerp_(lean.mean(0), rate)
        self.spread.lerp_(lean.square().sum() / len(lean), rate)
        self.agreement.copy_(self.lean.square().sum() / self.spread.clamp(min=TINY))
