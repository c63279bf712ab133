"""Holding a few numbers of each frame until there are enough frames to learn from."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored

BLOCK = 8
"""Frames. Learning costs the same few hundred operations for one as for many, and a longer wait would cost accuracy."""


class Block(nn.Module):
    """The latest frames' rows. Each has two weights, which are 0 once it has been learnt from, and some columns."""

    stored = Stored("rows")

    def __init__(self, shapes: Shapes, *columns: Sequence[int]) -> None:
        super().__init__()
        self.sizes = [(), (), *map(tuple, columns)]
        self.widths = [math.prod(size) for size in self.sizes]
        self.rows = nn.Buffer(shapes.zeros(BLOCK, sum(self.widths)))

    def hold(self, *columns: Tensor) -> Tensor:
        flat = [part.reshape(part.shape[0], width) for part, width in zip(columns, self.widths, strict=True)]
        rows = torch.cat([self.rows, torch.cat(flat, 1)])
        self.rows.copy_(rows[-BLOCK:])
        return rows

    def close(self, *columns: Tensor) -> list[Tensor]:
        """The weights and columns of the held frames, and then of these."""
        parts = self.columns(self.hold(*columns))
        self.drop()
        return parts

    def columns(self, rows: Tensor | None = None) -> list[Tensor]:
        parts = (self.rows if rows is None else rows).split(self.widths, 1)
        return [part.reshape(part.shape[0], *size) for part, size in zip(parts, self.sizes, strict=True)]

    def drop(self, where: Tensor | bool = True) -> None:
        self.rows[:, :2] *= 1 - where * torch.ones_like(self.rows[0, 0])
