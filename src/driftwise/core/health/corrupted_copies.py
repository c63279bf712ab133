"""Corrupted copies of source images, on which a model makes mistakes whose labels are known.

Each corruption takes a batch in [0,1] and a severity from 0 to 1 for each image, shaped (images, 1, 1, 1).
Noise, blur, weather and compression are left out, so that they can test the estimates.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from driftwise.core.learning.image_ops import warp
from driftwise.core.learning.random import Random

Corruption = Callable[[Tensor, Tensor, Random], Tensor]


def occlusion(x: Tensor, severity: Tensor, random: Random) -> Tensor:
    hidden = F.interpolate(random.uniform(len(x), 1, 5, 5), x.shape[2:]) < 0.7 * severity
    return torch.where(hidden, random.uniform(*x.shape[:2], 1, 1).to(x), x)


def viewpoint(x: Tensor, severity: Tensor, random: Random) -> Tensor:
    """Turned, stretched and moved."""
    matrix = torch.eye(2).to(x) + 0.6 * severity[:, 0] * random.normal(len(x), 2, 2)
    offset = 0.15 * min(x.shape[2:]) * severity[:, 0, 0] * random.normal(len(x), 2)
    return warp(x[:, None], matrix, offset, padding="reflection")[:, 0]


def tone_curve(x: Tensor, severity: Tensor, random: Random) -> Tensor:
    """A wave in each channel's response, which gives false colours."""
    phase = random.uniform(*x.shape[:2], 1, 1, high=2 * math.pi)
    return x.lerp(0.5 + 0.5 * torch.sin(8 * x + phase), severity)


def outlines(x: Tensor, severity: Tensor, random: Random) -> Tensor:
    """Towards dark edges on white."""
    grey = x.mean(1, keepdim=True)
    edges = F.max_pool2d(grey, 3, 1, 1) - grey
    drawing = 1 - edges / (4 * edges.mean((2, 3), keepdim=True) + 1e-6)
    return x.lerp(drawing.clamp(0, 1), (1.5 * severity).clamp(max=1))


def clutter(x: Tensor, severity: Tensor, random: Random) -> Tensor:
    """Another image shows through, in small tiles."""
    other = x.roll(1, 0).flip(2).repeat(1, 1, 3, 3)
    return x.lerp(F.adaptive_avg_pool2d(other, (x.shape[2], x.shape[3])), 0.7 * severity)


CORRUPTIONS: tuple[Corruption, ...] = (occlusion, viewpoint, tone_curve, outlines, clutter)


def corrupted(x: Tensor, turn: int, random: Random) -> Tensor:
    """A batch of any shape and scale under the corruption whose turn it is, each image at a random severity."""
    planes = x.flatten(1, -3) if x.ndim > 3 else x.reshape(len(x), -1, 1, x.shape[-1])
    # The batch's own range stands for black and white, so the model's normalisation need not be known.
    low = planes.amin((0, 2, 3), keepdim=True)
    span = (planes.amax((0, 2, 3), keepdim=True) - low).clamp(min=1e-12)
    severity = random.uniform(len(x), 1, 1, 1).to(x)
    changed = CORRUPTIONS[turn % len(CORRUPTIONS)]((planes - low) / span, severity, random)
    return (low + span * changed.clamp(0, 1)).to(x).reshape(x.shape)
