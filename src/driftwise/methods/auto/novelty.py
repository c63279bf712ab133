"""How many independent images a batch is worth. Thirty frames of one scene say no more about a shift than one does."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.model.probing import Shapes

_COARSEST = 6
_SCENES = 16
# The correlation of two layouts up to which an image counts in full, and from which it counts for nothing.
_UNLIKE, _ALIKE = 0.7, 0.85


def layout(waves: Tensor) -> Tensor:
    """Each picture's coarsest waves, as a unit vector: noise, brightness and a trembling camera hardly turn it."""
    height, width = waves.shape[2:]
    return F.normalize(F.pad(waves, (0, _COARSEST - width, 0, _COARSEST - height)).flatten(1))


class Novelty(nn.Module):
    """Compares with the latest images that were new, not with the latest frames, so that a slow pan counts too."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        width = shapes.input[0] * _COARSEST**2
        self.scenes = nn.Buffer(shapes.zeros(_SCENES, width))
        self.common = nn.Buffer(shapes.zeros(width))

    def calibrate(self, layouts: Tensor) -> None:
        """What all source images share, as X-rays or a fixed camera's do, is no sign of a repeat."""
        self.common.copy_(F.normalize(layouts.mean(0), dim=0))

    def forward(self, layouts: Tensor) -> Tensor:
        """For each image, from 0 (a repeat) to 1 (new)."""
        layouts = F.normalize(layouts - (layouts @ self.common)[:, None] * self.common)
        pool = torch.cat([self.scenes, layouts])
        likeness = (layouts @ pool.T).tril(_SCENES - 1).amax(1)
        novelty = ((_ALIKE - likeness) / (_ALIKE - _UNLIKE)).clamp(0, 1)
        is_scene = F.pad(novelty.sign(), (_SCENES, 0), value=1)
        places = is_scene * torch.arange(1, len(pool) + 1, device=pool.device)
        self.scenes.copy_(pool[places.topk(_SCENES).indices.flip(0)])
        return novelty
