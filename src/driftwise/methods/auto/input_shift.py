"""The colour and the spectrum of the recent pictures, against those of the source."""

import torch
from torch import Tensor, nn

from driftwise.core.input.sampling import BANDS
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.evidence import unexplained_share
from driftwise.methods.auto.source_groups import Groups
from driftwise.methods.auto.stage import Shift

# Of the source's whole power. It keeps empty bands, such as the colours of grey images, from counting.
FLOOR = 1e-6


class Matched(nn.Module):
    """A pooled statistic and its source value."""

    stored = Stored("pooled", constant=("source", "spreads", "by_class"))

    def __init__(self, shapes: Shapes, *size: int) -> None:
        super().__init__()
        self.pooled = nn.Buffer(shapes.zeros(*size))
        self.source = nn.Buffer(shapes.zeros(*size))
        # Squared distances from the source: of the average image and of the farthest class, and the latter by entry.
        self.spreads = nn.Buffer(shapes.zeros(2))
        self.by_class = nn.Buffer(shapes.zeros(*size))

    def take_spreads(self, of_images: Tensor, of_classes: Tensor) -> None:
        """From each source image's and each source class's difference from the source."""
        self.by_class.copy_(of_classes.square().amax(0))
        self.spreads.copy_(torch.stack([of_images.square().mean(), self.by_class.mean()]))

    def shift(self, difference: Tensor, allowance: Tensor, imbalance: Tensor) -> Tensor:
        """The part of `difference` to undo: none unless it stands out as a whole, and never what a class could do."""
        squared = difference.square()
        whole = unexplained_share(squared.mean(), self.spreads @ allowance)
        return difference * unexplained_share(squared, imbalance * self.by_class) * whole * (2 - whole)


class InputShift(nn.Module):
    stored = Stored("colour", "power", constant=("colour_var", "floor"))

    def __init__(self, shapes: Shapes, dense: bool, matched: type[Matched] = Matched) -> None:
        super().__init__()
        channels = shapes.input[0]
        # A change of contrast moves all bands alike, and blur and noise leave the coarse ones alone. In the coarsest,
        # a classifier's picture shows mostly its class. A dense frame is sampled in short runs, so no other is coarse.
        self.coarse = slice(0, 1) if dense else slice(1, 4)
        self.colour = matched(shapes, channels)
        self.power = matched(shapes, channels, BANDS, BANDS)
        self.colour_var = nn.Buffer(shapes.zeros(channels))
        self.floor = nn.Buffer(shapes.zeros())

    def calibrate(self, colour: Tensor, power: Tensor, members: Tensor) -> None:
        """From each source image's colour and power, and the groups that it is in."""
        self.colour.source.copy_(colour.mean(0))
        self.colour.take_spreads(colour - self.colour.source, Groups.means(colour, members) - self.colour.source)
        self.colour_var.copy_(colour.var(0, correction=0))
        self.floor.copy_(FLOOR * power.mean() + 1e-12)
        power = power + self.floor
        self.power.source.copy_(power.mean(0))
        self.power.take_spreads((power / self.power.source - 1) / 2, self._log_amplitude(Groups.means(power, members)))

    def observe(self, colour: Tensor, power: Tensor, weights: Tensor, rate: Tensor) -> None:
        shares = weights / weights.sum().clamp(min=1)
        self.colour.pooled.lerp_(shares @ colour, rate)
        self.power.pooled.lerp_((shares @ power.flatten(1)).view(power.shape[1:]) + self.floor, rate)

    def forward(self, allowance: Tensor, imbalance: Tensor) -> Shift:
        colour = self.colour.shift(self.colour.pooled - self.colour.source, allowance, imbalance)
        amplitude = self.power.shift(self._log_amplitude(self.power.pooled + self.floor), allowance, imbalance)
        return Shift(colour, amplitude, (-amplitude[0, self.coarse, self.coarse].mean()).clamp(min=0))

    def _log_amplitude(self, power: Tensor) -> Tensor:
        return (power / self.power.source).log() / 2
