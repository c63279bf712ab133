"""Measuring the most memory that a piece of work takes."""

import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import psutil
import torch

_SAMPLING_SECONDS = 0.01
_SLACK = 8 * 2**20


class PeakMemory:
    """Within a `with` block, `.bytes` is the peak so far: of tensors on a CUDA device, or else of the whole process."""

    _released_at = 0

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = psutil.Process()
        self._peak = 0
        self._sampling = threading.Lock()
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    @property
    def bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        self._peak = max(self._peak, self._process.memory_info().rss)
        return self._peak

    def __enter__(self) -> Self:
        self._release()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out of the process's peak what the block takes for a moment."""
        with self._sampling:
            yield

    def _release(self) -> None:
        """What earlier work has let go must not count. A full collection is slow, so a few megabytes may stay."""
        if self._device.type == "cuda" or abs(self._process.memory_info().rss - PeakMemory._released_at) > _SLACK:
            gc.collect()
            if platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)
            PeakMemory._released_at = self._process.memory_info().rss

    def _sample(self) -> None:
        while not self._done.wait(_SAMPLING_SECONDS):
            with self._sampling:
                self._peak = self.bytes
