"""Means and variances of a layer's channels, and distances between them."""

import torch
from torch import Tensor


def image_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mean and variance in each channel."""
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    if x.ndim == 2:
        return values, torch.zeros_like(values)
    dims = tuple(range(2, x.ndim))
    mean = values.mean(dims, keepdim=True)
    return mean.flatten(1), (values - mean).square().mean(dims)


def merged(mean: Tensor, var: Tensor, new_mean: Tensor, new_var: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of a mixture, in which the new ones have the share `rate`."""
    gap = new_mean - mean
    mean = torch.addcmul(mean, gap, rate)
    return mean, var.lerp(torch.addcmul(new_var, gap, new_mean - mean), rate)


def floor_for(var: Tensor) -> Tensor:
    """What to add to each of a layer's variances, so that dead channels neither count nor get amplified."""
    return 1e-2 * var.median() + 1e-8


def difference(mean: Tensor, var: Tensor, source_mean: Tensor, source_std: Tensor, floor: Tensor) -> Tensor:
    """(..., 2, channels): each channel's offset in the source's standard deviations, and the log of its spread."""
    return torch.stack([(mean - source_mean) / source_std, ((var + floor).sqrt() / source_std).log()], -2)


def distance(differences: Tensor) -> Tensor:
    """Squared, and averaged over the channels."""
    return 2 * differences.square().mean((-2, -1))


def image_distance(means: Tensor, variances: Tensor, mean: Tensor, var: Tensor, floor: Tensor) -> Tensor:
    """`distance`, to first order, of the average image from its pool."""
    squared, unit = (means - mean).square(), var + floor
    return (squared / unit + ((variances + squared - var) / (2 * unit)).square()).mean()
