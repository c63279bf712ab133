"""Putting exported pieces together, with ONNX's own If and Loop between them."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from driftwise.core.model.onnx_file import PLACEHOLDER_DOMAIN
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
    model: Piece | None = None
    """What the placeholder for a user's own graph stands for."""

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
        prefix = f"{self.new_name()}/"
        names = dict(zip(piece.arguments, arguments, strict=True))
        names |= {name: self.state[path] for path, name in piece.state.items()}
        for weight in piece.weights:
            names[weight.name] = self.constant(values := numpy_helper.to_array(weight))
            if values.ndim and values.dtype in (np.float32, np.float16):
                # ONNX Runtime prepares fast kernels only for a branch's own weights, and folds this into one.
                names[weight.name] = self.op("Reshape", names[weight.name], values.shape, allowzero=1)

        def renamed(name: str) -> str:
            return name and names.get(name, prefix + name)

        for node in piece.nodes:
            if node.domain == PLACEHOLDER_DOMAIN and self.model:
                names |= zip(node.output, self.call(self.model, *map(renamed, node.input)), strict=False)
                continue
            self.nodes.append(copied := onnx.NodeProto())
            copied.CopyFrom(node)
            _rename(copied, renamed)
        self.state |= {path: renamed(name) for path, name in piece.changed.items()}
        return [renamed(name) for name in piece.results]

    def either(self, condition: str, then: "Branch", otherwise: "Branch") -> list[str]:
        """The results of one of the two, and its changes to the state."""
        branches = self._branch(), self._branch()
        results = then(branches[0]), otherwise(branches[1])
        changed = [path for path, name in self.state.items() if any(each.state[path] != name for each in branches)]
        taken, skipped = (
            branch._closed([], [*own, *(branch.state[path] for path in changed)])
            for branch, own in zip(branches, results, strict=True)
        )
        count = len(results[0])
        outputs = self.op("If", condition, outputs=count + len(changed), then_branch=taken, else_branch=skipped)
        self.state |= zip(changed, outputs[count:], strict=True)
        return list(outputs[:count])

    def when(self, condition: str, then: "Branch", otherwise: Sequence[str] = ()) -> list[str]:
        """The results of `then`, and its changes to the state, if `condition` holds. Otherwise the given values."""
        return self.either(condition, then, lambda _: otherwise)

    def stacked(self, items: str, body: Callable[["Graph", str], Sequence[str]]) -> list[str]:
        """The results of `body` for each of the `items`, stacked. It must not change the state."""
        branch, number, go_on = self._branch(), self.new_name(), self.new_name()
        results = body(branch, branch.op("Gather", items, number))
        kinds = (number, onnx.TensorProto.INT64), (go_on, onnx.TensorProto.BOOL)
        closed = branch._closed([helper.make_tensor_value_info(*each, []) for each in kinds], [go_on, *results])
        return list(self.op("Loop", self.op("Size", items), True, outputs=len(results), body=closed))

    def _branch(self) -> "Graph":
        return Graph(dict(self.state), [], self.weights, self.numbers, self.model)

    def _closed(self, inputs: list[onnx.ValueInfoProto], results: Sequence[str]) -> onnx.GraphProto:
        # A branch may not hand on a value from outside as it is.
        outputs = [helper.make_empty_tensor_value_info(self.op("Identity", name)) for name in results]
        return helper.make_graph(self.nodes, self.new_name(), inputs, outputs)


Branch = Callable[[Graph], Sequence[str]]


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
