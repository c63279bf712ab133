"""What a server does with its adapter: answer requests, and keep each stream's state on disk."""

import base64
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from driftwise.core import Adapter
from driftwise.data.masks import encode_mask
from driftwise.deploy.rows import health_fields, plain
from driftwise.deploy.serve.limits import Limits, Refusal
from driftwise.deploy.serve.state_folder import StateFolder
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models import Classifier
from driftwise.tasks.detection import MIN_SCORE
from driftwise.tasks.placement import Placement

log = logging.getLogger("driftwise.serve")


@dataclass(frozen=True)
class Step:
    """One request's images, which are one batch to their stream."""

    stream: str
    images: Tensor
    placements: Sequence[Placement]
    starts: bool = False
    """Whether the stream starts afresh with these images."""
    ends: bool = False
    """Whether the stream is dropped after them."""


@dataclass(frozen=True)
class Reply:
    rows: list[dict[str, Any]]
    answer: Any
    """In the model's own form."""


@dataclass(frozen=True)
class Record:
    """A stream as it was after its latest request."""

    images: int
    health: dict[str, Any]


class Service:
    """One thread makes all changes. Others may read `records`, so that looking never waits for the model."""

    def __init__(
        self,
        adapter: Adapter,
        model: Classifier,
        folder: StateFolder,
        limits: Limits,
        save_seconds: float,
        min_score: float = MIN_SCORE,
    ) -> None:
        self.adapter, self.model, self.limits = adapter, model, limits
        self.records: dict[str, Record] = {}
        self.damaged_files = self.failed_saves = 0
        self._folder, self._save_seconds, self._min_score = folder, save_seconds, min_score
        self._due: dict[str, float] = {}
        """When each stream with unsaved changes is to be saved, earliest first."""
        names = folder.names()
        if len(names) > limits.streams:
            raise DriftwiseError(f"{folder.path} holds {len(names):,} streams. Raise --max-streams to that or more.")
        adapter.streams.limit = limits.streams
        for name in names:
            self._load(name)

    def record(self, name: str) -> Record:
        if (record := self.records.get(name)) is None:
            raise Refusal(404, f"There is no stream {name!r}. A stream begins with its first image.")
        return record

    def check_room(self, name: str) -> None:
        self.limits.check_streams(len(self.records) + (name not in self.records))

    def answer(self, steps: Sequence[Step]) -> list[Reply | Exception]:
        """An outcome for each step. The steps are of different streams, and their images of one size."""
        try:
            return list(self._answer_together(steps))
        except DriftwiseError as error:
            # A refused batch has changed no stream, so each request can be tried alone to find the one at fault.
            return [error] if len(steps) == 1 else [outcome for step in steps for outcome in self.answer([step])]

    def reset(self, name: str) -> None:
        self.record(name)
        self.adapter.streams[name].reset()
        self._changed(name, 0)
        self._save(name)

    def drop(self, name: str) -> None:
        self.record(name)
        self._folder.file(name).unlink(missing_ok=True)
        self.adapter.streams.drop(name)
        self._due.pop(name, None)
        del self.records[name]

    def seconds_to_save(self) -> float | None:
        """Until the next save is due. None if all is saved."""
        return next((due - time.monotonic() for due in self._due.values()), None)

    def save_next(self) -> None:
        """Save one stream if one is due, so that no request waits for more than one file."""
        if (wait := self.seconds_to_save()) is not None and wait <= 0:
            self._save(next(iter(self._due)))

    def save_all(self) -> None:
        for name in list(self._due):
            self._save(name)
        if self._due:
            raise DriftwiseError(
                f"{len(self._due):,} streams could not be saved, and will go on from their earlier states. "
                f"Make sure that {self._folder.path} can be written."
            )

    def _answer_together(self, steps: Sequence[Step]) -> Iterator[Reply | Exception]:
        self.limits.check_streams(len(self.records) + sum(step.stream not in self.records for step in steps))
        names = [step.stream for step in steps for _ in step.images]
        with self._restarted([step.stream for step in steps if step.starts and step.stream in self.records]):
            answer = self.adapter(torch.cat([step.images for step in steps]), stream=names)
        for step in steps:
            own = [row for row, name in enumerate(names) if name == step.stream]
            try:
                yield self._reply(step, self.adapter.task.take(answer, own, len(names)))
            except Exception as error:  # The other streams have taken their steps, and must get their answers.
                yield error

    @contextmanager
    def _restarted(self, names: Sequence[str]) -> Iterator[None]:
        """Reset these streams, but put them back if their images are refused."""
        for name in names:
            if name in self._due and not self._save(name):
                raise Refusal(
                    500, f"The stream {name!r} cannot be saved, so it is not restarted. See the server's log."
                )
        try:
            for name in names:
                self.adapter.streams[name].reset()
            yield
        except Exception:
            for name in names:
                self._load(name)
            raise

    def _reply(self, step: Step, answer: Any) -> Reply:
        name, count = step.stream, len(step.images)
        earlier = self.records[name].images if name in self.records and not step.starts else 0
        health = self._changed(name, earlier + count).health
        if step.ends:
            self.drop(name)
        task, rows = self.adapter.task, []
        for index, placement in enumerate(step.placements):
            row = task.located_row(task.take(answer, [index], count), self.model.classes, placement, self._min_score)
            if row is None:
                raise Refusal(500, "The model's output is not finite. Reset the stream, and serve with --guard.")
            if "mask" in row:
                row["mask"] = base64.b64encode(encode_mask(row["mask"].numpy())).decode()
            rows.append({"item": f"{name}#{earlier + index}", "seconds": None, **plain(row), **health, "error": None})
        return Reply(rows, answer)

    def _changed(self, name: str, images: int) -> Record:
        self.records[name] = Record(images, health_fields(self.adapter.streams[name]))
        self._due.setdefault(name, time.monotonic() + self._save_seconds)
        return self.records[name]

    def _save(self, name: str) -> bool:
        del self._due[name]
        try:
            self.adapter.streams[name].save(self._folder.file(name), {"images": self.records[name].images})
        except Exception as error:  # A full disk is no reason to stop answering.
            log.error("The stream %r was not saved. %s", name, error)
            self.failed_saves += 1
            self._due[name] = time.monotonic() + self._save_seconds
        return name not in self._due

    def _load(self, name: str) -> None:
        try:
            images = int(self.adapter.streams.load(name, self._folder.file(name)).get("images", 0))
            self.records[name] = Record(images, health_fields(self.adapter.streams[name]))
        except Exception as error:  # Damage to a file's description can show as any error.
            if name in self.adapter.streams:
                self.adapter.streams.drop(name)
            self.records.pop(name, None)
            self.damaged_files += 1
            message = f"The stream {name!r} starts afresh, and its file is kept as {self._folder.set_aside(name)}."
            warnings.warn(f"{message} Cause: {error}", DriftwiseWarning, stacklevel=1)
