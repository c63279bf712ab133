"""Tensors that a model computes from its weights and then keeps, as LeViT does its attention biases."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Cache:
    """An attribute that goes stale when the weights of its module change."""

    module: str
    attribute: str
    filled_by_eval: bool = False
    """Whether switching to eval mode computes it. Otherwise the next forward pass does."""

    def refresh(self, model: nn.Module) -> None:
        module = model.get_submodule(self.module)
        attributes = vars(module)
        if self.filled_by_eval:
            module.train()
            module.eval()
        elif isinstance(getattr(type(module), self.attribute, None), cached_property):
            attributes.pop(self.attribute, None)
        else:
            attributes[self.attribute] = {} if isinstance(attributes.get(self.attribute), dict) else None

    def tensors(self, model: nn.Module) -> list[Tensor]:
        return _tensors(vars(model.get_submodule(self.module)).get(self.attribute))


def kept_tensors(model: nn.Module) -> list[Cache]:
    """Every attribute that could be a cache: it holds tensors that are neither parameters nor buffers."""
    return [
        Cache(name, attribute)
        for name, module in model.named_modules()
        for attribute, value in vars(module).items()
        if attribute not in ("_parameters", "_buffers") and _tensors(value)
    ]


def _tensors(value: Any) -> list[Tensor]:
    values = value.values() if isinstance(value, dict) else [value]
    return [each for each in values if isinstance(each, Tensor) and each.is_floating_point()]
