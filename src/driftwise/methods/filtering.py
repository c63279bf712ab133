"""What EATA and SAR have in common: they learn only from the samples that pass a filter."""

import torch
from torch import Tensor, nn

from driftwise.core import Shapes
from driftwise.methods.replaying import Replaying


class Filtering(Replaying):
    """A method that counts the samples which its filter keeps."""

    def allocate(self, shapes: Shapes) -> None:
        # Kept and seen. No prediction depends on them, so they are not part of the saved state.
        self._counts = nn.Buffer(shapes.zeros(2, dtype=torch.long), persistent=False)

    def count(self, kept: Tensor) -> None:
        self._counts.add_(torch.stack([kept, torch.ones_like(kept)]).flatten(1).sum(1))

    @property
    def kept_share(self) -> float | None:
        """The share of samples that passed the filter, from 0 to 1, or None before the first batch.

        It covers all streams together, since the adapter was made, reset or loaded.
        """
        with self._exclusive():
            kept, seen = (0, 0) if self.shapes is None else self._counts.tolist()
        return kept / seen if seen else None

    def reset(self) -> None:
        super().reset()
        with self._exclusive():
            if self.shapes is not None:
                self._counts.zero_()
