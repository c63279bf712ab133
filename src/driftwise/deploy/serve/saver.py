"""Keeping the streams' files up to date, without making a request wait for the disk."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from driftwise.deploy.serve.limits import Refusal
from driftwise.deploy.serve.state_folder import StateFolder

log = logging.getLogger("driftwise.serve")

_WRITERS = 4
_LONGEST_RETRY_SECONDS = 30


class Saver:
    """Used by the adapter's thread, between batches. `writer(name)` copies a stream, and other threads write it."""

    def __init__(self, writer: Callable[[str], Callable[[], None]], folder: StateFolder, seconds: float) -> None:
        self._writer, self._folder, self._seconds = writer, folder, seconds
        self._threads = ThreadPoolExecutor(_WRITERS, "driftwise-writer")
        self._due: dict[str, float] = {}
        """When each stream with unsaved changes is to be saved."""
        self._writing: dict[str, Future[None]] = {}
        """One write at most for each stream, so that an older state never replaces a newer one."""
        self.failing: set[str] = set()
        """The streams whose latest save failed."""
        self.failures = 0

    def note_change(self, name: str) -> None:
        self._due.setdefault(name, time.monotonic() + self._seconds)

    def start_due(self) -> None:
        for name in [name for name, write in self._writing.items() if write.done()]:
            self._finish(name)
        now = time.monotonic()
        for name in [name for name, due in self._due.items() if due <= now and name not in self._writing]:
            self._start(name)

    def save(self, *names: str) -> None:
        """Return once these streams, or else all, are on disk or among the `failing`."""
        for name in names or {*self._due, *self._writing}:
            self._finish(name)
            if name in self._due:
                self._start(name)
            if len(self._writing) > 2 * _WRITERS:  # A copy of every stream at once might not fit in memory.
                self._finish(next(iter(self._writing)))
        for name in names or list(self._writing):
            self._finish(name)

    def remove(self, name: str) -> None:
        """Return once no earlier state of the stream can come back. That needs no room on the disk."""
        self._finish(name)
        try:
            self._folder.remove(name)
        except OSError as error:
            self._fail(name, error)
            raise Refusal(500, f"The stream's file cannot be removed: {error.strerror}. Mend the disk.") from error
        self._due.pop(name, None)
        self.failing.discard(name)

    def _start(self, name: str) -> None:
        del self._due[name]
        try:
            self._writing[name] = self._threads.submit(self._writer(name))
        except Exception as error:  # Such as no memory for the copy.
            self._fail(name, error)

    def _finish(self, name: str) -> None:
        if write := self._writing.pop(name, None):
            if error := write.exception():
                self._fail(name, error)
            else:
                self.failing.discard(name)

    def _fail(self, name: str, error: BaseException) -> None:
        log.error("The stream %r was not saved. %s", name, error)
        self.failures += 1
        self.failing.add(name)
        self._due[name] = time.monotonic() + min(self._seconds, _LONGEST_RETRY_SECONDS)
