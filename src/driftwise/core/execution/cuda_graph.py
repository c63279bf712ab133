"""Replaying a piece as a CUDA graph, which launches all its kernels at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# cuDNN and cuBLAS choose kernels and allocate on their first calls, which must not be recorded.
_WARM_UP_CALLS = 3


class Replay:
    """Calls `function` for real a few times, records it, and replays it from then on."""

    def __init__(self, function: Callable[..., Any], pool: Any, on_failure: Callable[[Exception], None]) -> None:
        """Graphs may share a memory `pool` in any order of replay, since their outputs are copied out at once."""
        self._function, self._pool, self._on_failure = function, pool, on_failure
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: Any = None

    def __call__(self, *tensors: Tensor) -> Any:
        with torch.cuda.device(tensors[0].device):
            self._calls += 1
            if self._calls <= _WARM_UP_CALLS:
                return self._warm_up(tensors)
            if self._graph is None:
                try:
                    self._graph = self._record(tensors)
                except RuntimeError as error:
                    # Recording runs no kernel, so the state is as it was.
                    self._on_failure(error)
                    return self._function(*tensors)
            torch._foreach_copy_(self._inputs, list(tensors))
            self._graph.replay()
            # The next replay overwrites the recorded outputs.
            if isinstance(self._outputs, tuple | list):
                return tuple(output.detach().clone() for output in self._outputs)
            return None if self._outputs is None else self._outputs.detach().clone()

    def _warm_up(self, tensors: tuple[Tensor, ...]) -> Any:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self._function(*tensors)
        torch.cuda.current_stream().wait_stream(stream)
        return outputs

    def _record(self, tensors: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        self._inputs = [tensor.clone() for tensor in tensors]
        graph = torch.cuda.CUDAGraph()
        # Threads that load images may use the GPU meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            self._outputs = self._function(*self._inputs)
        return graph
