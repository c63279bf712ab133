"""The way of one batch through an adapter: checked, parted by stream, and stepped."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from driftwise.core.input.intake import Intake, is_image_list
from driftwise.core.model.network import Network
from driftwise.core.model.probing import Shapes, probe
from driftwise.core.state.streams import States
from driftwise.core.step import Step
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.tasks import Task


@dataclass(frozen=True)
class Feeder:
    intake: Intake
    states: States
    network: Network
    tried_sizes: set[torch.Size]
    accept: Callable[[Tensor], Shapes]
    """Raises unless the model takes images of this size."""
    begin: Callable[[Mapping[str, Tensor]], Mapping[str, Any]]
    """Takes several streams through the first part of their steps together, if the method can."""
    step: Callable[[Tensor, Any], Step]
    """For the active stream's images, and what `begin` gave for it."""
    reject: Callable[[int, bool], None]
    """Notes how many of the active stream's images were left out, and whether those were all."""

    @property
    def task(self) -> Task:
        return self.network.running.known_task

    def __call__(self, batch: Any, stream: str | Sequence[str] | None) -> tuple[Any, Step | None]:
        """All that can refuse the batch comes before the first step, so a refused batch changes no stream."""
        if is_image_list(batch) and len({image.shape for image in batch}) > 1:
            return self._by_size(batch, stream), None
        x = self.intake.convert(batch)
        rows_by_name = self.states.rows_by_name(stream, len(x))
        if not len(x):
            return self._empty_answer(x), None
        finite = self.intake.inspect(x)
        self.accept(x)
        answers: dict[int, Any] = {}
        begun = self._begun(x, finite, rows_by_name)
        for name, rows in rows_by_name.items():
            with self._in_stream(name, x):
                good = [row for row in rows if finite[row]]
                if len(good) == len(x):
                    return (step := self.step(x, None)).answer, step
                if good:
                    answer = self.step(x[good], begun.get(name)).answer
                    answers |= {row: self.task.take(answer, [index], len(good)) for index, row in enumerate(good)}
                self.reject(len(rows) - len(good), not good)
        if bad := [row for row in range(len(x)) if not finite[row]]:
            outcome = "they have no boxes" if self.task.listed else "their logits are NaN"
            message = f"Rows {bad} of the batch have NaN or infinite values. They were left out; {outcome}."
            warnings.warn(message, DriftwiseWarning, stacklevel=6)
            answers |= dict.fromkeys(bad, self._no_answer(x))
        return self.task.join([answers[row] for row in range(len(x))]), None

    def _begun(self, x: Tensor, finite: list[bool], rows_by_name: dict[Any, list[int]]) -> Mapping[Any, Any]:
        sound = {name: rows for name, rows in rows_by_name.items() if all(finite[row] for row in rows)}
        names = [name for name in sound if name in self.states.named]
        if len(names) < 2 or x.shape[1:] not in self.tried_sizes:
            return {}
        return self.begin({name: x[sound[name]] for name in names})

    def _by_size(self, images: Sequence[Any], stream: str | Sequence[str] | None) -> Any:
        """Neighbours of one size make a batch, so that no padding reaches the statistics."""
        rows_by_name = self.states.rows_by_name(stream, len(images))
        names: Any = {row: name for name, rows in rows_by_name.items() for row in rows}
        groups = [list(rows) for _, rows in groupby(range(len(images)), lambda row: images[row].shape)]
        batches = [self.intake.convert([images[row] for row in rows]) for rows in groups]
        for x in batches:
            self.intake.inspect(x)
            self.accept(x)
        if not self.task.listed:
            raise DriftwiseError(
                "The images differ in size, and this model takes one size a batch. Pass them one by one."
            )
        streams = [None if stream is None else [names[row] for row in rows] for rows in groups]
        return self.task.join([self(*pair)[0] for pair in zip(batches, streams, strict=True)])

    @contextmanager
    def _in_stream(self, name: str | None, x: Tensor) -> Iterator[None]:
        """A size that the model has not been tried on is tried by the step itself, which is undone if it fails."""
        is_new = name is not None and name not in self.states.named
        if name is not None and is_new:
            self.states.start(name)
        before = None
        try:
            with self.states.entered(name):
                before = None if x.shape[1:] in self.tried_sizes else self.states.copy_of_current()
                try:
                    yield
                except Exception:
                    if before is not None:
                        self.states.layout.restore(before)
                    raise
        except Exception:
            if before is not None:
                if name is not None and is_new:
                    del self.states.named[name]
                probe(self.network, x, features=False)  # names the cause, if it is the size
            raise

    @torch.no_grad()
    def _no_answer(self, x: Tensor) -> Any:
        """What one image of this size gets if it is left out."""
        if not (self.task.dense or self.task.carries_more):
            return x.new_full((1, self.accept(x).outputs), torch.nan)
        return self.task.no_answer(self.network.output(x.new_zeros(1, *x.shape[1:]), "stored"))

    def _empty_answer(self, x: Tensor) -> Any:
        shapes, task = self.accept(x), self.task
        if not (task.dense or task.carries_more):
            return x.new_empty(0, shapes.outputs)
        if task.listed or not shapes.outputs:
            return []
        return task.take(self._no_answer(x if x.ndim > 1 else x.new_empty(0, *shapes.input)), [], 1)
