"""Finding what is no picture: bars, a fisheye's corners, clocks and logos."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.input.padding import picture_lines
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored

_CELLS, _PATCHES = 16, 12
"""Along each side."""
_OUTLYING_CELLS = 6
"""Of the 64 in the middle of a frame, so many have no say in the picture's range. A watermark may lie there."""
_FAR, _FAR_IN_OVERLAY = 2.5, 1.3
"""Multiples of that range from which a pixel stands out: anywhere, and in a cell that has an overlay."""
_NEVER = 1e9
_RATE, _LASTING = 0.3, 0.7
"""A cell has an overlay once it has stood out in four frames in a row, and bars count after two."""


class Overlay(nn.Module):
    """An overlay misleads the statistics only when it lies far outside the picture's range, as a white clock does at
    night. So that is how it is found, whatever its colour and however it ticks. A fixed camera's background dims with
    the rest of the picture, and stands out no more than it did in the source's frames.
    """

    stored = Stored("is_due", "acts", "shares", "bars", "usual", "limits", constant=("given",))

    def __init__(self, shapes: Shapes, least_range: float, skips_padding: bool, given: Tensor | None) -> None:
        """`given` is the user's mask."""
        super().__init__()
        self.least_range, self.skips_padding = least_range, skips_padding
        self.given: Tensor = nn.Buffer((torch.zeros(0, 0) if given is None else given).to(shapes.device, torch.bool))
        self.is_due = nn.Buffer(shapes.zeros() == 0)
        self.acts = nn.Buffer(self.given.any())
        # Of the frames that were looked at lately, the share in which each cell stood out, and a whole line of cells.
        self.shares = nn.Buffer(shapes.zeros(_CELLS, _CELLS))
        self.bars = nn.Buffer(shapes.zeros())
        self.usual = nn.Buffer(shapes.zeros(_CELLS, _CELLS))
        self.limits = nn.Buffer(shapes.zeros(_CELLS, _CELLS) + _NEVER)

    def contrasts(self, x: Tensor) -> Tensor:
        """(images, cells, cells): how far each cell's farthest pixel lies out, in ranges of the picture."""
        return _largest_by_cell(self._distances(x), _CELLS)[:, 0]

    def learn(self, x: Tensor, reference_share: Tensor | float) -> None:
        """`reference_share` is the share that these frames get in what is usual."""
        contrasts = self.contrasts(x)
        # A blank frame has no range to hold an overlay against.
        counts = (_middle(contrasts[:, None]).flatten(1).amax(1) >= 1).to(x.dtype)
        weights, rate = counts / counts.sum().clamp(min=1), 1 - (1 - _RATE) ** counts.sum()
        self.usual.lerp_(contrasts.permute(1, 2, 0) @ weights, reference_share * weights.sum())
        stands_out = (contrasts > (2 * self.usual).clamp(min=_FAR)).to(x.dtype)
        has_bar = stands_out.amin(1).amax(1).maximum(stands_out.amin(2).amax(1))
        self.shares.lerp_(now := stands_out.permute(1, 2, 0) @ weights, rate)
        self.bars.lerp_(has_bar @ weights, rate)
        lasts = self.shares > _LASTING
        # The next frame settles whether it was chance.
        self.is_due.copy_(((now > _LASTING) & ~lasts).any() | (rate == 0))
        self.acts.copy_(lasts.any() | (self.bars > _RATE) | (self.given.sum() > 0))
        near = F.max_pool2d(lasts.to(x.dtype)[None, None], 3, 1, 1)[0, 0]
        self.limits.copy_(torch.where(lasts, _FAR_IN_OVERLAY, torch.where(near > 0, _FAR, _NEVER)))

    def mask(self, x: Tensor) -> Tensor:
        """(images, 1, height, width): whether each pixel is no picture."""
        distances = self._distances(x)
        # Bars may come and go, so they are not told by their cells.
        lines = distances.amin(2, keepdim=True).maximum(distances.amin(3, keepdim=True))
        mask = (distances > _resized(self.limits, x)) | (lines * (self.bars > _RATE) > _FAR)
        return mask | (_resized(self.given.to(x.dtype), x) > 0) if self.given.numel() else mask

    def forward(self, x: Tensor) -> Tensor:
        return _painted_over(x, self.mask(x))

    def without_given(self, x: Tensor) -> Tensor:
        return _painted_over(x, _resized(self.given.to(x.dtype), x) > 0) if self.given.numel() else x

    def _distances(self, x: Tensor) -> Tensor:
        distances = (x - _middle(x).mean((2, 3), keepdim=True)).abs().amax(1, keepdim=True)
        cells = _largest_by_cell(_middle(distances), _CELLS // 2).flatten(1)
        distances = distances / cells.topk(_OUTLYING_CELLS + 1).values[:, -1, None, None, None].clamp(self.least_range)
        if self.skips_padding:
            rows, columns = picture_lines(x)
            distances = distances * rows[:, None, :, None] * columns[:, None, None]
        return distances


def _middle(x: Tensor) -> Tensor:
    top, left = x.shape[2] // 4, x.shape[3] // 4
    return x[:, :, top : x.shape[2] - top, left : x.shape[3] - left]


def _painted_over(x: Tensor, mask: Tensor) -> Tensor:
    """With the colours of the picture nearby. One flat colour would leave an edge, which a model takes for a shape."""
    rows, columns = (_nearness(side, x) for side in x.shape[2:])
    weights = (~mask).to(x.dtype) + 1e-6
    colours = (rows.T @ (x * weights) @ columns) / (rows.T @ weights @ columns)
    return torch.where(mask, rows @ colours @ columns.T, x)


def _nearness(side: int, like: Tensor) -> Tensor:
    """(pixels, patches): each pixel's shares in a few overlapping patches along a side."""
    places, centres = (torch.linspace(0, _PATCHES - 1, count, device=like.device) for count in (side, _PATCHES))
    return (-2 * (places[:, None] - centres).abs()).softmax(1).to(like.dtype)


def _largest_by_cell(plane: Tensor, cells: int) -> Tensor:
    """Adaptive pooling, which ONNX has only for whole multiples."""
    cell = [math.ceil(side / cells) for side in plane.shape[2:]]
    return F.max_pool2d(F.interpolate(plane, [cells * side for side in cell]), cell)


def _resized(plane: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(plane[None, None], like.shape[2:])
