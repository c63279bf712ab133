"""torch's own `cuda.graph`, over stand-ins for the driver: where and when a capture runs, not what it records."""

import gc
import threading
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from driftwise import DriftwiseWarning
from driftwise.core.execution import Executor, captured
from driftwise.core.execution.cuda_graph import Recorder, Replay


class Stream:
    def __init__(self, device="first"):
        self.device = device

    def wait_stream(self, other):
        pass


@pytest.fixture
def cuda(monkeypatch):
    """`captures` gets each capture's stream, `during` is called inside it, and `fails` names a call that raises."""
    driver = SimpleNamespace(captures=[], graphs=weakref.WeakSet(), during=lambda: None, fails=None)
    default, thread = Stream(), threading.local()

    def current_stream():
        return getattr(thread, "stream", default)

    def set_stream(stream):
        thread.stream = stream

    class OnStream:
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.before = current_stream()
            set_stream(self.stream)

        def __exit__(self, *error):
            set_stream(self.before)

    class Graph:
        def capture_begin(self, *pool, **options):
            driver.graphs.add(self)
            driver.captures.append(current_stream())
            driver.during()
            if driver.fails == "begin":
                raise RuntimeError("cannot begin")

        def capture_end(self):
            if driver.fails == "end":
                raise RuntimeError("cannot end")

        def replay(self):
            pass

    stand_ins = {
        "Stream": Stream,
        "CUDAGraph": Graph,
        "stream": OnStream,
        "current_stream": current_stream,
        "set_stream": set_stream,
        "device": nullcontext,
        "graph_pool_handle": lambda: (0, 1),
        "synchronize": lambda: None,
        "empty_cache": lambda: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
    return driver


class Doubler(nn.Module):
    def __init__(self):
        super().__init__()
        self.executor = Executor(graph=True)

    @captured
    def double(self, x):
        return 2 * x


class OnGpu(torch.Tensor):
    is_cuda = True


@contextmanager
def untraced():
    with mock.patch("driftwise.core.execution.executor.trace", new=lambda *arguments: (None, [])):
        yield


def record(device):
    replay = Replay(torch.neg, Recorder(device))
    for _ in range(4):
        replay(torch.ones(2))


def test_each_gpu_captures_on_a_stream_of_its_own(cuda):
    record("first")
    record("second")
    assert [stream.device for stream in cuda.captures] == ["first", "second"]


@pytest.mark.parametrize("fails", ["begin", "end"])
def test_a_failed_capture_gives_the_eager_answer_on_the_callers_stream(cuda, fails):
    cuda.fails, before, doubler = fails, torch.cuda.current_stream(), Doubler()
    with untraced(), pytest.warns(DriftwiseWarning, match=f"Cause: cannot {fails}"):
        answers = [doubler.double(torch.tensor([step]).as_subclass(OnGpu)).item() for step in range(6)]
    assert answers == [0, 2, 4, 6, 8, 10]
    assert torch.cuda.current_stream() is before
    assert len(cuda.captures) == 1 and gc.isenabled()


def test_a_capture_waits_for_that_of_another_adapter(cuda):
    other, seen = threading.Thread(target=record, args=["second"]), []

    def during():
        if threading.current_thread() is not other:
            other.start()
            other.join(0.2)
            seen.append(len(cuda.captures))

    cuda.during = during
    record("first")
    other.join()
    assert (seen, len(cuda.captures)) == ([1], 2)


def test_no_graph_is_freed_by_the_collector_during_a_capture(cuda):
    collecting, doubler = [], Doubler()
    cuda.during = lambda: collecting.append(gc.isenabled())
    with untraced():
        for _ in range(4):
            doubler.double(torch.ones(2).as_subclass(OnGpu))
    assert collecting == [False] and gc.isenabled()
    gc.disable()
    try:
        assert len(cuda.graphs) == 1
        del doubler
        assert not cuda.graphs
    finally:
        gc.enable()
