"""Telling frames of plain sensor noise, as in a blackout or with static on the line, from pictures."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.state import Stored

_BLOCKS = 8
# White noise scores 1, and stays below the first. Photographs, even of 32 pixels and under heavy noise, lie far above.
_NOISE_BELOW, _PICTURES_ABOVE = 2.0, 6.0
# A fine weave or grating averages out in a block as noise does, but its neighbouring pixels are correlated.
_TEXTURE_ABOVE = 0.35


def is_picture(size: tuple[int, ...]) -> bool:
    return len(size) == 3 and size[0] <= 4 and min(size[1:]) >= 8


def _texture(grey: Tensor) -> Tensor:
    """For each centred image, the stronger correlation of its pixels with those below or those beside them."""
    below, beside = grey[:, :, 1:] * grey[:, :, :-1], grey[..., 1:] * grey[..., :-1]
    covariance = below.mean((1, 2, 3)).abs().maximum(beside.mean((1, 2, 3)).abs())
    return covariance / grey.square().mean((1, 2, 3)).clamp(min=1e-12)


def _structure(grey: Tensor) -> Tensor:
    """For each centred image, the variance between blocks over that which their own noise would give (Fisher's F)."""
    block = [max(side // _BLOCKS, 2) for side in grey.shape[2:]]
    between = F.avg_pool2d(grey, block).square().mean((1, 2, 3))
    within = (grey.square().mean((1, 2, 3)) - between).clamp(min=1e-12)
    return (block[0] * block[1] - 1) * between / within


class Blackout(nn.Module):
    """Some models' ordinary input looks like noise, so frames are judged only once the input has shown pictures."""

    stored = Stored("has_seen_pictures")

    def __init__(self) -> None:
        super().__init__()
        self.has_seen_pictures = nn.Buffer(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        """For each image, whether it shows nothing but noise."""
        if not is_picture(x.shape[1:]):
            return x.new_zeros(x.shape[0], dtype=torch.bool)
        grey = x.mean(1, keepdim=True)
        # Less one of its own pixels first, so that rounding leaves nothing of a plain frame.
        grey = grey - grey[..., :1, :1]
        grey = grey - grey.mean((2, 3), keepdim=True)
        structure = _structure(grey)
        seen = structure.amin(0) > _PICTURES_ABOVE
        self.has_seen_pictures.copy_(self.has_seen_pictures.maximum(seen.to(x.dtype)))
        return (structure < _NOISE_BELOW) & (_texture(grey) < _TEXTURE_ABOVE) & (self.has_seen_pictures > 0)
