"""The one copy of a model's weights that all networks of an adapter share."""

from collections.abc import Callable, Hashable, Iterable, Iterator

import torch
from torch import Tensor, nn

from driftwise.core.model.cloning import aliases, clone, plain_copy

HALF_PRECISION = (torch.float16, torch.bfloat16)
_MARK = "_driftwise_shared_halves"

Halves = dict[str, torch.dtype]
"""The tensors that the user's model holds in half precision."""


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def shareable_copy(model: nn.Module) -> nn.Module:
    """A frozen copy of `model`. A `Network` that is made from it shares its weights, and copies only what it trains."""
    copied, halves = working_copy(model)
    vars(copied)[_MARK] = halves
    return copied


def is_shareable(model: nn.Module) -> bool:
    return _MARK in getattr(model, "__dict__", ())


def working_copy(model: nn.Module) -> tuple[nn.Module, Halves]:
    """A frozen copy. Half-precision weights are held in float32, where small updates are not rounded away."""
    if is_shareable(model):
        view = clone(model, aliases(tensor for _, tensor in named_tensors(model)))
        return view, vars(view).pop(_MARK)
    copied = plain_copy(model)
    halves = {name: tensor.dtype for name, tensor in named_tensors(copied) if tensor.dtype in HALF_PRECISION}
    for name, tensor in named_tensors(copied):
        if name in halves:
            tensor.data = tensor.data.float()
    return copied, halves


def lay_out(models: Iterable[nn.Module], memory_format: torch.memory_format) -> None:
    """Give the convolutions' weights this layout. Those that shared their memory still do."""
    convert = once_for_each_memory(lambda weight: weight.to(memory_format=memory_format, copy=True))
    for layer in (layer for model in models for layer in model.modules() if type(layer) is nn.Conv2d):
        if (weight := layer._parameters.get("weight")) is not None:
            weight.data = convert(weight.data)


def once_for_each_memory(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`convert`, such that tensors which share their memory before a move to another device share it after."""
    # Each original is held too, so that its address cannot go to another tensor meanwhile.
    done: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def converted(tensor: Tensor) -> Tensor:
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in done:
            done[key] = tensor.detach(), convert(tensor)
        return done[key][1].detach()

    return converted
