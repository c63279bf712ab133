"""The one loop that feeds streams to an adapter. The labels stay here."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from driftwise.core import Adapter
from driftwise.core.health.monitor import Health
from driftwise.data import Batch, Preprocessing, Stream
from driftwise.data.annotations import Objects
from driftwise.errors import DriftwiseError
from driftwise.evaluation.metrics import DENSE_TALLIES, Column, Scores, Tally
from driftwise.evaluation.protocols import Pass
from driftwise.tasks import Detection, Task, nested


@dataclass(frozen=True)
class Record:
    """What an adapter answered to one batch."""

    step: int
    epoch: int
    probe: bool
    batch: Batch
    probabilities: Tensor
    """A classifier's. Empty for other tasks."""
    seconds: float
    health: Health | None
    found: tuple[Any, ...] = ()
    """Each image's mask or boxes."""
    measures: tuple[dict[str, Any], ...] = ()
    """What the task's tally keeps of each."""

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
    columns: dict[Column, Any] = dict.fromkeys(Column(domain.name) for domain in stream.domains)
    for record in evaluate(adapter, [Pass(stream)], preprocessing or Preprocessing(), batch_size):
        for name in set(record.batch.origins):
            own = [row for row, origin in enumerate(record.batch.origins) if origin == name]
            tally = columns[Column(name)] = columns[Column(name)] or DENSE_TALLIES.get(adapter.task.name, Tally)()
            if isinstance(tally, Tally):
                tally.add(record.batch.labels[own], record.predictions[own], record.confidences[own])
            else:
                for row in own:
                    tally.add(record.measures[row])
    return Scores({column: tally for column, tally in columns.items() if tally})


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
            answer, seconds = _timed(adapter, preprocessing.normalize(batch.images))
            health = None if adapter.monitor is None else adapter.health
            record = Record(first + number, each.epoch, each.probe, batch, torch.empty(0), seconds, health)
            if adapter.task.dense or batch.scenes:
                yield _located(record, adapter.task, answer, preprocessing)
            else:
                yield replace(record, probabilities=adapter.task.probabilities(answer))


def _located(record: Record, task: Task, answer: Any, preprocessing: Preprocessing) -> Record:
    scenes = record.batch.scenes
    if not scenes or not task.dense or isinstance(scenes[0].truth, Objects) != isinstance(task, Detection):
        raise DriftwiseError(f"The model is for {task.name}. Read its data with read(path, task='{task.name}').")
    if not preprocessing.keeps_whole_image:
        raise DriftwiseError("The preprocessing crops the images. Give it the mode 'squash', 'border' or 'within'.")
    found = [task.located(task.take(answer, [row], len(scenes)), each.placement) for row, each in enumerate(scenes)]
    measures = [DENSE_TALLIES[task.name].measure(own, each.truth) for own, each in zip(found, scenes, strict=True)]
    return replace(record, found=tuple(found), measures=tuple(measures))


def _timed(adapter: Adapter, images: Tensor) -> tuple[Any, float]:
    """A monitor that only draws curves is no part of a method's cost. One that guards is."""
    onlooker = adapter.monitor if adapter.guard is None else None
    watched = onlooker.seconds if onlooker else 0.0
    began = time.perf_counter()
    answer = nested.map_tensors(Tensor.cpu, adapter(images))
    return answer, time.perf_counter() - began - ((onlooker.seconds if onlooker else 0.0) - watched)
