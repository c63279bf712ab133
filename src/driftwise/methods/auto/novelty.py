"""How many independent images a batch is worth. Thirty frames of one scene say no more about a shift than one does."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.constants import CONSTANTS

_COARSEST = 6


def layout(coefficients: Tensor) -> Tensor:
    """Each picture's coarsest coefficients, as a unit vector. Noise, brightness and camera shake hardly turn it."""
    height, width = coefficients.shape[2:]
    return F.normalize(F.pad(coefficients, (0, _COARSEST - width, 0, _COARSEST - height)).flatten(1))


class Novelty(nn.Module):
    """Compares with the latest images that were new, not with the latest frames, so that a slow pan counts too."""

    stored = Stored("scenes", constant=("common",))

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        width = shapes.input[0] * _COARSEST**2
        self.scenes = nn.Buffer(shapes.zeros(CONSTANTS.scenes, width))
        self.common = nn.Buffer(shapes.zeros(width))

    def calibrate(self, layouts: Tensor) -> None:
        """What all source images share, as X-rays or a fixed camera's do, is no sign of a repeat."""
        self.common.copy_(F.normalize(layouts.mean(0), dim=0))

    def forward(self, layouts: Tensor, usable: Tensor | None = None) -> Tensor:
        """For each image, from 0 (a repeat, or not `usable`) to 1 (new)."""
        layouts = F.normalize(layouts - (layouts @ self.common)[:, None] * self.common)
        pool = torch.cat([self.scenes, layouts])
        likeness = (layouts @ pool.T).tril(CONSTANTS.scenes - 1).amax(1)
        novelty = ((CONSTANTS.repeat_above - likeness) / (CONSTANTS.repeat_above - CONSTANTS.new_below)).clamp(0, 1)
        novelty = novelty if usable is None else novelty * usable
        is_scene = F.pad(novelty.sign(), (CONSTANTS.scenes, 0), value=1)
        places = is_scene * torch.arange(1, pool.shape[0] + 1, device=pool.device)
        self.scenes.copy_(pool[places.topk(CONSTANTS.scenes).indices.flip(0)])
        return novelty
