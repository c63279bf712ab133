"""Describing a picture of any size from a small sample of its pixels: its colour, its spectrum and its layout."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from driftwise.core.input.padding import picture_lines

BANDS = 10
"""Of spatial frequency, along each axis."""
LAYOUT = 6
"""The coarsest cosines along each axis, which make a picture's layout."""
LONGEST_SIDE = 128
"""A longer side is sampled as this many pixels, in evenly spaced runs."""
_RUN = 16
LONGEST_PADDED_SIDE = 2 * _RUN - 1
"""In its place for input that may be letterboxed: runs can be spread over the picture alone, whatever its size."""
_COARSE = 8


def is_picture(size: tuple[int, ...]) -> bool:
    return len(size) == 3 and size[0] <= 4 and min(size[1:]) >= 8


def cosines(size: int) -> Tensor:
    """The orthonormal DCT-II matrix. Unlike Fourier's, it does not wrap one edge of an image onto the other."""
    index = torch.arange(size, dtype=torch.float64)
    waves = torch.cos(math.pi / size * index[:, None] * (index + 0.5))
    return waves / waves.norm(dim=1, keepdim=True)


def bands(size: int) -> Tensor:
    """(frequencies, bands): each frequency's shares in overlapping bands, which are narrower at low frequencies."""
    place = torch.linspace(0, 1, size, dtype=torch.float64) ** (2 / 3) * (BANDS - 1)
    return (-4 * (place[:, None] - torch.arange(BANDS)).square()).clamp(min=-60).softmax(1)


class Axis(nn.Module):
    """The pixels that are sampled along one side, and the transforms of those."""

    def __init__(self, side: int, longest: int) -> None:
        super().__init__()
        self.is_whole = side <= longest
        runs, run = (1, side) if self.is_whole else (min(side, LONGEST_SIDE) // _RUN, _RUN)
        self.places = nn.Buffer(((torch.arange(runs) + 0.5) / runs).repeat_interleave(run), persistent=False)
        self.steps = nn.Buffer((torch.arange(run) - run / 2).repeat(runs), persistent=False)
        self.pixels = nn.Buffer((self.places * side).round().add(self.steps).long(), persistent=False)
        self.transform = nn.Buffer(torch.block_diag(*[cosines(run)] * runs), persistent=False)
        self.layout = nn.Buffer(cosines(runs * run)[:LAYOUT], persistent=False)
        # Means over the frequencies: of each band, of the coarse ones, of all, and of all as neighbours see them.
        index = torch.arange(run)
        coarse = index < min(_COARSE // runs, run // 2)
        means = torch.cat([bands(run).T, torch.stack([coarse, index >= 0])]).repeat(1, runs)
        neighbours = torch.cos(math.pi / run * (index + 0.5)).repeat(1, runs) / (runs * run)
        self.means = nn.Buffer(torch.cat([means / means.sum(1, keepdim=True), neighbours]), persistent=False)
        self.coarse_share = min(_COARSE // runs, run // 2) / run

    def within(self, lines: Tensor) -> Tensor:
        """(images, pixels), spread over the `lines` that are 1."""
        first, count = lines.argmax(1, keepdim=True), lines.sum(1, keepdim=True)
        return first + ((self.places * count).round() + self.steps).clamp(min=0).minimum(count - 1).long()


class Spectrum(NamedTuple):
    """Of each picture. The channels are brightness, and then differences of colour."""

    colour: Tensor
    power: Tensor
    """(images, channels, bands, bands)."""
    layout: Tensor
    structure: Tensor
    """The coarse frequencies' power over that of the rest, which is 1 for white noise."""
    texture: Tensor
    """The stronger correlation of the pixels with those below or those beside them."""


class Sampler(nn.Module):
    """For pictures of one size."""

    def __init__(self, like: Tensor, longest: int = LONGEST_SIDE) -> None:
        super().__init__()
        self.size = channels, height, width = like.shape[1:]
        self.colours = nn.Buffer(cosines(channels), persistent=False)
        self.rows, self.columns = Axis(height, longest), Axis(width, longest)
        self.skips_padding = longest == LONGEST_PADDED_SIDE and not (self.rows.is_whole or self.columns.is_whole)
        self.to(like)

    def sample(self, x: Tensor) -> Tensor:
        if self.skips_padding:
            rows, columns = picture_lines(x)
            pixels = self.rows.within(rows)[:, None, :, None] * x.shape[3] + self.columns.within(columns)[:, None, None]
            return x.flatten(2).gather(2, pixels.flatten(2).expand(-1, x.shape[1], -1)).unflatten(2, pixels.shape[2:])
        x = x if self.rows.is_whole else x.index_select(2, self.rows.pixels)
        return x if self.columns.is_whole else x.index_select(3, self.columns.pixels)

    def analyse(self, sample: Tensor) -> Spectrum:
        rows, columns = self.rows, self.columns
        mixed = (self.colours @ sample.flatten(2)).view(sample.shape)
        colour = mixed.mean((2, 3), keepdim=True)
        centred = mixed - colour
        means = rows.means @ (rows.transform @ centred @ columns.transform.T).square() @ columns.means.T
        coarse, _, _, _, total, beside, _, below, _ = means[:, 0, BANDS:, BANDS:].flatten(1).unbind(1)
        share = rows.coarse_share * columns.coarse_share
        structure = coarse * (1 - share) / total.sub(coarse, alpha=share).clamp(min=1e-12)
        layout = (rows.layout @ centred @ columns.layout.T).flatten(1)
        texture = beside.abs().maximum(below.abs()) / total
        return Spectrum(colour.flatten(1), means[..., :BANDS, :BANDS], layout, structure, texture)
