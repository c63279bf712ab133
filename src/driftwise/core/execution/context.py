"""Keeping an adapter's work apart from its caller's threads, modes and random numbers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Lock:
    """A lock of which each copy of an adapter gets a new one."""

    def __init__(self) -> None:
        self._held = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lock, ()

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        """One thread at a time, and free of the caller's no_grad, inference_mode and autocast."""
        with self._held, torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            yield


@contextmanager
def own_draws(seed: int) -> Iterator[None]:
    """New layers and data loaders draw from torch's global generator: seed it for them, then put it back."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
