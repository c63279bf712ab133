"""Turning a piece of a step (forward pass, gradient and update together) into one graph."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core.model.cloning import clone

_tracing = ContextVar("tracing", default=False)


def is_tracing() -> bool:
    return torch.compiler.is_exporting() or _tracing.get()


def tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    return [argument for argument in arguments if isinstance(argument, Tensor)]


def with_tensors(arguments: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """`arguments`, with `tensors` in place of its own."""
    supply = iter(tensors)
    return [next(supply) if isinstance(argument, Tensor) else argument for argument in arguments]


def trace(
    owner: nn.Module, piece: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[torch.fx.GraphModule, list[Tensor]]:
    """A graph of `piece(owner, *arguments)`, and the state that it uses.

    The graph takes that state, which it updates in place, and then the tensors among the arguments. The trace runs on
    a stand-in whose tensors have no values. So it changes nothing, and it raises at any read back to the host and at
    any shape that depends on the data.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    valueless = FakeTensorMode(allow_non_fake_inputs=True)
    state = [*owner.parameters(), *owner.buffers()]
    inputs = [valueless.from_tensor(tensor) for tensor in (*state, *tensors_in(arguments))]
    stand_in = clone(owner, {id(real): fake for real, fake in zip(state, inputs, strict=False)})

    results = []

    def run(*tensors: Tensor) -> Any:
        results.append(piece(stand_in, *with_tensors(arguments, tensors[len(state) :])))
        return results[0]

    token = _tracing.set(True)
    try:
        with valueless:
            module = make_fx(run)(*inputs)
    finally:
        _tracing.reset(token)

    used = []
    for node, tensor in zip(module.graph.find_nodes(op="placeholder"), state, strict=False):
        if node.users:
            used.append(tensor.detach())
        else:
            module.graph.erase_node(node)
    # make_fx's calling convention still counts the unused inputs, and its notes refer to the stand-in.
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    for node in module.graph.nodes:
        node.meta.clear()
    module.recompile()
    module.meta["returns_many"] = isinstance(results[0], list | tuple)
    return module, used


def bind(
    graph: torch.fx.GraphModule, state: Sequence[Tensor], compiled: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """A traced graph, or what it was compiled to, as a function of its piece's tensors alone."""
    function, returns_many = compiled or graph, graph.meta["returns_many"]

    @torch.no_grad()
    def run(*tensors: Tensor) -> Any:
        outputs = function(*state, *tensors)
        if returns_many:
            return tuple(outputs or ())
        return outputs[0] if isinstance(outputs, list | tuple) else outputs

    return run
