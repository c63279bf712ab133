"""Recognising normalisation layers, and choosing the parameters to train."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from driftwise.errors import DriftwiseError


def is_batch_norm(layer: nn.Module) -> bool:
    """True for BatchNorm of any dimension, and for frozen versions, which share only its buffers' names."""
    if isinstance(layer, _BatchNorm):
        return True
    stores_statistics = all(isinstance(layer._buffers.get(name), Tensor) for name in ("running_mean", "running_var"))
    return stores_statistics and not isinstance(layer, _InstanceNorm)


def is_norm(layer: nn.Module) -> bool:
    if is_batch_norm(layer) or isinstance(layer, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm | _InstanceNorm):
        return True
    # Libraries define their own, such as ConvNextLayerNorm.
    return type(layer).__name__.removesuffix("2d").endswith(("LayerNorm", "GroupNorm", "RMSNorm", "RmsNorm"))


def is_within(name: str, layers: Sequence[str]) -> bool:
    return any(name == layer or name.startswith(f"{layer}.") for layer in layers)


def select_parameters(model: nn.Module, layers: Sequence[str], affine_only: bool) -> dict[str, nn.Parameter]:
    """The parameters within `layers` (all, if none is named), or only the normalisation scales and shifts of those."""
    parameters = {name: value for name, value in model.named_parameters() if value.is_floating_point()}
    for layer in layers:
        if not any(is_within(name, [layer]) for name in parameters):
            choices = ", ".join(dict.fromkeys(name.split(".")[0] for name in parameters))
            raise DriftwiseError(f"layers: the model has no parameters under '{layer}'. Its parts are: {choices}.")
    return {
        name: value
        for name, value in parameters.items()
        if (not layers or is_within(name, layers))
        and (not affine_only or is_norm(model.get_submodule(name.rpartition(".")[0])))
    }
