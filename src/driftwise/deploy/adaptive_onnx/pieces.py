"""Turning a piece of an adapter's step, which changes state in place, into an ONNX graph that returns the new state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core import Adapter


@dataclass(frozen=True)
class Piece:
    """Its graph takes the arguments and then the whole state. It gives the results, and then the `changed` state."""

    model: Any
    state: tuple[str, ...]
    changed: tuple[str, ...]


class _Calling(nn.Module):
    def __init__(self, adapter: Adapter, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.adapter, self.function = adapter, function

    def forward(self, *arguments: Tensor) -> Sequence[Tensor]:
        return self.function(*arguments)


class _Pure(nn.Module):
    def __init__(self, calling: _Calling, paths: Sequence[str]) -> None:
        super().__init__()
        self.calling, self.paths = calling, paths
        self.changed: Sequence[str] = paths

    def forward(self, arguments: list[Tensor], state: list[Tensor]) -> tuple[Tensor, ...]:
        results, after = self.run(arguments, state)
        return *results, *(after[path] for path in self.changed)

    def run(self, arguments: list[Tensor], state: list[Tensor]) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        own = {path: tensor.clone() for path, tensor in zip(self.paths, state, strict=True)}
        in_place = {f"adapter.{path}": tensor for path, tensor in own.items()}
        return torch.func.functional_call(self.calling, in_place, tuple(arguments), tie_weights=False), own


@torch.no_grad()
def export_piece(
    adapter: Adapter,
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Tensor],
    batch_axes: Sequence[int | None],
    state: Mapping[str, Tensor],
) -> tuple[Piece, Sequence[Tensor]]:
    """The piece, and its results for these arguments. `state` is by its paths in the adapter, and stays as it is."""
    pure = _Pure(_Calling(adapter, function), list(state))
    inputs = [argument.clone() for argument in arguments], list(state.values())
    results, after = pure.run(*inputs)
    # torch counts the writes to each tensor.
    pure.changed = [path for path, tensor in after.items() if tensor._version]
    shapes = [None if axis is None else {axis: torch.export.Dim.AUTO} for axis in batch_axes], [None] * len(state)
    # The optimiser would drop the addition of any number below 1e-8, and those keep divisions finite.
    program = torch.onnx.export(pure, inputs, dynamic_shapes=shapes, verbose=False, optimize=False)
    assert program is not None
    return Piece(program.model_proto, tuple(state), tuple(pure.changed)), results
