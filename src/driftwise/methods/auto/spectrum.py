"""A filter that gives the input the source's colour and power spectrum, which undoes noise, haze and some blur."""

import math

import torch
from torch import Tensor, nn

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.constants import CONSTANTS
from driftwise.methods.auto.evidence import unexplained_share
from driftwise.methods.auto.source_groups import Groups

BANDS = 10
_COARSE = slice(1, 4)
# Of the source's whole power. It keeps empty bands, such as the colours of grey images, from counting.
_FLOOR = 1e-6


def _cosines(size: int, like: Tensor) -> Tensor:
    """The orthonormal DCT-II matrix. Unlike Fourier's, it does not wrap one edge of an image onto the other."""
    index = torch.arange(size, dtype=like.dtype, device=like.device)
    cosines = torch.cos(math.pi / size * index[:, None] * (index + 0.5))
    return cosines / cosines.norm(dim=1, keepdim=True)


def _bands(size: int, like: Tensor) -> Tensor:
    """(frequencies, bands): each frequency's shares in overlapping bands, which are narrower at low frequencies."""
    place = torch.linspace(0, 1, size, dtype=like.dtype, device=like.device) ** (2 / 3) * (BANDS - 1)
    distance = place[:, None] - torch.arange(BANDS, dtype=like.dtype, device=like.device)
    return (-4 * distance.square()).clamp(min=-60).softmax(1)


class Basis(nn.Module):
    """Takes pictures of one size to frequencies and back. Over the channels, it parts brightness from colour."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.size = channels, height, width = like.shape[1:]
        self.colours = nn.Buffer(_cosines(channels, like), persistent=False)
        self.rows = nn.Buffer(_cosines(height, like), persistent=False)
        self.columns = nn.Buffer(_cosines(width, like), persistent=False)
        self.row_bands = nn.Buffer(_bands(height, like), persistent=False)
        self.column_bands = nn.Buffer(_bands(width, like), persistent=False)
        self.row_means = nn.Buffer((self.row_bands / self.row_bands.sum(0)).T, persistent=False)
        self.column_means = nn.Buffer(self.column_bands / self.column_bands.sum(0), persistent=False)

    def analyse(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's mean colour (C), its cosine coefficients (C, H, W), and their power (C, bands, bands)."""
        mixed = (self.colours @ x.flatten(2)).view(x.shape)
        colour = mixed.mean((2, 3))
        coefficients = self.rows @ (mixed - colour[..., None, None]) @ self.columns.T
        return colour, coefficients, self.row_means @ coefficients.square() @ self.column_means

    def per_frequency(self, per_band: Tensor) -> Tensor:
        return self.row_bands @ per_band @ self.column_bands.T

    def synthesise(self, colour: Tensor, coefficients: Tensor) -> Tensor:
        mixed = self.rows.T @ coefficients @ self.columns + colour[..., None, None]
        return (self.colours.T @ mixed.flatten(2)).view(coefficients.shape)


def describe(colour: Tensor, power: Tensor) -> Tensor:
    """A few nearly independent numbers for each image: its colour, its contrast and its spectrum's slopes."""
    logs = (power + 1e-5).log()
    across, down = logs[:, :, 1:, :5].mean(3), logs[:, :, :5, 1:].mean(2)
    rings = torch.stack([across, down, logs.diagonal(dim1=2, dim2=3)[..., 1:]]).mean(0)
    return torch.cat([colour[..., None], rings[..., :1], rings.diff(dim=2)], 2).flatten(1)


class Matched(nn.Module):
    """A pooled statistic and its source value."""

    stored = Stored("pooled", constant=("source", "spreads", "by_class"))

    def __init__(self, shapes: Shapes, *size: int) -> None:
        super().__init__()
        self.pooled = nn.Buffer(shapes.zeros(*size))
        self.source = nn.Buffer(shapes.zeros(*size))
        # Squared distances from the source: as in a layer's Alignment, and of each entry's farthest class.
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


class InputFilter(nn.Module):
    stored = Stored("colour", "power", "offset", "log_gain", constant=("colour_var", "floor"))

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        channels = shapes.input[0]
        self.colour = Matched(shapes, channels)
        self.power = Matched(shapes, channels, BANDS, BANDS)
        self.colour_var = nn.Buffer(shapes.zeros(channels))
        self.floor = nn.Buffer(shapes.zeros())
        self.offset = nn.Buffer(shapes.zeros(channels))
        self.log_gain = nn.Buffer(shapes.zeros(channels, BANDS, BANDS))

    def calibrate(self, colour: Tensor, power: Tensor, members: Tensor) -> None:
        """From each source image's colour and power, and the groups that it is in."""
        self.colour.source.copy_(colour.mean(0))
        self.colour.take_spreads(colour - self.colour.source, Groups.means(colour, members) - self.colour.source)
        self.colour_var.copy_(colour.var(0, correction=0))
        self.floor.copy_(_FLOOR * power.mean() + 1e-12)
        power = power + self.floor
        self.power.source.copy_(power.mean(0))
        self.power.take_spreads((power / self.power.source - 1) / 2, self._log_amplitude(Groups.means(power, members)))

    def _log_amplitude(self, power: Tensor) -> Tensor:
        return (power / self.power.source).log() / 2

    def acts(self) -> Tensor:
        return self.offset.abs().sum() + self.log_gain.abs().sum() > 0

    def observe(self, colour: Tensor, power: Tensor, weights: Tensor, rate: Tensor) -> None:
        shares = weights / weights.sum().clamp(min=1)
        self.colour.pooled.lerp_(shares @ colour, rate)
        self.power.pooled.lerp_((shares @ power.flatten(1)).view(power.shape[1:]) + self.floor, rate)

    def retune(self, allowance: Tensor, imbalance: Tensor) -> None:
        """Set the filter to what the pooled images ask for."""
        self.offset.copy_(-self.colour.shift(self.colour.pooled - self.colour.source, allowance, imbalance))
        excess = self.power.shift(self._log_amplitude(self.power.pooled), allowance, imbalance)
        # A change of contrast moves all bands alike, and is simply undone.
        contrast = (-excess[0, _COARSE, _COARSE].mean()).clamp(min=0)
        # Added power is taken for noise, and gets Wiener's gain: the ratio of the powers, not of the amplitudes.
        log_gain = torch.where(excess > 0, -2 * excess, -excess)
        # Missing detail may be lost, not just faint: restore half of it in brightness, and none in colour.
        restored = (log_gain - contrast).clamp(min=0)
        log_gain = log_gain - restored
        log_gain[0] += CONSTANTS.restored_detail * restored[0]
        self.log_gain.copy_(log_gain.clamp(max=math.log(CONSTANTS.largest_gain)))

    def change(self, coefficients: Tensor, basis: Basis) -> Tensor:
        """What to add to the images: exactly zero while there is no shift."""
        return basis.synthesise(self.offset, coefficients * basis.per_frequency(self.log_gain).expm1())
