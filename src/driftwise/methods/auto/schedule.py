"""Which frames get more than the one pass that answers them."""

import torch
from torch import Tensor, nn

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.block import BLOCK

_LEARNT, _DENSE_LEARNT = 100, 8
"""The layers learn from this many frames in each window's length, so from all after a change."""
_AUDITED, _DENSE_AUDITED = 15, 2
"""The same for each candidate's audit."""
_MORE_IF_UNDECIDED = 4
_REPEAT = 0.02
"""What a repeated picture earns: a camera on one still scene is audited every 50 frames."""
_STALE = 0.1


class Schedule(nn.Module):
    """Each frame earns credit towards a pass of each candidate. That of the last candidate also learns.

    A frame earns less the longer the input has looked the same, so passes are many after a change and then rare.
    """

    stored = Stored("credits", "rates", "renewed")

    def __init__(self, candidates: int, shapes: Shapes, dense: bool) -> None:
        super().__init__()
        self.dense = dense
        self.credits = nn.Buffer(shapes.zeros(candidates))
        self.rates = nn.Buffer(shapes.zeros(candidates))
        self.renewed = nn.Buffer(shapes.zeros() + 1)

    def is_stale(self, renewed: Tensor) -> Tensor:
        """Whether so much of the window is new, with this share, that what follows from it should be computed again."""
        is_stale = self.renewed.add_(renewed) > _STALE
        self.renewed.mul_(~is_stale)
        return is_stale

    def set_rates(self, window: Tensor, audited: Tensor, undecided: Tensor, learns: Tensor, is_free: Tensor) -> None:
        """`learns` marks the candidate whose pass does, and `is_free` says that this pass is made anyway."""
        wanted = (_DENSE_AUDITED if self.dense else _AUDITED) * (1 + _MORE_IF_UNDECIDED * undecided) * audited
        wanted = wanted.maximum((_DENSE_LEARNT if self.dense else _LEARNT) * learns)
        if self.dense:  # Learning adds little to so large a pass.
            wanted = wanted.maximum(window * (learns & is_free))
        self.rates.copy_((wanted / window.clamp(min=1)).clamp(max=1))

    def earn(self, novelty: Tensor, familiar: Tensor, closes: Tensor) -> Tensor:
        """Whether a pass is due. A small batch that ends a block has work enough."""
        count = _count(novelty, familiar)
        self.credits.addcmul_(self.rates, count)
        has_time = ~closes | _fills_block(novelty)
        return (self.credits.amax(0) >= _price(count)) & (count > 0) & has_time

    def take(self, is_due: Tensor, novelty: Tensor, familiar: Tensor, followed: Tensor) -> Tensor:
        """The passes that are due now. Besides the `followed` one, a batch smaller than a block gets one at most."""
        price = _price(_count(novelty, familiar))
        first = torch.arange(len(followed), device=followed.device) == (self.credits * ~followed).argmax()
        due = (self.credits >= price) & is_due & (first | followed | _fills_block(novelty))
        self.credits.copy_((self.credits - price * due).minimum(BLOCK * price))
        return due


def _count(novelty: Tensor, familiar: Tensor) -> Tensor:
    return novelty.maximum(_REPEAT * familiar).sum()


def _price(count: Tensor) -> Tensor:
    # A little less, so that rounding cannot decide whether a rate of 1 pays for every batch.
    return count.clamp(min=1) * 0.999


def _fills_block(rows: Tensor) -> Tensor | bool:
    return rows.shape[0] >= BLOCK if isinstance(rows.shape[0], int) else torch.ones_like(rows).sum() >= BLOCK
