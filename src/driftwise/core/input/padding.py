"""Finding the picture within a letterbox."""

import torch
from torch import Tensor

_PROBED_LINES = 16


def picture_lines(x: Tensor) -> tuple[Tensor, Tensor]:
    """(images, height) and (images, width): 1 for the picture's rows and columns, and 0 for padding.

    A line is padding if it has exactly the colour of a corner, and so have all lines between it and the edge.
    """
    return _picture_rows(x), _picture_rows(x.mT)


def _picture_rows(x: Tensor) -> Tensor:
    probed = x[..., :: max(x.shape[3] // _PROBED_LINES, 1)]
    above, below = ((probed - corner).abs().sum((1, 3)).sign() for corner in (x[..., :1, :1], x[..., -1:, -1:]))
    rows = (above.cumsum(1) * below.flip(1).cumsum(1).flip(1)).sign()
    # A frame of one colour is all picture.
    return torch.maximum(rows, 1 - rows.amax(1, keepdim=True))
