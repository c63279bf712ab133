"""Replaying a piece as a CUDA graph, which launches all its kernels at once."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# cuDNN and cuBLAS choose kernels and allocate on their first calls, which must not be recorded.
_WARM_UP_CALLS = 3
# torch allows one capture at a time in a process. It also hands out the same few streams again and again, so another
# adapter's warm-up could land in a capture, and waits as well.
_side_streams = threading.Lock()


class CaptureFailed(RuntimeError):
    """Recording runs no kernel, so the state is as it was and the piece can still run eagerly."""


class Recorder:
    """The memory pool and the stream with which one adapter's graphs are recorded.

    Graphs may share a pool in any order of replay, since their outputs are copied out at once.
    """

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # torch's own stream for captures stays on the first GPU that used it.
        self._stream = torch.cuda.Stream(device)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        with _side_streams:
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)

    @contextmanager
    def recording(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        with _side_streams:
            callers_stream, collects = torch.cuda.current_stream(), gc.isenabled()
            # Freeing any old graph would void this capture.
            gc.disable()
            try:
                # Threads that load images may use the GPU meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    yield
            except RuntimeError as error:
                raise CaptureFailed(error) from error
            finally:
                # torch does not go back to it if the capture fails to begin or to end.
                torch.cuda.set_stream(callers_stream)
                if collects:
                    gc.enable()


class Replay:
    """Calls `function` for real a few times, records it, and replays it from then on."""

    def __init__(self, function: Callable[..., Any], recorder: Recorder) -> None:
        self._function, self._recorder = function, recorder
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: Any = None

    def __call__(self, *tensors: Tensor) -> Any:
        with torch.cuda.device(tensors[0].device):
            self._calls += 1
            if self._calls <= _WARM_UP_CALLS:
                with self._recorder.warming_up():
                    return self._function(*tensors)
            if self._graph is None:
                self._graph = self._record(tensors)
            torch._foreach_copy_(self._inputs, list(tensors))
            self._graph.replay()
            # The next replay overwrites the recorded outputs.
            if isinstance(self._outputs, tuple | list):
                return tuple(output.detach().clone() for output in self._outputs)
            return None if self._outputs is None else self._outputs.detach().clone()

    def _record(self, tensors: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        self._inputs = [tensor.clone() for tensor in tensors]
        graph = torch.cuda.CUDAGraph()
        with self._recorder.recording(graph):
            self._outputs = self._function(*self._inputs)
        return graph
