"""The queue of requests, and the one thread that runs the adapter.

A batch takes at most one request from each stream, the oldest. So a stream keeps its order, and takes the same steps
whether the server is busy or idle.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from driftwise.deploy.serve.decoding import Payload, model_input
from driftwise.deploy.serve.limits import Refusal
from driftwise.deploy.serve.service import Reply, Service, Step

_DECODERS = 4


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
        self._waiting: list[_Job] = []
        self._arrived = threading.Condition()
        self._stopping = False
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
            with self._arrived:
                self._stopping = True
                self._arrived.notify()
            self._thread.join()
            self.service.save_all()

    def predict(self, stream: str, payload: Payload, starts: bool = False, ends: bool = False) -> Future[Reply]:
        self.service.check_room(stream)
        return self._add(_Job(stream, payload, starts, ends))

    def apply(self, stream: str, action: Callable[[str], None]) -> Future[None]:
        """Call `action(stream)` after the stream's earlier requests, and before its later ones."""
        return self._add(_Job(stream, action=action))

    def _add(self, job: _Job) -> Future[Any]:
        share = -(-self.service.limits.queue // 2)
        with self._arrived:
            # One camera that sends too fast must leave room for the others.
            if sum(other.stream == job.stream for other in self._waiting) >= share:
                raise Refusal(
                    429, f"The stream {job.stream!r} has {share:,} requests waiting. Wait for replies, or skip frames."
                )
            self._waiting.append(job)
            self._arrived.notify()
        return job.outcome

    def _work(self) -> None:
        with ThreadPoolExecutor(_DECODERS, "driftwise-decoder") as decoders:
            while (jobs := self._take()) is not None:
                self._run([job for job in jobs if job.outcome.set_running_or_notify_cancel()], decoders)
                self.service.save_next()

    def _take(self) -> list[_Job] | None:
        """Whatever is waiting, with no pause for more; nothing if only a save is due; None when it is time to stop."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._waiting or self._stopping, self.service.seconds_to_save())
            if self._stopping and not self._waiting:
                return None
            taken: dict[str, _Job] = {}
            room = self.service.limits.batch
            for job in self._waiting:
                if job.stream not in taken:
                    if taken and len(job.payload) > room:
                        break
                    taken[job.stream] = job
                    room -= len(job.payload)
            self._waiting = [job for job in self._waiting if taken.get(job.stream) is not job]
            return list(taken.values())

    def _run(self, jobs: Sequence[_Job], decoders: ThreadPoolExecutor) -> None:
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
