"""The papers' augmentations. Each takes a batch in [0,1] and the adapter's random draws."""

import math

import torch
from torch import Tensor

from driftwise.core.learning import image_ops as ops
from driftwise.core.learning.random import Random


def _draw(random: Random, like: Tensor, groups: int, *ranges: tuple[float, float]) -> list[Tensor]:
    units = random.uniform(len(ranges), groups).to(like.dtype)
    return [low + (high - low) * unit for unit, (low, high) in zip(units, ranges, strict=True)]


def cotta_views(images: Tensor, random: Random, views: int = 1, soft: bool = True) -> Tensor:
    """CoTTA's augmentation: `views` versions of the batch end to end, each with one draw for all its images.

    Without `soft` it is ROID's: reflected borders, no blur and no noise.
    """
    x = images.clamp(0, 1).expand(views, *images.shape)
    colours = _draw(random, x, views, (0.6, 1.4), (0.7, 1.3), (0.5, 1.5), (-0.06, 0.06), (0.7, 1.3))
    x = ops.jitter_colours(x, torch.stack(colours, 1), random.permutation(views, 5))

    # Shifts reach 1/16 of a side that was padded to twice its length.
    height, width = images.shape[2:]
    angle, zoom, right, down, sigma = _draw(
        random, x, views, (-math.pi / 12, math.pi / 12), (0.9, 1.1), (-width / 8, width / 8),
        (-height / 8, height / 8), (0.001, 0.5),
    )  # fmt: skip
    cos, sin = angle.cos() / zoom, angle.sin() / zoom
    matrix = torch.stack([cos, sin, -sin, cos], 1).view(views, 2, 2)
    offset = -(matrix * torch.stack([right, down], 1).round()[:, None]).sum(2)
    x = ops.blur(ops.warp(x, matrix, offset, 2), sigma, 2) if soft else ops.warp(x, matrix, offset, 0, "reflection")
    x = ops.flip(x, random.chance(0.5, views))
    if soft:
        x = x + 0.005 * random.normal(*x.shape)
    return x.clamp(0, 1).flatten(0, 1)


def _crop(x: Tensor, random: Random, width: Tensor, height: Tensor, margin: int = 0) -> Tensor:
    """A window at a random place, of these shares of each side, enlarged to the full size."""
    across, down = _draw(random, x, len(x), (-0.5, 0.5), (-0.5, 0.5))
    offset = torch.stack([across * (1 - width) * x.shape[4], down * (1 - height) * x.shape[3]], 1)
    return ops.warp(x, torch.stack([width, height], 1).diag_embed(), offset, margin)


def weak_view(images: Tensor, random: Random, crop: float) -> Tensor:
    """AdaContrast's weak view: a crop of that share of each side and a flip, drawn for each image."""
    x = images[:, None]
    if crop < 1:
        share = x.new_full((len(x),), crop)
        x = _crop(x, random, share, share)
    return ops.flip(x, random.chance(0.5, len(x)))[:, 0]


def strong_view(images: Tensor, random: Random, least_area: float) -> Tensor:
    """AdaContrast's strong view, drawn for each image: resized crop, colour jitter, grey, blur and flip."""
    x, count, radius = images[:, None].clamp(0, 1), len(images), 5
    stretch = math.log(4 / 3) if least_area < 1 else 0.0
    area, log_ratio, sigma = _draw(random, x, count, (least_area, 1.0), (-stretch, stretch), (0.1, 2.0))
    width, height = ((area * (sign * log_ratio).exp()).sqrt().clamp(max=1) for sign in (1, -1))
    x = _crop(x, random, width, height, radius)
    colours = _draw(random, x, count, (0.6, 1.4), (0.6, 1.4), (0.6, 1.4), (-0.1, 0.1))
    jittered = ops.jitter_colours(x, torch.stack(colours, 1), random.permutation(count, 4))
    x = torch.where(ops.per_group(random.chance(0.8, count)), jittered, x)
    x = torch.where(ops.per_group(random.chance(0.2, count)), ops.grey(x), x)
    x = ops.blur(x, sigma.where(random.chance(0.5, count), 1e-3), radius)
    return ops.flip(x, random.chance(0.5, count))[:, 0]


def shuffle_patches(images: Tensor, random: Random, grid: int) -> Tensor:
    """DeYO's view: each image cut into grid × grid patches, in an order of its own."""
    count, channels, height, width = images.shape
    rows, columns = max(height // grid, 1), max(width // grid, 1)
    x = ops.resize(images, (rows * grid, columns * grid))
    patches = x.reshape(count, channels, grid, rows, grid, columns).permute(0, 2, 4, 1, 3, 5).flatten(1, 2)
    patches = patches[torch.arange(count, device=x.device)[:, None], random.permutation(count, grid * grid)]
    x = patches.unflatten(1, (grid, grid)).permute(0, 3, 1, 4, 2, 5).reshape(x.shape)
    return ops.resize(x, (height, width))
