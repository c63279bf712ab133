"""What a server does with its adapter: answer requests, and reset and drop streams."""

import base64
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from driftwise.data.classes import class_number
from driftwise.data.masks import encode_mask
from driftwise.deploy.adaptation import Adaptation
from driftwise.deploy.rows import RowOptions, health_fields, plain
from driftwise.deploy.serve.decoding import model_input
from driftwise.deploy.serve.limits import Limits, Refusal
from driftwise.deploy.serve.saver import Saver
from driftwise.deploy.serve.state_folder import StateFolder
from driftwise.errors import DriftwiseError
from driftwise.models import Classifier
from driftwise.tasks.placement import Placement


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
        model: Classifier,
        how: Adaptation,
        folder: StateFolder,
        limits: Limits,
        save_seconds: float,
        form: RowOptions | None = None,
    ) -> None:
        self.model, self.folder, self.limits, self._form = model, folder, limits, form or RowOptions()
        self._form.columns(model.task)
        self.adapter, images = folder.open(model, how, limits.streams)
        self.adapter.streams.limit = limits.streams
        self.records = {name: Record(images[name], health_fields(own)) for name, own in self.adapter.streams.items()}
        self.saver = Saver(self._writer, folder, save_seconds)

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
        self.saver.remove(name)
        self.adapter.streams[name].reset()
        self._changed(name, 0)
        self.saver.save(name)

    def teach(self, file: bytes, label: str, name: str) -> None:
        """Returns once the label is on disk."""
        if self.model.dense:
            raise Refusal(400, f"Only a single-label classifier can be taught, and this is for {self.model.task}.")
        self.check_room(name)
        number = class_number(label, self.model.classes or [*map(str, range(max(self.model.num_classes, 2)))])
        self.adapter.teach(model_input([file], self.model.preprocessing, self.limits)[0], [number], name)
        self._changed(name, self.records[name].images if name in self.records else 0)
        self.saver.save(name)
        if name in self.saver.failing:
            raise Refusal(500, "The label is in use, but cannot be saved yet. The server's log has the cause.")

    def drop(self, name: str) -> None:
        self.record(name)
        self.saver.remove(name)
        self.adapter.streams.drop(name)
        del self.records[name]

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
            self.saver.save(name)
            if name in self.saver.failing:
                raise Refusal(
                    500, f"The stream {name!r} cannot be saved, so it is not restarted. See the server's log."
                )
        try:
            for name in names:
                self.adapter.streams[name].reset()
            yield
        except Exception:
            for name in names:
                self.adapter.streams.load(name, self.folder.file(name))
            raise

    def _reply(self, step: Step, answer: Any) -> Reply:
        name, count = step.stream, len(step.images)
        restarts = step.starts and name in self.records
        earlier = self.records[name].images if name in self.records and not restarts else 0
        health = self._changed(name, earlier + count).health
        if step.ends:
            self.drop(name)
        elif restarts:
            self.saver.remove(name)
            self.saver.note_change(name)
        task, rows = self.adapter.task, []
        for index, placement in enumerate(step.placements):
            row = self._form.row(task, task.take(answer, [index], count), self.model.classes, placement)
            if row is None:
                raise Refusal(500, "The model's output is not finite. Reset the stream, and serve with --guard.")
            if "mask" in row:
                row["mask"] = base64.b64encode(encode_mask(row["mask"].numpy())).decode()
            rows.append({"item": f"{name}#{earlier + index}", "seconds": None, **plain(row), **health, "error": None})
        return Reply(rows, answer)

    def _changed(self, name: str, images: int) -> Record:
        self.records[name] = Record(images, health_fields(self.adapter.streams[name]))
        self.saver.note_change(name)
        return self.records[name]

    def _writer(self, name: str) -> Callable[[], None]:
        extra = {"images": self.records[name].images}
        return self.adapter.state_files.stream_writer(name, self.folder.file(name), extra)
