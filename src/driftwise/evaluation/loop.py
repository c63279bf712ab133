"""The one loop that feeds streams to an adapter. The labels stay here."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from driftwise.core import Adapter
from driftwise.core.health.monitor import Health
from driftwise.data import Batch, Preprocessing, Stream
from driftwise.evaluation.metrics import Column, Scores, Tally
from driftwise.evaluation.protocols import Pass


@dataclass(frozen=True)
class Record:
    """What an adapter answered to one batch."""

    step: int
    epoch: int
    probe: bool
    batch: Batch
    probabilities: Tensor
    seconds: float
    health: Health | None

    @property
    def confidences(self) -> Tensor:
        return self.probabilities.amax(1)

    @property
    def predictions(self) -> Tensor:
        """-1 where there is no answer, as for an image with NaN values."""
        return torch.where(self.confidences.isnan(), -1, self.probabilities.argmax(1))


def score(
    adapter: Adapter, stream: Stream, *, batch_size: int = 10, preprocessing: Preprocessing | None = None
) -> Scores:
    """Feed `stream` to `adapter` and return the metrics, storing nothing. By default, images are given in [0, 1]."""
    columns = {Column(domain.name): Tally() for domain in stream.domains}
    for record in evaluate(adapter, [Pass(stream)], preprocessing or Preprocessing(), batch_size):
        for name in set(record.batch.origins):
            own = torch.tensor([origin == name for origin in record.batch.origins])
            columns[Column(name)].add(record.batch.labels[own], record.predictions[own], record.confidences[own])
    return Scores({column: tally for column, tally in columns.items() if tally.images})


def evaluate(
    adapter: Adapter, passes: Iterable[Pass], preprocessing: Preprocessing, batch_size: int, start: int = 0
) -> Generator[Record, None, None]:
    """Yield a record for each batch from number `start` on, which must not lie inside a probe."""
    first = 0
    for each in passes:
        count = each.stream.count_batches(batch_size)
        if start < first + count:
            subject = adapter.copy() if each.probe else adapter
            yield from _feed(subject, each, preprocessing, batch_size, first, max(start - first, 0))
        first += count


def _feed(
    adapter: Adapter, each: Pass, preprocessing: Preprocessing, batch_size: int, first: int, skipped: int
) -> Generator[Record, None, None]:
    borders, end = set(), 0
    for segment in each.stream.segments if each.resets else ():
        borders.add(end := end + -(-len(segment) // batch_size))
    with closing(each.stream.batches(batch_size, preprocessing, skipped)) as batches:
        for number, batch in enumerate(batches, skipped):
            if number in borders:
                adapter.reset()
            logits, seconds = _timed(adapter, preprocessing.normalize(batch.images))
            health = None if adapter.monitor is None else adapter.health
            yield Record(
                first + number, each.epoch, each.probe, batch, adapter.task.probabilities(logits), seconds, health
            )


def _timed(adapter: Adapter, images: Tensor) -> tuple[Tensor, float]:
    """A monitor that only draws curves is no part of a method's cost. One that guards is."""
    onlooker = adapter.monitor if adapter.guard is None else None
    watched = onlooker.seconds if onlooker else 0.0
    began = time.perf_counter()
    logits = adapter(images).cpu()
    return logits, time.perf_counter() - began - ((onlooker.seconds if onlooker else 0.0) - watched)
