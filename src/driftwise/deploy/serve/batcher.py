"""The queue of requests, and the one thread that runs the adapter.

A batch takes at most one request from each stream, the oldest. So a stream keeps its order, and takes the same steps
whether the server is busy or idle.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from driftwise.deploy.serve.decoding import Payload, model_input
from driftwise.deploy.serve.limits import STOPPING, Refusal
from driftwise.deploy.serve.service import Reply, Service, Step
from driftwise.errors import DriftwiseError

_DECODERS = 4
# Saves and a stop wait for the running batch, so it takes no more images than fit into about this time.
_BATCH_SECONDS = 0.5
_IDLE_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class _Job:
    """Images to answer, or else an `action` on the stream."""

    stream: str
    payload: Payload = ()
    starts: bool = False
    ends: bool = False
    action: Callable[[str], None] | None = None
    outcome: Future[Any] = field(default_factory=Future)


class Batcher:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.passes = 0
        """Calls of the adapter so far."""
        self.images = 0
        """The images in those calls."""
        self._image_seconds = 1.0
        self._waiting: dict[str, deque[_Job]] = {}
        """The streams, in the order of their turns."""
        self._arrived = threading.Condition()
        self._deadline: float | None = None
        """Once stopping: when the last batch may begin."""
        self._thread = threading.Thread(target=self._work, name="driftwise-adapter")

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @contextmanager
    def running(self) -> Iterator[None]:
        """On leaving, what is still queued is answered, and every stream is saved."""
        self._thread.start()
        try:
            yield
        finally:
            self.stop(math.inf)
            self.service.saver.save()
        if failing := self.service.saver.failing:
            raise DriftwiseError(
                f"{len(failing):,} streams could not be saved, and will go on from their earlier states. "
                f"Make sure that {self.service.folder.path} can be written."
            )

    def stop(self, seconds: float) -> None:
        """Take no more requests, and save. Answer those that wait until `seconds` from now, and refuse the rest."""
        with self._arrived:
            self._deadline = time.monotonic() + seconds
        self._thread.join()

    def predict(self, stream: str, payload: Payload, starts: bool = False, ends: bool = False) -> Future[Reply]:
        self.service.check_room(stream)
        return self._add(_Job(stream, payload, starts, ends))

    def apply(self, stream: str, action: Callable[[str], None]) -> Future[None]:
        """Call `action(stream)` after the stream's earlier requests, and before its later ones."""
        return self._add(_Job(stream, action=action))

    def _add(self, job: _Job) -> Future[Any]:
        with self._arrived:
            if self._deadline is not None:
                raise Refusal(503, STOPPING)
            self._waiting.setdefault(job.stream, deque()).append(job)
            self._arrived.notify()
        return job.outcome

    def _work(self) -> None:
        with ThreadPoolExecutor(_DECODERS, "driftwise-decoder") as decoders:
            while self._deadline is None:
                self._run(self._take(), decoders)
                self.service.saver.start_due()
            self.service.saver.save()
            while self._waiting and time.monotonic() < self._deadline:
                self._run(self._take(), decoders)
        while self._waiting:
            for job in self._take():
                job.outcome.set_exception(Refusal(503, STOPPING))

    def _take(self) -> list[_Job]:
        """Whatever is waiting, with no pause for more. Nothing after a short wait, so that saves go on while idle."""
        taken: list[_Job] = []
        room = min(self.service.limits.batch, _BATCH_SECONDS / self._image_seconds)
        with self._arrived:
            self._arrived.wait_for(lambda: self._waiting, _IDLE_SECONDS)
            for stream, jobs in list(self._waiting.items()):
                room -= len(jobs[0].payload)
                if taken and room < 0:
                    break
                taken.append(jobs.popleft())
                del self._waiting[stream]
                if jobs:
                    self._waiting[stream] = jobs
        return [job for job in taken if job.outcome.set_running_or_notify_cancel()]

    def _run(self, jobs: Sequence[_Job], decoders: ThreadPoolExecutor) -> None:
        began = time.perf_counter()
        # Images are decoded only now, so that the queue holds small files and not large tensors.
        rules = (self.service.model.preprocessing, self.service.limits)
        decoded = {job: decoders.submit(model_input, job.payload, *rules) for job in jobs if job.action is None}
        steps: dict[_Job, Step] = {}
        for job in jobs:
            try:
                if job.action is None:
                    steps[job] = Step(job.stream, *decoded[job].result(), job.starts, job.ends)
                else:
                    job.outcome.set_result(job.action(job.stream))
            except Exception as error:
                job.outcome.set_exception(error)
        for group in _of_one_size(steps, self.service.limits.pixels):
            self.passes += 1
            self.images += sum(len(job.payload) for job in group)
            try:
                outcomes = self.service.answer([steps[job] for job in group])
            except Exception as error:  # Such as a device out of memory. The thread must go on for later requests.
                outcomes = [error] * len(group)
            for job, outcome in zip(group, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    job.outcome.set_exception(outcome)
                else:
                    job.outcome.set_result(outcome)
        if images := sum(len(job.payload) for job in steps):
            # It falls slowly, since one image can take several times as long as the last.
            self._image_seconds = max((time.perf_counter() - began) / images, 0.8 * self._image_seconds)


def _of_one_size(steps: dict[_Job, Step], most_pixels: int) -> Iterator[list[_Job]]:
    """Groups that can share a forward pass, each with no more pixels than one request may have."""
    for size in dict.fromkeys(step.images.shape[1:] for step in steps.values()):
        group: list[_Job] = []
        pixels = 0
        for job, step in steps.items():
            if step.images.shape[1:] == size:
                own = step.images[:, 0].numel()
                if group and pixels + own > most_pixels:
                    yield group
                    group, pixels = [], 0
                group.append(job)
                pixels += own
        yield group
