"""Folding the input filter into the model's first convolution, as far as its kernel reaches."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.model.layers import is_batch_norm
from driftwise.methods.auto.spectrum import Basis, InputFilter

# Loose enough for a model in half precision.
_ROUNDING = 1e-2


def fold_filter(model: nn.Module, input_filter: InputFilter, basis: Basis) -> None:
    """Change `model` in place. It may mix, scale and shift the colours first; any other start is left as it is."""
    if (first := _first_layers(model, basis)) is None:
        return
    convolution, norm, mixing, shift = first
    colours, weight = basis.colours.cpu().double(), convolution.weight.cpu().double()
    kernel = torch.einsum("dc,ec,oehw->odhw", colours, mixing, weight)
    power = basis.per_frequency(input_filter.power.pooled.log()).exp().cpu().double()
    gain = basis.per_frequency(input_filter.log_gain).exp().cpu().double()
    # The filter leaves each image's own mean colour unscaled.
    power[:, 0, 0] += input_filter.colour_var.cpu() * power[0].numel()
    gain[:, 0, 0] = 1
    # Least squares over images with the stream's spectrum: the kernel that best stands for filter and kernel together.
    own, filtered = (_correlations(spectrum, convolution) for spectrum in (power, power * gain))
    fitted = torch.einsum("dab,odb->oda", torch.linalg.solve(own, filtered), kernel.flatten(2)).view(kernel.shape)

    colour, offset = input_filter.colour.pooled.cpu().double(), input_filter.offset.cpu().double()
    new = torch.einsum("dc,ce,odhw->oehw", colours, mixing.inverse(), fitted)
    bias = kernel.sum((2, 3)) @ (colour + offset) - fitted.sum((2, 3)) @ colour + (weight - new).sum((2, 3)) @ shift
    convolution.weight.copy_(new)
    if convolution.bias is not None:
        convolution.bias.add_(bias.to(convolution.bias))
    elif norm is not None and norm.running_mean is not None:
        norm.running_mean.sub_(bias.to(norm.running_mean))


def _correlations(spectrum: Tensor, convolution: nn.Conv2d) -> Tensor:
    """(channels, taps, taps): the covariance of each pair of pixels under the kernel."""
    cosines = []
    for size, taps, step in zip(spectrum.shape[1:], convolution.kernel_size, convolution.dilation, strict=True):
        places = torch.arange(taps, dtype=spectrum.dtype) * step
        cosines.append(torch.cos(math.pi / size * (places[:, None] - places)[..., None] * torch.arange(size)))
    return torch.einsum("duv,abu,efv->daebf", spectrum, *cosines).flatten(3).flatten(1, 2)


def _first_layers(model: nn.Module, basis: Basis) -> tuple[nn.Conv2d, Any, Tensor, Tensor] | None:
    """The one convolution that reads the input, the BatchNorm that reads its output, and what is done to the input's
    colours on the way: a matrix, and then a shift."""
    weight = max(model.parameters(), key=Tensor.numel)
    x = torch.rand(1, *basis.size, generator=torch.Generator().manual_seed(0)).to(weight)
    pixels = F.pad(x[0].flatten(1).T.cpu().double(), (0, 1), value=1)
    readers: list[tuple[nn.Conv2d, Tensor, Tensor]] = []
    norms: list[nn.Module] = []

    def note(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(layer, nn.Conv2d) and inputs[0].shape == x.shape:
            seen = inputs[0][0].flatten(1).T.cpu().double()
            affine = torch.linalg.lstsq(pixels, seen).solution
            if (pixels @ affine - seen).std() < _ROUNDING * seen.std():
                readers.append((layer, output, affine))
        elif is_batch_norm(layer) and readers and inputs[0] is readers[0][1]:
            norms.append(layer)

    with ExitStack() as hooks:
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_hook(note))
        model(x.clone())
    if len(readers) != 1:
        return None
    ((convolution, _, affine),) = readers
    is_plain = convolution.groups == 1 and "weight" in convolution._parameters
    if not is_plain or torch.linalg.matrix_rank(affine[:-1], rtol=_ROUNDING) < x.shape[1]:
        return None
    return convolution, next(iter(norms), None), affine[:-1].T, affine[-1]
