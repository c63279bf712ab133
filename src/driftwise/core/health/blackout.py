"""Telling frames of plain sensor noise, as in a blackout or with static on the line, from pictures."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.state import Stored

_BLOCKS = 8
# White noise scores 1, and stays below the first. Photographs, even of 32 pixels and under heavy noise, lie far above.
_NOISE_BELOW, _PICTURES_ABOVE = 2.0, 6.0


def is_picture(size: tuple[int, ...]) -> bool:
    return len(size) == 3 and size[0] <= 4 and min(size[1:]) >= 8


def _structure(x: Tensor) -> Tensor:
    """For each image, the variance between blocks of pixels over that which their own noise would give (Fisher's F)."""
    grey = x.mean(1, keepdim=True)
    grey = grey - grey.mean((2, 3), keepdim=True)
    block = [max(side // _BLOCKS, 2) for side in x.shape[2:]]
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
        structure = _structure(x)
        seen = structure.amin(0) > _PICTURES_ABOVE
        self.has_seen_pictures.copy_(self.has_seen_pictures.maximum(seen.to(x.dtype)))
        return (structure < _NOISE_BELOW) & (self.has_seen_pictures > 0)
