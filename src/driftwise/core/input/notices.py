"""Saying, once, that the input keeps a method from working as it should."""

import warnings

from driftwise.errors import DriftwiseWarning

_SMALL_BATCH = 4
_SMALL_BATCHES_IN_A_ROW = 3
_UNUSED_BATCHES_IN_A_ROW = 25


class Notices:
    """It is no part of the state: a loaded adapter warns anew."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        # A stream that begins with a small batch is warned at once, and the short last batch of a data set never.
        self._small = _SMALL_BATCHES_IN_A_ROW - 1
        self._unused = 0

    def once(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message, DriftwiseWarning, stacklevel=2)

    def note_batch_size(self, method: str, size: int) -> None:
        self._small = self._small + 1 if size <= _SMALL_BATCH else 0
        if self._small == _SMALL_BATCHES_IN_A_ROW:
            self.once(
                f"{method} relies on the statistics of each batch, and gets batches of {_SMALL_BATCH} images or fewer. "
                "It can then do far worse than the frozen model. Pass larger batches of mixed classes, or use auto."
            )

    def note_use(self, learnt_from: bool) -> None:
        self._unused = 0 if learnt_from else self._unused + 1
        if self._unused == _UNUSED_BATCHES_IN_A_ROW:
            self.once(
                f"The adapter has learnt nothing from the last {self._unused} batches, which were blank or repeated "
                "one frame. Check the camera. If the images are sound but their values span less than 4/255, say how "
                "they were scaled, with normalization=(mean, std)."
            )
