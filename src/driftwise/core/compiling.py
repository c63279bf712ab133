"""Compiling a traced piece with TorchInductor, the compiler behind torch.compile."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx


def lift_state(graph: fx.GraphModule) -> list[Tensor]:
    """Make the state that `graph` holds into its leading inputs, and return those tensors.

    As inputs they are updated in place; as constants the compiler could fold them away.
    """
    first = next(iter(graph.graph.nodes))
    inputs: dict[int, fx.Node] = {}
    state: list[Tensor] = []
    for node in list(graph.graph.find_nodes(op="get_attr")):
        tensor = operator.attrgetter(node.target)(graph)
        if id(tensor) not in inputs:
            with graph.graph.inserting_before(first):
                inputs[id(tensor)] = graph.graph.placeholder(f"state_{len(state)}")
            state.append(tensor.detach())
        node.replace_all_uses_with(inputs[id(tensor)])
        graph.graph.erase_node(node)
    for node in graph.graph.nodes:
        node.meta.clear()
    graph.recompile()
    return state


def compile_graph(graph: fx.GraphModule, examples: Sequence[Tensor]) -> Callable[..., Any]:
    """Compile now, without running anything, so that a failure leaves the state as it was."""
    import torch._inductor

    state = lift_state(graph)
    with torch.no_grad():
        compiled = torch._inductor.compile(graph, [*state, *examples])

    @torch.no_grad()
    def run(*tensors: Tensor) -> Any:
        return compiled(*state, *tensors)

    return run
