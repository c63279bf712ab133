"""Folding the input filter into the model's first convolution, as far as its kernel reaches."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core.model.layers import is_batch_norm
from driftwise.methods.auto.spectrum import Basis, InputFilter


def fold_filter(model: nn.Module, input_filter: InputFilter, basis: Basis) -> None:
    """Change `model` in place. A model that does not start with a convolution is left as it is."""
    convolution, norm = _first_layers(model, basis)
    if convolution is None or (convolution.bias is None and norm is None):
        return
    colours = basis.colours.cpu().double()
    kernel = torch.einsum("dc,ochw->odhw", colours, convolution.weight.cpu().double())
    power = basis.per_frequency(input_filter.power.pooled.log()).exp().cpu().double()
    gain = basis.per_frequency(input_filter.log_gain).exp().cpu().double()
    # The filter leaves each image's own mean colour unscaled.
    power[:, 0, 0] += input_filter.colour_var.cpu() * power[0].numel()
    gain[:, 0, 0] = 1
    # Least squares over images with the stream's spectrum: the kernel that best stands for filter and kernel together.
    own, filtered = (_correlations(spectrum, convolution) for spectrum in (power, power * gain))
    fitted = torch.einsum("dab,odb->oda", torch.linalg.solve(own, filtered), kernel.flatten(2)).view(kernel.shape)

    colour, offset = input_filter.colour.pooled.cpu().double(), input_filter.offset.cpu().double()
    bias = (kernel.sum((2, 3)) @ (colour + offset) - fitted.sum((2, 3)) @ colour).to(convolution.weight)
    convolution.weight.copy_(torch.einsum("dc,odhw->ochw", colours, fitted))
    if convolution.bias is not None:
        convolution.bias.add_(bias)
    elif norm.running_mean is not None:  # without one, the layer takes the bias out with each batch's mean
        norm.running_mean.sub_(bias)


def _correlations(spectrum: Tensor, convolution: nn.Conv2d) -> Tensor:
    """(channels, taps, taps): the covariance of each pair of pixels under the kernel."""
    cosines = []
    for size, taps, step in zip(spectrum.shape[1:], convolution.kernel_size, convolution.dilation, strict=True):
        places = torch.arange(taps, dtype=spectrum.dtype) * step
        cosines.append(torch.cos(math.pi / size * (places[:, None] - places)[..., None] * torch.arange(size)))
    return torch.einsum("duv,abu,efv->daebf", spectrum, *cosines).flatten(3).flatten(1, 2)


def _first_layers(model: nn.Module, basis: Basis) -> tuple[nn.Conv2d | None, Any]:
    """The one convolution that reads the input as it comes, and the BatchNorm that reads that one's output."""
    weight = max(model.parameters(), key=Tensor.numel)
    x = torch.linspace(0, 1, math.prod(basis.size)).view(1, *basis.size).to(weight)
    readers: list[tuple[nn.Conv2d, Tensor]] = []
    norms: list[nn.Module] = []

    def note(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(layer, nn.Conv2d) and torch.equal(inputs[0], x):
            readers.append((layer, output))
        elif is_batch_norm(layer) and readers and inputs[0] is readers[0][1]:
            norms.append(layer)

    with ExitStack() as hooks:
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_hook(note))
        model(x)
    if len(readers) != 1 or readers[0][0].groups != 1 or "weight" not in readers[0][0]._parameters:
        return None, None
    return readers[0][0], next(iter(norms), None)
