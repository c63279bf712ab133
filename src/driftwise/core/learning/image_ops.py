"""Image operations on (groups, images, channels, height, width) in [0,1], with one set of parameters a group.

Parameters are tensors, never Python numbers, so that many differently augmented views are made in one go and a
captured step gets new ones on each replay.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def per_group(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1, 1)


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """An ordinary batch at another size."""
    if tuple(images.shape[2:]) == tuple(size):
        return images
    return F.interpolate(images, tuple(size), mode=("linear", "bilinear", "trilinear")[len(size) - 1])


def grey(x: Tensor) -> Tensor:
    if x.shape[2] != 3:
        return x.mean(2, keepdim=True)
    return 0.2989 * x[:, :, :1] + 0.587 * x[:, :, 1:2] + 0.114 * x[:, :, 2:]


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    if x.shape[2] != 3:
        return x
    red, green, blue = x.split(1, 2)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    offset = torch.where(
        value == red, green - blue, torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    sixths = offset / chroma.clamp(min=1e-12) + 6 * per_group(turns)
    sector = (sixths + torch.arange(5, 0, -2, device=x.device).view(3, 1, 1)) % 6
    return value - chroma * sector.minimum(4 - sector).clamp(0, 1)


def jitter_colours(x: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
    """Brightness, contrast, saturation, hue and, if given, gamma: `amounts` (groups, 4 or 5) applied in `order`."""
    for operation in order.unbind(1):
        amount = per_group(amounts.gather(1, operation[:, None]))
        chosen = per_group(operation)
        # The first three all blend the image with something: black, its mean grey, or its grey version.
        shades = grey(x)
        other = shades * (chosen == 2) + shades.mean((2, 3, 4), keepdim=True) * (chosen == 1)
        changed = torch.where(chosen == 3, shift_hue(x, amount), amount * x + (1 - amount) * other)
        if amounts.shape[1] == 5:
            changed = torch.where(chosen == 4, (x.clamp(min=1e-8).log() * amount).exp(), changed)
        x = changed.clamp(0, 1)
    return x


def warp(x: Tensor, matrix: Tensor, offset: Tensor, margin: int = 0, padding: str = "border") -> Tensor:
    """Sample each output pixel p, measured from the centre, at matrix·p + offset; with `margin` more pixels a side."""
    groups, count, channels, height, width = x.shape
    across, down = (
        torch.arange(size + 2 * margin, device=x.device, dtype=x.dtype) - margin - (size - 1) / 2
        for size in (width, height)
    )
    rows = [
        (matrix[:, axis, 0, None, None] * across + matrix[:, axis, 1, None, None] * down[:, None])
        + offset[:, axis, None, None]
        for axis in (0, 1)
    ]
    grid = torch.stack([rows[0] * (2 / max(width - 1, 1)), rows[1] * (2 / max(height - 1, 1))], -1)
    planes = x.reshape(groups, count * channels, height, width)
    return F.grid_sample(planes, grid, padding_mode=padding, align_corners=True).unflatten(1, (count, channels))


def blur(x: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Gaussian blur, which uses up `radius` pixels on each side."""
    distances = torch.arange(-radius, radius + 1, device=x.device, dtype=x.dtype)
    taps = (-0.5 * (distances / sigma[:, None]).square()).softmax(1).unbind(1)
    for axis in (3, 4):
        size = x.shape[axis] - 2 * radius
        blurred = per_group(taps[0]) * x.narrow(axis, 0, size)
        for start, tap in enumerate(taps[1:], 1):
            blurred = blurred.addcmul(per_group(tap), x.narrow(axis, start, size))
        x = blurred
    return x


def flip(x: Tensor, which: Tensor) -> Tensor:
    return torch.where(per_group(which), x.flip(-1), x)
