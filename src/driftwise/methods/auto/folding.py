"""Folding an input stage into a model: into its first convolution as far as that kernel reaches, and the rest into
its normalisation layers."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.input.sampling import BANDS, bands, cosines
from driftwise.core.model.layers import is_batch_norm
from driftwise.core.model.normalization import Call, moments
from driftwise.methods.auto.aligned_layers import AlignedOutput, Layers, LayerStatistics, has_scale_and_shift
from driftwise.methods.auto.input_shift import InputShift
from driftwise.methods.auto.layer_moments import floor_for
from driftwise.methods.auto.stage import InputStage

# Loose enough for a model in half precision.
_ROUNDING = 1e-2
_MOST_IMAGES, _MOST_PIXELS = 64, 2**19


def fold_input_stage(model: nn.Module, stage: InputStage, shift: InputShift, size: tuple[int, ...]) -> None:
    """Change `model` in place, so that its layers see raw images as they saw filtered ones.

    That is measured on random images with the stream's colour and spectrum, since a state holds no real ones.
    """
    like = max(model.parameters(), key=Tensor.numel)
    raw, filtered = (images.to(like) for images in _stand_ins(stage, shift, size))
    wanted: dict[int, tuple[Tensor, Tensor]] = {}

    def record(index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, var = wanted.setdefault(index, moments(x))
        return torch.zeros_like(mean), torch.ones_like(var)

    def restore(index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, var = moments(x)
        wanted_mean, wanted_var = wanted.get(index, (mean, var))
        floor = floor_for(wanted_var)
        ratio = (var + floor) / (wanted_var + floor)
        return (mean - wanted_mean * ratio.sqrt()).nan_to_num(0, 0, 0), ratio.nan_to_num(1, 1, 1)

    _standardise_layers(model, filtered, record)
    if first := _first_convolution(model, size, like):
        _refit_kernel(*first, stage, shift, size)
    _standardise_layers(model, raw, restore)


def _stand_ins(stage: InputStage, shift: InputShift, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Gaussian images like the stream's, before and after the stage."""
    count, draws = min(max(_MOST_PIXELS // math.prod(size[1:]), 2), _MOST_IMAGES), torch.Generator().manual_seed(0)
    colour, coefficients = (torch.randn(count, *each, generator=draws).to(stage.offset) for each in (size[:1], size))
    colour = shift.colour.pooled + colour * shift.colour_var.sqrt()
    coefficients = coefficients * (_per_frequency(shift.power.pooled.log(), size) / 2).exp().to(colour)
    colours, rows, columns = (cosines(each).to(colour) for each in size)
    raw = torch.einsum("ce,nchw->nehw", colours, rows.T @ coefficients @ columns + colour[..., None, None])
    return raw, stage(raw, colour)


def _per_frequency(per_band: Tensor, size: tuple[int, ...]) -> Tensor:
    return bands(size[1]) @ per_band.cpu().double().expand(size[0], BANDS, BANDS) @ bands(size[2]).T


def _standardise_layers(model: nn.Module, x: Tensor, statistics: LayerStatistics) -> None:
    """One pass, in which each normalisation layer takes in for good the mean and variance that `statistics` gives."""
    shared, found = Layers(), dict[int, tuple[Tensor, Tensor]]()

    def at_first_call(index: int, values: Tensor) -> tuple[Tensor, Tensor]:
        if index not in found:
            found[index] = statistics(index, values)
        return found[index]

    def before_batch_norm(index: int, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs and index not in found:
            mean, var = at_first_call(index, inputs[0])
            layer.running_mean.copy_(mean + layer.running_mean * var.sqrt())
            layer.running_var.mul_(var)

    def in_place_of(output: AlignedOutput, _: nn.Module, inputs: Any, keywords: Any, __: Tensor) -> Tensor:
        return output.forward(*inputs, **keywords)

    outputs = []
    with ExitStack() as hooks, shared.using(at_first_call):
        for name, layer in model.named_modules():
            if is_batch_norm(layer) and layer.running_mean is not None:
                index = shared.enrol(layer.running_mean, layer.running_var)
                hooks.enter_context(layer.register_forward_pre_hook(partial(before_batch_norm, index)))
            elif has_scale_and_shift(layer):
                outputs.append(output := AlignedOutput(name, layer, Call(), shared))
                hook = partial(in_place_of, output)
                hooks.enter_context(model.get_submodule(output.patched).register_forward_hook(hook, with_kwargs=True))
        model(x.clone())
    for output in outputs:
        if output.index in found:
            output.fold_into(model, *found[output.index])


def _refit_kernel(
    convolution: nn.Conv2d, mixing: Tensor, added: Tensor, stage: InputStage, shift: InputShift, size: tuple[int, ...]
) -> None:
    colours, weight = cosines(size[0]), convolution.weight.cpu().double()
    kernel = torch.einsum("dc,ec,oehw->odhw", colours, mixing, weight)
    power, gain = (_per_frequency(logs, size).exp() for logs in (shift.power.pooled.log(), stage.log_gain))
    # The filter leaves each image's own mean colour unscaled.
    power[:, 0, 0] += shift.colour_var.cpu() * power[0].numel()
    gain[:, 0, 0] = 1
    # Least squares over images with the stream's spectrum: the kernel that best stands for filter and kernel together.
    own, filtered = (_correlations(spectrum, convolution) for spectrum in (power, power * gain))
    fitted = torch.einsum("dab,odb->oda", torch.linalg.solve(own, filtered), kernel.flatten(2)).view(kernel.shape)

    colour, offset = shift.colour.pooled.cpu().double(), stage.offset.cpu().double()
    new = torch.einsum("dc,ce,odhw->oehw", colours, mixing.inverse(), fitted)
    bias = kernel.sum((2, 3)) @ (colour + offset) - fitted.sum((2, 3)) @ colour + (weight - new).sum((2, 3)) @ added
    convolution.weight.copy_(new)
    if convolution.bias is not None:
        convolution.bias.add_(bias.to(convolution.bias))


def _correlations(spectrum: Tensor, convolution: nn.Conv2d) -> Tensor:
    """(channels, taps, taps): the covariance of each pair of pixels under the kernel."""
    cosines = []
    for size, taps, step in zip(spectrum.shape[1:], convolution.kernel_size, convolution.dilation, strict=True):
        places = torch.arange(taps, dtype=spectrum.dtype) * step
        cosines.append(torch.cos(math.pi / size * (places[:, None] - places)[..., None] * torch.arange(size)))
    return torch.einsum("duv,abu,efv->daebf", spectrum, *cosines).flatten(3).flatten(1, 2)


def _first_convolution(
    model: nn.Module, size: tuple[int, ...], like: Tensor
) -> tuple[nn.Conv2d, Tensor, Tensor] | None:
    """The one convolution that reads the input, and what is done to the colours on the way: a matrix, then a shift."""
    x = torch.rand(1, *size, generator=torch.Generator().manual_seed(0)).to(like)
    pixels = F.pad(x[0].flatten(1).T.cpu().double(), (0, 1), value=1)
    readers: list[tuple[nn.Conv2d, Tensor]] = []

    def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if isinstance(layer, nn.Conv2d) and inputs[0].shape == x.shape:
            seen = inputs[0][0].flatten(1).T.cpu().double()
            affine = torch.linalg.lstsq(pixels, seen).solution
            if (pixels @ affine - seen).std() < _ROUNDING * seen.std():
                readers.append((layer, affine))

    with ExitStack() as hooks:
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_pre_hook(note))
        model(x.clone())
    if len(readers) != 1:
        return None
    ((convolution, affine),) = readers
    if not _is_plain(convolution, x) or torch.linalg.matrix_rank(affine[:-1], rtol=_ROUNDING) < x.shape[1]:
        return None
    return convolution, affine[:-1].T, affine[-1]


def _is_plain(convolution: nn.Conv2d, x: Tensor) -> bool:
    """Whether it applies its weight as it is stored. Those of BiT and NFNet standardise it first."""
    if convolution.groups != 1 or "weight" not in convolution._parameters:
        return False
    zero, once, twice = (
        torch.func.functional_call(convolution, {"weight": times * convolution.weight}, x).float() for times in range(3)
    )
    return bool((twice - 2 * once + zero).norm() < 10 * _ROUNDING * (once - zero).norm())
