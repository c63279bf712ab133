"""Following a plan without running it: first to find its pieces, and then to write it into a graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor
from torch.utils import _pytree as pytree

from driftwise.core.execution.flow import Flow
from driftwise.deploy.adaptive_onnx.graph import Graph
from driftwise.deploy.adaptive_onnx.pieces import Piece, Pieces
from driftwise.tasks import nested


def _name(piece: Callable[..., Any], arguments: tuple[Any, ...]) -> str:
    """A piece is exported once for each value of its plain arguments, and each type, rank and width of its tensors."""
    values = [each.example if isinstance(each, Value) else each for each in arguments]
    kinds = [(each.dtype, each.ndim, each.shape[1:][-1:]) if isinstance(each, Tensor) else each for each in values]
    return f"{piece.__name__}{kinds}"


class Exploring(Flow):
    """Takes both sides of each branch, and changes no state. `calls` then has an example for each piece."""

    is_recorded = True

    def __init__(self, pieces: Pieces) -> None:
        self.pieces = pieces
        self.calls: dict[str, tuple[Callable[..., Any], tuple[Any, ...], Any]] = {}

    def __call__(self, piece: Callable[..., Any], *arguments: Any) -> Any:
        if (name := _name(piece, arguments)) not in self.calls:
            self.calls[name] = piece, arguments, self.pieces.try_out(piece, arguments)[0]
        return self.calls[name][2]

    def either(self, condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        otherwise()
        return then()

    def when(self, condition: Tensor, then: Callable[[], Any]) -> Any:
        return then()

    def each(self, chosen: Tensor, body: Callable[[Tensor], Any]) -> Any:
        return dict.fromkeys(range(len(chosen)), body(torch.tensor(0)))


class Value(NamedTuple):
    """A value in the graph, and a tensor of its type and rank."""

    name: str
    example: Tensor


def _values(results: Any) -> tuple[list[Value], Callable[[list[str]], Any]]:
    """The values among nested results, and a function that puts others of the same kind in their places."""
    leaves, form = pytree.tree_flatten(results, lambda part: isinstance(part, Value))

    def renamed(names: list[str]) -> Any:
        left = iter(names)
        return pytree.tree_unflatten([leaf and Value(next(left), leaf.example) for leaf in leaves], form)

    return [leaf for leaf in leaves if leaf], renamed


class Writing(Flow):
    """Its results are `Value`s. A tensor that it is given is a part of the state, or else a constant."""

    is_recorded = True

    def __init__(
        self, graph: Graph, pieces: Mapping[str, Piece], explored: Exploring, state: Mapping[str, Tensor]
    ) -> None:
        self.graph, self.pieces, self.calls = graph, pieces, explored.calls
        self.paths = {id(tensor): path for path, tensor in state.items()}

    def __call__(self, piece: Callable[..., Any], *arguments: Any) -> Any:
        name = _name(piece, arguments)
        given = [self._named(each) for each in arguments if isinstance(each, Tensor | Value)]
        results = iter(self.graph.call(self.pieces[name], *given))
        return nested.map_tensors(lambda example: Value(next(results), example), self.calls[name][2])

    def either(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        results: list[Any] = []
        names = self.graph.either(self._named(condition), self._branch(then, results), self._branch(otherwise, results))
        return _values(results[0])[1](names)

    def when(self, condition: Any, then: Callable[[], Any]) -> Any:
        results: list[Any] = []

        def unread(branch: Graph) -> list[str]:
            return [branch.constant(np.zeros((), each.example.numpy().dtype)) for each in _values(results[0])[0]]

        names = self.graph.either(self._named(condition), self._branch(then, results), unread)
        return _values(results[0])[1](names)

    def each(self, chosen: Any, body: Callable[[Any], Any]) -> Any:
        graph, results = self.graph, list[Any]()

        def once(branch: Graph, number: str) -> list[str]:
            return self._branch(lambda: body(Value(number, torch.tensor(0))), results)(branch)

        names = graph.stacked(graph.op("Reshape", graph.op("NonZero", chosen.name), [-1]), once)
        places = graph.op("Sub", graph.op("CumSum", graph.op("Cast", chosen.name, to=TensorProto.INT64), 0), 1)
        return _values(results[0])[1](names), places

    def take(self, table: Any, number: Any) -> Any:
        (values, renamed), place = _values(table[0]), self.graph.op("Gather", table[1], self._named(number))
        return renamed([self.graph.op("Gather", value.name, place) for value in values])

    def stack(self, table: Any, chosen: Any, field: str) -> Any:
        value = getattr(table[0], field)
        return Value(self.graph.op("Gather", value.name, table[1]), value.example[None])

    def _named(self, value: Tensor | Value) -> str:
        if isinstance(value, Value):
            return value.name
        path = self.paths.get(id(value))
        return self.graph.state[path] if path else self.graph.constant(value.numpy())

    def _branch(self, body: Callable[[], Any], results: list[Any]) -> Callable[[Graph], list[str]]:
        def write(branch: Graph) -> list[str]:
            with self._within(branch):
                results.append(body())
            return [value.name for value in _values(results[-1])[0]]

        return write

    @contextmanager
    def _within(self, branch: Graph) -> Iterator[None]:
        outer, self.graph = self.graph, branch
        yield
        self.graph = outer
