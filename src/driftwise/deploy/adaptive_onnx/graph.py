"""Putting exported pieces together, with ONNX's own If and Loop between them."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from driftwise.deploy.adaptive_onnx.pieces import Piece


@dataclass
class Graph:
    """A graph, or a branch of one, while it is being written. Values are known by their names."""

    state: dict[str, str] = field(default_factory=dict)
    """The value that each part of the adapter's state has at this point."""
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    weights: dict[str, onnx.TensorProto] = field(default_factory=dict)
    """Shared with all branches and named by content, so that the file holds each weight once."""
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def op(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add an operator. An input that is not a name is a constant."""
        names = [each if isinstance(each, str) else self.constant(np.asarray(each)) for each in inputs]
        results = [self.new_name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, results, **attributes))
        return results[0] if outputs == 1 and kind not in ("If", "Loop", "Split") else results

    def new_name(self) -> str:
        return f"v{next(self.numbers)}"

    def constant(self, value: np.ndarray) -> str:
        name = "w" + hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes()).hexdigest()[:16]
        if name not in self.weights:
            self.weights[name] = numpy_helper.from_array(value, name)
        return name

    def call(self, piece: Piece, *arguments: str) -> list[str]:
        """Add a copy of the piece, and return its results."""
        graph, prefix = piece.model.graph, f"{self.new_name()}/"
        given = [*arguments, *(self.state[path] for path in piece.state)]
        names = dict(zip((value.name for value in graph.input), given, strict=True))
        for weight in graph.initializer:
            names[weight.name] = self.constant(values := numpy_helper.to_array(weight))
            if values.ndim and values.dtype == np.float32:
                # ONNX Runtime prepares fast kernels only for a branch's own weights, and folds this into one.
                names[weight.name] = self.op("Reshape", names[weight.name], values.shape, allowzero=1)

        def renamed(name: str) -> str:
            return name and names.get(name, prefix + name)

        for node in graph.node:
            self.nodes.append(copied := onnx.NodeProto())
            copied.CopyFrom(node)
            _rename(copied, renamed)
        results = [renamed(value.name) for value in graph.output]
        count = len(results) - len(piece.changed)
        self.state |= zip(piece.changed, results[count:], strict=True)
        return results[:count]

    def when(
        self, condition: str, then: Callable[["Graph"], Sequence[str]], otherwise: Sequence[str] = ()
    ) -> list[str]:
        """The results of `then`, and its changes to the state, if `condition` holds. Otherwise the given values."""
        taken, skipped = self._branch(), self._branch()
        results = then(taken)
        changed = [path for path, name in taken.state.items() if name != self.state[path]]
        outputs = self.op(
            "If",
            condition,
            outputs=len(results) + len(changed),
            then_branch=taken._closed([], [*results, *(taken.state[path] for path in changed)]),
            else_branch=skipped._closed([], [*otherwise, *(self.state[path] for path in changed)]),
        )
        self.state |= zip(changed, outputs[len(results) :], strict=True)
        return list(outputs[: len(results)])

    def stacked(self, count: int, body: Callable[["Graph", str], Sequence[str]]) -> list[str]:
        """The results of `body` for each number below `count`, stacked. It must not change the state."""
        branch, number, go_on = self._branch(), self.new_name(), self.new_name()
        results = body(branch, number)
        kinds = (number, onnx.TensorProto.INT64), (go_on, onnx.TensorProto.BOOL)
        closed = branch._closed([helper.make_tensor_value_info(*each, []) for each in kinds], [go_on, *results])
        return list(self.op("Loop", count, True, outputs=len(results), body=closed))

    def _branch(self) -> "Graph":
        return Graph(dict(self.state), [], self.weights, self.numbers)

    def _closed(self, inputs: list[onnx.ValueInfoProto], results: Sequence[str]) -> onnx.GraphProto:
        # A branch may not hand on a value from outside as it is.
        outputs = [helper.make_empty_tensor_value_info(self.op("Identity", name)) for name in results]
        return helper.make_graph(self.nodes, self.new_name(), inputs, outputs)


def _rename(node: onnx.NodeProto, renamed: Callable[[str], str]) -> None:
    node.name = renamed(node.name)
    # The exporter's notes hold stack traces, with the paths of the machine that it ran on.
    del node.metadata_props[:]
    node.input[:], node.output[:] = map(renamed, list(node.input)), map(renamed, list(node.output))
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        del graph.value_info[:], graph.metadata_props[:]
        for value in (*graph.input, *graph.output, *graph.initializer):
            value.name = renamed(value.name)
        for inner in graph.node:
            _rename(inner, renamed)
