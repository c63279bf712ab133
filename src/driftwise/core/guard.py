"""Deciding when to keep a state as healthy, and when to go back to it."""

from typing import Literal

import torch
from torch import nn

from driftwise.core.monitor import WINDOW

HEALTHY_BELOW = 0.05
COLLAPSED_ABOVE = 0.25


class Guard(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.healthy_images = nn.Buffer(torch.tensor(0))

    def judge(self, collapse: float, images: int) -> Literal["keep", "roll back"] | None:
        """A state is kept once a whole window of images has been healthy."""
        if collapse >= HEALTHY_BELOW:
            self.healthy_images.zero_()
            return "roll back" if collapse > COLLAPSED_ABOVE else None
        if self.healthy_images.add_(images) < WINDOW:
            return None
        self.healthy_images.zero_()
        return "keep"
