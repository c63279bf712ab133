"""Telling the user how far a long preparation has come."""

import logging
from collections.abc import Iterator, Sequence
from datetime import timedelta
from time import monotonic
from typing import TypeVar

T = TypeVar("T")
SECONDS_BETWEEN_REPORTS = 15.0
_log = logging.getLogger("driftwise.progress")


def with_progress(title: str, batches: Sequence[T]) -> Iterator[T]:
    """Yield the batches, and log a line now and then. Work that ends before the first line is due stays silent."""
    began = reported = monotonic()
    for done, batch in enumerate(batches, 1):
        yield batch
        if (now := monotonic()) - reported >= SECONDS_BETWEEN_REPORTS and done < len(batches):
            reported, left = now, timedelta(seconds=round((now - began) * (len(batches) - done) / done))
            # The lowest level that Python shows when logging has not been configured.
            _log.warning("%s: %d of %d batches, about %s left", title, done, len(batches), left)
