"""Protocols: which streams an adapter is given, and in which order."""

from collections.abc import Iterator
from dataclasses import dataclass

from driftwise.data import Data, Domain, Stream
from driftwise.evaluation.spec import Run


@dataclass(frozen=True)
class Pass:
    """One trip through a stream. A probe goes to a throw-away copy of the adapter."""

    stream: Stream
    epoch: int = 1
    probe: bool = False
    resets: bool = False
    """Whether each segment starts with a fresh adapter."""


def order_of(run: Run, data: Data) -> str:
    return run.order or ("shuffled" if run.probes else data.order)


def passes(run: Run, data: Data, probe: Domain | None) -> Iterator[Pass]:
    """The passes of the run's protocol, made one at a time."""
    limit = f",first:{run.data.limit}" if run.data.limit else ""
    order = order_of(run, data) + limit
    # Every probe has the same batches, so a method that keeps nothing forgets exactly nothing.
    probes = [Data((probe,)).stream("shuffled" + limit, run.seed)] if probe is not None else []
    yield from (Pass(stream, 0, probe=True) for stream in probes)
    for epoch in range(1, run.epochs + 1):
        # Seeds are below 2**32, so no epoch shares its order with another seed's.
        yield Pass(data.stream(order, run.seed + ((epoch - 1) << 32)), epoch, resets=run.protocol == "reset")
        yield from (Pass(stream, epoch, probe=True) for stream in probes)
