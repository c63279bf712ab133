"""Turning the pieces of an adapter's step, which change state in place, into ONNX nodes that return the new state."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from driftwise.core.execution.tracing import tensors_in, with_tensors
from driftwise.tasks import nested

Function = Callable[..., Sequence[Any]]
LEAST_OPSET = 20


@dataclass(frozen=True)
class Piece:
    """Nodes, and the names by which they know their values. State is listed by its path in the adapter."""

    nodes: list[onnx.NodeProto]
    weights: list[onnx.TensorProto]
    arguments: list[str]
    state: dict[str, str]
    results: list[str]
    changed: dict[str, str]


class _Example(NamedTuple):
    function: Function
    arguments: list[Tensor]
    batch_axes: list[dict[int, Any] | None]
    results: int
    changed: list[str]


class _Calling(nn.Module):
    def __init__(self, adapter: nn.Module) -> None:
        super().__init__()
        self.adapter = adapter

    def forward(self, function: Function, *arguments: Tensor) -> Sequence[Tensor]:
        return function(*arguments)


class Pieces(nn.Module):
    """Exports all pieces side by side in one graph, since each start of the exporter takes several seconds."""

    def __init__(
        self, adapter: nn.Module, state: Mapping[str, Tensor], kept: Callable[[Any], tuple[Tensor, ...]]
    ) -> None:
        """`state` is by its paths in the adapter, and stays as it is. Of a model's whole output, the `kept` go on."""
        super().__init__()
        self._calling, self._state, self._kept = _Calling(adapter), state, kept
        self._examples: dict[str, _Example] = {}

    @torch.no_grad()
    def try_out(self, function: Function, arguments: Sequence[Any]) -> tuple[Sequence[Tensor], list[str]]:
        """The results for these arguments, and the parts of the state that it would change."""
        own = {path: tensor.clone() for path, tensor in self._state.items()}
        results = self._run(function, arguments, own)
        # torch counts the writes to each tensor.
        return results, [path for path, tensor in own.items() if tensor._version]

    def add(self, name: str, function: Function, arguments: Sequence[Any], larger: Sequence[Any]) -> None:
        """`larger` are the arguments for a larger batch, which show the axes whose size varies."""
        results, changed = self.try_out(function, arguments)
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors_in(arguments)]
        axes = [
            {axis: torch.export.Dim.AUTO for axis, size in enumerate(ours.shape) if size != theirs.shape[axis]} or None
            for ours, theirs in zip(copies, tensors_in(larger), strict=True)
        ]

        def of_tensors(*tensors: Tensor) -> Sequence[Tensor]:
            return function(*with_tensors(arguments, tensors))

        self._examples[name] = _Example(of_tensors, copies, axes, len(nested.tensors(results)), changed)

    def forward(self, arguments: list[list[Tensor]], state: list[Tensor]) -> list[Tensor]:
        before, outputs = dict(zip(self._state, state, strict=True)), []
        for example, given in zip(self._examples.values(), arguments, strict=True):
            own = {path: before[path].clone() for path in example.changed}
            outputs += [*nested.tensors(self._run(example.function, given, before | own)), *own.values()]
        return outputs

    def _run(self, function: Function, arguments: Sequence[Tensor], state: Mapping[str, Tensor]) -> Sequence[Any]:
        in_place = {f"adapter.{path}": tensor for path, tensor in state.items()}
        results = torch.func.functional_call(self._calling, in_place, (function, *arguments), tie_weights=False)
        return tuple(each if isinstance(each, Tensor) else (self._kept(each[0]),) for each in results)

    @torch.no_grad()
    def export(self, opset: int) -> tuple[dict[str, Piece], onnx.ModelProto]:
        """The pieces by name, and the model that they were cut from."""
        examples = self._examples.values()
        inputs = [example.arguments for example in examples], [tensor.clone() for tensor in self._state.values()]
        axes = [example.batch_axes for example in examples]
        with _rare_collections():
            # The whole optimiser would drop the addition of any number below 1e-8, and those keep divisions finite.
            program = torch.onnx.export(
                self,
                inputs,
                dynamic_shapes=(axes, [None] * len(self._state)),
                opset_version=opset,
                verbose=False,
                optimize=False,
            )
            assert program is not None
            optimizer.fold_constants(program.model)
            optimizer.remove_unused_nodes(program.model)
            model = program.model_proto

        given, returned = (iter([value.name for value in side]) for side in (model.graph.input, model.graph.output))
        arguments = [[next(given) for _ in example.arguments] for example in examples]
        state, pieces = dict(zip(self._state, given, strict=True)), {}
        for (name, example), own in zip(self._examples.items(), arguments, strict=True):
            results = [next(returned) for _ in range(example.results)]
            changed = {path: next(returned) for path in example.changed}
            nodes, weights = _needed_for([*results, *changed.values()], model.graph)
            pieces[name] = Piece(nodes, weights, own, state, results, changed)
        return pieces, model


def _needed_for(outputs: Sequence[str], graph: onnx.GraphProto) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(filter(None, node.output)):
            nodes.append(node)
            needed.update(_read_by(node))
    return nodes[::-1], [weight for weight in graph.initializer if weight.name in needed]


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Tracing makes millions of objects that stay, and the garbage collector would go through them again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
