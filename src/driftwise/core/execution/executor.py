"""Running the pieces of a step eagerly, compiled, or as CUDA graphs. Methods only mark their pieces."""

import functools
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from driftwise.core.execution.cuda_graph import CaptureFailed, Recorder, Replay
from driftwise.core.execution.tracing import bind, is_tracing, tensors_in, trace, with_tensors
from driftwise.errors import DriftwiseWarning

Piece = TypeVar("Piece", bound=Callable[..., Any])

# The first shape of each piece is prepared at once; another must recur this often first, and only a few ever are.
_CALLS_BEFORE_ANOTHER_SHAPE = 50
_MOST_SHAPES = 4
_MOST_COUNTED = 1000


def captured(piece: Piece) -> Piece:
    """Mark an adapter's method as a piece that may be compiled or replayed.

    A piece has fixed shapes, changes state only in place, never reads a tensor's value, and returns tensors.
    Arguments that are not tensors must be hashable: each of their values gets a graph of its own.
    """

    @functools.wraps(piece)
    def run(adapter: Any, *arguments: Any) -> Any:
        return piece(adapter, *arguments) if is_tracing() else adapter.executor.run(adapter, piece, arguments)

    return cast(Piece, run)


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is done in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


class Executor:
    """Keeps a prepared version of each piece for the shapes that recur, and runs the others eagerly."""

    def __init__(self, compile: bool = False, graph: bool = False) -> None:
        # torch's own switch. It leaves the rest of `fast` on, for runs too short to repay compiling.
        self.compile, self.graph = compile and os.environ.get("TORCH_COMPILE_DISABLE") != "1", graph
        self._prepared: dict[Hashable, dict[Hashable, Callable[..., Any]]] = {}
        self._calls: Counter[Hashable] = Counter()
        self._recorder: Recorder | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Executor":
        # Prepared pieces write to the original's tensors.
        return Executor(self.compile, self.graph)

    def forget(self) -> None:
        self._prepared.clear()
        self._recorder = None

    def run(self, adapter: nn.Module, piece: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if not (self.compile or self.graph):
            return piece(adapter, *arguments)
        tensors = [tensor.contiguous() for tensor in tensors_in(arguments)]
        arguments = with_tensors(arguments, tensors)
        variant = (piece, *(argument for argument in arguments if not isinstance(argument, Tensor)))
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        prepared = self._prepared.setdefault(variant, {})
        if shapes not in prepared:
            if prepared and (len(prepared) >= _MOST_SHAPES or not self._recurs((variant, shapes))):
                return piece(adapter, *arguments)
            try:
                prepared[shapes] = self.prepare(adapter, piece, arguments)
            except Exception as error:
                self.give_up(error)
                return piece(adapter, *arguments)
        try:
            return prepared[shapes](*tensors)
        except CaptureFailed as error:
            self.give_up(error)
        return piece(adapter, *arguments)

    def prepare(self, adapter: nn.Module, piece: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any]:
        # Tracing also proves that a piece is fit to be replayed.
        graph, state = trace(adapter, piece, arguments)
        # With no cycle through the adapter, its graphs are freed with it and not at some later collection.
        owner = weakref.ref(adapter)

        def eager(*tensors: Tensor) -> Any:
            return piece(owner(), *with_tensors(arguments, tensors))

        tensors = tensors_in(arguments)
        function = eager
        if self.compile:
            from torch import _inductor

            # torch.compile's own compiler, called directly: it runs nothing, so a failure leaves the state as it was.
            with torch.no_grad():
                function = bind(graph, state, _inductor.compile(graph, [*state, *tensors]))
        if self.graph and tensors and tensors[0].is_cuda:
            self._recorder = self._recorder or Recorder(tensors[0].device)
            return Replay(function, self._recorder)
        return function

    def give_up(self, error: Exception | str) -> None:
        """Run eagerly from now on, and say so once."""
        if self.compile or self.graph:
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
            message = f"The step cannot be compiled or captured, so it runs eagerly: right, but slower. Cause: {reason}"
            warnings.warn(message, DriftwiseWarning, stacklevel=2)
        self.compile = self.graph = False

    def _recurs(self, key: Hashable) -> bool:
        if len(self._calls) > _MOST_COUNTED:
            self._calls.clear()
        self._calls[key] += 1
        return self._calls[key] >= _CALLS_BEFORE_ANOTHER_SHAPE
