"""Turning a piece of a step (forward pass, gradient and update together) into one graph."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core.cloning import clone

_tracing = ContextVar("tracing", default=False)


def is_tracing() -> bool:
    return _tracing.get()


def tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    return [argument for argument in arguments if isinstance(argument, Tensor)]


def with_tensors(arguments: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """`arguments`, with `tensors` in place of its own."""
    supply = iter(tensors)
    return [next(supply) if isinstance(argument, Tensor) else argument for argument in arguments]


def trace(owner: nn.Module, piece: Callable[..., Any], arguments: Sequence[Any]) -> torch.fx.GraphModule:
    """A graph of `piece(owner, *arguments)` that takes the tensors among the arguments and updates `owner` in place.

    The trace runs on tensors without values. So it changes no state, and it raises at any read back to the host and at
    any shape that depends on the data.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    # Models may cache what they compute; a stand-in keeps valueless tensors out of the real one.
    stand_in = clone(owner, share=True)
    valueless = FakeTensorMode(allow_non_fake_inputs=True)

    def run(*tensors: Tensor) -> Any:
        return piece(stand_in, *with_tensors(arguments, tensors))

    token = _tracing.set(True)
    try:
        with valueless:
            return make_fx(run)(*map(valueless.from_tensor, tensors_in(arguments)))
    finally:
        _tracing.reset(token)
