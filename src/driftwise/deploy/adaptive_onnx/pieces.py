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

Function = Callable[..., Sequence[Tensor]]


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
    batch_axes: Sequence[int | None]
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

    def __init__(self, adapter: nn.Module, state: Mapping[str, Tensor]) -> None:
        """`state` is by its paths in the adapter, and stays as it is."""
        super().__init__()
        self._calling, self._state = _Calling(adapter), state
        self._examples: dict[str, _Example] = {}

    @torch.no_grad()
    def add(self, name: str, function: Function, *arguments: Tensor, batch_axes: Sequence[int | None]) -> Any:
        """Note a piece, and return its results for these arguments."""
        own = {path: tensor.clone() for path, tensor in self._state.items()}
        results = self._run(function, arguments, own)
        # torch counts the writes to each tensor.
        changed = [path for path, tensor in own.items() if tensor._version]
        copies = [argument.clone(memory_format=torch.contiguous_format) for argument in arguments]
        self._examples[name] = _Example(function, copies, batch_axes, len(results), changed)
        return results

    def forward(self, arguments: list[list[Tensor]], state: list[Tensor]) -> list[Tensor]:
        before, outputs = dict(zip(self._state, state, strict=True)), []
        for example, given in zip(self._examples.values(), arguments, strict=True):
            own = {path: before[path].clone() for path in example.changed}
            outputs += [*self._run(example.function, given, before | own), *own.values()]
        return outputs

    def _run(self, function: Function, arguments: Sequence[Tensor], state: Mapping[str, Tensor]) -> Sequence[Tensor]:
        in_place = {f"adapter.{path}": tensor for path, tensor in state.items()}
        return torch.func.functional_call(self._calling, in_place, (function, *arguments), tie_weights=False)

    @torch.no_grad()
    def export(self) -> tuple[dict[str, Piece], onnx.ModelProto]:
        """The pieces by name, and the model that they were cut from."""
        examples = self._examples.values()
        inputs = [example.arguments for example in examples], [tensor.clone() for tensor in self._state.values()]
        axes = [[None if a is None else {a: torch.export.Dim.AUTO} for a in each.batch_axes] for each in examples]
        with _rare_collections():
            # The whole optimiser would drop the addition of any number below 1e-8, and those keep divisions finite.
            program = torch.onnx.export(
                self, inputs, dynamic_shapes=(axes, [None] * len(self._state)), verbose=False, optimize=False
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
