"""How far back to pool: as long as the input has looked the same."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.constants import CONSTANTS

_SLICES = 16


def describe_any(x: Tensor) -> Tensor:
    """A description of input that is no picture: the level and the power of each of a few slices."""
    flat = x.flatten(1)[:, None]
    level, power = (F.adaptive_avg_pool1d(values, _SLICES)[:, 0] for values in (flat, flat.square()))
    return torch.cat([level, power.sqrt()], 1)


class Pool(nn.Module):
    """The weights of a running mean over images. `chance` is one over their effective number."""

    stored = Stored("length", "chance")

    def __init__(self, shapes: Shapes, longest: int) -> None:
        super().__init__()
        self.longest = longest
        self.length = nn.Buffer(shapes.zeros())
        self.chance = nn.Buffer(shapes.zeros())

    def add(self, count: Tensor) -> Tensor:
        """Take in `count` images, and return their share of the pool."""
        count = count.clamp(min=1e-6)
        self.length.copy_((self.length + count).clamp(max=self.longest).maximum(count))
        # Later images weigh more, since the first ones were seen before the correction had settled.
        rate = 2 * count / (self.length + count)
        self.chance.copy_((1 - rate).square() * self.chance + rate.square() / count.clamp(min=1e-6))
        return rate


class Sample(Pool):
    """A pool of some of the window's images: all of them after a change, and fewer as the window grows."""

    stored = Stored("credit")

    def __init__(self, shapes: Shapes, longest: int) -> None:
        super().__init__(shapes, longest)
        self.credit = nn.Buffer(shapes.zeros())

    def is_due(self, count: Tensor, wanted: Tensor, window: Tensor, kept: Tensor) -> Tensor:
        """Whether to take this batch, so as to get `wanted` images in each window's length."""
        self.length.mul_(kept)
        is_short = self.length + count <= wanted.clamp(max=self.longest)
        credit = self.credit + count * torch.where(is_short, 1.0, wanted / window.clamp(min=wanted))
        due = credit >= count.clamp(min=1) - 1e-3
        self.credit.copy_((credit - due * count.clamp(min=1)).clamp(min=self.credit.clamp(max=0)))
        return due


class Arrival(NamedTuple):
    """What the window made of a batch."""

    weights: Tensor
    """How far each image counts, from 0 to 1."""
    foreign: Tensor
    """Whether each image is unlike those in the window."""
    rate: Tensor
    """The batch's share of the window."""
    kept: Tensor
    """The share of earlier evidence that still holds."""


class Window(Pool):
    """Grows by each batch, and shrinks when the latest images differ from the pooled ones.

    It watches a description of the raw input, so nothing that the adapter does feeds back into it.
    """

    stored = Stored("mean", "var", "var_count", "previous", "surprise", "surprise_chance", "foreign_run")

    def __init__(self, width: int, shapes: Shapes, longest: int) -> None:
        super().__init__(shapes, longest)
        self.mean = nn.Buffer(shapes.zeros(width))
        self.var = nn.Buffer(shapes.zeros(width) + 1)
        self.var_count = nn.Buffer(shapes.zeros() + 2)
        self.previous = nn.Buffer(shapes.zeros(1, width))
        self.surprise = nn.Buffer(shapes.zeros(width))
        self.surprise_chance = nn.Buffer(shapes.zeros())
        self.foreign_run = nn.Buffer(shapes.zeros())

    def advance(self, descriptions: Tensor, novelty: Tensor, usable: Tensor) -> Arrival:
        """Take in a batch. Each `usable` image counts as far as it is new."""
        limit = CONSTANTS.outlier
        deviations = ((descriptions - self.mean) * (self.var + 1e-4).rsqrt()).clamp(-limit, limit) * self.length.sign()
        foreign = (deviations.square().mean(1) > CONSTANTS.foreign) & usable
        # The foreign images after which no familiar one came.
        familiar = (usable & ~foreign).to(novelty.dtype)
        latest = foreign & (familiar.cumsum(0) == familiar.sum())
        run = self.foreign_run * (familiar.sum() == 0) + latest.sum()
        restart = run >= CONSTANTS.foreign_in_a_row
        self.foreign_run.copy_(run * ~restart)
        # A scene that returns is no repeat, once all that it had shown has expired.
        first = latest & (latest.to(novelty.dtype).cumsum(0) == 1)
        weights = torch.where(restart, (novelty * latest).maximum(first.to(novelty.dtype)), novelty * familiar)

        count = weights.sum().clamp(min=1e-6)
        shares, before = weights / count, self.length.clamp(min=1e-6)
        self._shrink_at_change(shares @ deviations, count)
        for evidence in (self.length, self.surprise):
            evidence.mul_(~restart)
        kept = self.length / before
        rate = self.add(count)
        self.mean.lerp_(shares @ descriptions, rate)
        self._measure_spread(descriptions, shares, count, restart)
        return Arrival(weights, (foreign & ~restart) | (restart & usable & ~latest), rate, kept)

    def _shrink_at_change(self, deviation: Tensor, count: Tensor) -> None:
        rate = -(-count / CONSTANTS.recent_images).expm1()
        self.surprise.lerp_(deviation, rate)
        self.surprise_chance.mul_((1 - rate) ** 2).add_(rate**2 / count)
        expected = CONSTANTS.chance_margin * (self.surprise_chance + self.chance) + CONSTANTS.tolerated_change
        excess = (self.surprise.square().mean() - expected).clamp(min=1e-3)
        kept = self.length.minimum(excess.square().reciprocal())
        # The change has been acted on, and should not cut the new pool again.
        self.surprise.mul_((kept / self.length.clamp(min=1)) ** 0.25)
        self.length.copy_(kept)

    def _measure_spread(self, descriptions: Tensor, shares: Tensor, count: Tensor, restart: Tensor) -> None:
        """Differences of neighbours give the spread within a domain, whatever the domain does."""
        steps = (descriptions - torch.cat([self.previous, descriptions])[:-1]).square() / 2
        self.var.copy_(torch.where(restart, self.var.clamp(min=1), self.var))
        earlier = self.var_count.minimum(self.length + CONSTANTS.recent_images).clamp(max=200)
        self.var_count.copy_(torch.where(restart, 2, earlier) + count)
        self.var.lerp_(shares @ steps.minimum(CONSTANTS.outlier**2 * self.var + 1e-2), count / self.var_count)
        self.previous.copy_(descriptions[-1:])
