"""Protocols: which streams an adapter is given, and in which order."""

from collections.abc import Iterator
from dataclasses import dataclass

from driftwise.data import Data, Stream


@dataclass(frozen=True)
class Pass:
    """One trip through a stream. A probe goes to a throw-away copy of the adapter."""

    stream: Stream
    epoch: int = 1
    probe: bool = False
    resets: bool = False
    """Whether each segment starts with a fresh adapter."""


def passes(data: Data, order: str, probe: Stream | None, *, epochs: int, resets: bool, seed: int) -> Iterator[Pass]:
    """The passes of a protocol, made one at a time.

    Every probe has the same batches, so a method that keeps nothing forgets exactly nothing.
    """
    probes = [] if probe is None else [probe]
    yield from (Pass(stream, 0, probe=True) for stream in probes)
    for epoch in range(1, epochs + 1):
        # Seeds are below 2**32, so no epoch shares its order with another seed's.
        yield Pass(data.stream(order, seed + ((epoch - 1) << 32)), epoch, resets=resets)
        yield from (Pass(stream, epoch, probe=True) for stream in probes)
