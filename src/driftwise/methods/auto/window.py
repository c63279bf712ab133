"""How far back to pool: as long as the input has looked the same."""

import torch
from torch import Tensor, nn

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored

LONGEST_WINDOW, LONGEST_DENSE_WINDOW = 1000, 100
"""Images. Past this the sampling error is negligible, and slow drift would be followed late."""
RECENT_IMAGES = 16
"""What is compared with the window to find a change: the fewest that average out single images."""
CHANCE_MARGIN = 2.0
"""How many times its expected size a sampling error may be before it counts as a shift."""
_TOLERATED_CHANGE = 0.1
"""In squared standard deviations of one image. A change of class moves the description about this far."""
_OUTLIER = 5.0
"""Standard deviations at which one descriptor is clipped, so that it cannot signal a change alone."""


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
        self.chance.copy_((1 - rate).square() * self.chance + rate.square() / count)
        return rate


class Window(Pool):
    """Grows by each block, and shrinks when the latest images differ from the pooled ones.

    It watches a description of the raw input, so nothing that the adapter does feeds back into it.
    """

    stored = Stored("mean", "var", "var_count", "surprise", "surprise_chance")

    def __init__(self, width: int, shapes: Shapes, dense: bool) -> None:
        super().__init__(shapes, LONGEST_DENSE_WINDOW if dense else LONGEST_WINDOW)
        self.mean = nn.Buffer(shapes.zeros(width))
        self.var = nn.Buffer(shapes.zeros(width) + 1)
        self.var_count = nn.Buffer(shapes.zeros() + 2)
        self.surprise = nn.Buffer(shapes.zeros(width))
        self.surprise_chance = nn.Buffer(shapes.zeros())

    def deviations(self, descriptions: Tensor) -> Tensor:
        """In standard deviations of one image. They are 0 while the window is empty."""
        return ((descriptions - self.mean) * (self.var + 1e-4).rsqrt()).clamp(-_OUTLIER, _OUTLIER) * self.length.sign()

    def advance(self, descriptions: Tensor, weights: Tensor, restart: Tensor) -> tuple[Tensor, Tensor]:
        """Take in a block. Returns its share of the window, and the share of earlier evidence that still holds."""
        count = weights.sum().clamp(min=1e-6)
        shares, before = weights / count, self.length.clamp(min=1e-6)
        self._shrink_at_change(shares @ self.deviations(descriptions), count)
        for evidence in (self.length, self.surprise):
            evidence.mul_(~restart)
        kept = self.length / before
        rate = self.add(count)
        self.mean.lerp_(shares @ descriptions, rate)
        self._measure_spread(descriptions, shares, count, restart)
        return rate, kept

    def _shrink_at_change(self, deviation: Tensor, count: Tensor) -> None:
        rate = -(-count / RECENT_IMAGES).expm1()
        self.surprise.lerp_(deviation, rate)
        self.surprise_chance.mul_((1 - rate) ** 2).add_(rate**2 / count)
        expected = CHANCE_MARGIN * (self.surprise_chance + self.chance) + _TOLERATED_CHANGE
        excess = (self.surprise.square().mean() - expected).clamp(min=1e-3)
        kept = self.length.minimum(excess.square().reciprocal())
        # The change has been acted on, and should not cut the new pool again.
        self.surprise.mul_((kept / self.length.clamp(min=1)).sqrt().sqrt())
        self.length.copy_(kept)

    def _measure_spread(self, descriptions: Tensor, shares: Tensor, count: Tensor, restart: Tensor) -> None:
        """Differences of neighbours give the spread within a domain, whatever the domain does."""
        steps = descriptions.diff(dim=0).square() / 2
        self.var.copy_(torch.where(restart, self.var.clamp(min=1), self.var))
        earlier = self.var_count.minimum(self.length + RECENT_IMAGES).clamp(max=200)
        self.var_count.copy_(torch.where(restart, 2, earlier) + count)
        self.var.lerp_(shares[1:] @ steps.minimum(_OUTLIER**2 * self.var + 1e-2), count / self.var_count)
