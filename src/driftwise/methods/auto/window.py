"""How far back to pool: as long as the input has looked the same."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.model.probing import Shapes
from driftwise.methods.auto.evidence import CHANCE_MARGIN

_LONGEST = 1000
_RECENT = 16
# In squared standard deviations of one image: about what a change of class does to the description.
_TOLERATED = 0.1
_OUTLIER = 5.0
_SLICES = 16


def describe_any(x: Tensor) -> Tensor:
    """A description of input that is no picture: the level and the power of each of a few slices."""
    flat = x.flatten(1)[:, None]
    level, power = (F.adaptive_avg_pool1d(values, _SLICES)[:, 0] for values in (flat, flat.square()))
    return torch.cat([level, power.sqrt()], 1)


class Window(nn.Module):
    """Grows by each batch, and shrinks when the latest images differ from the pooled ones.

    It watches a description of the raw input, so nothing that the adapter does feeds back into it.
    """

    def __init__(self, width: int, shapes: Shapes) -> None:
        super().__init__()
        self.length = nn.Buffer(shapes.zeros())
        self.chance = nn.Buffer(shapes.zeros())
        self.mean = nn.Buffer(shapes.zeros(width))
        self.var = nn.Buffer(shapes.zeros(width) + 1)
        self.var_count = nn.Buffer(shapes.zeros() + 2)
        self.previous = nn.Buffer(shapes.zeros(1, width))
        self.surprise = nn.Buffer(shapes.zeros(width))
        self.surprise_chance = nn.Buffer(shapes.zeros())

    def advance(self, descriptions: Tensor, novelty: Tensor) -> Tensor:
        """Take in a batch, each image counting as far as it is new, and return the batch's share of the pool."""
        count = novelty.sum().clamp(min=1e-6)
        shares = novelty / count
        self._shrink_at_change(descriptions, shares, count)
        self.length.add_(count).clamp_(max=max(_LONGEST, len(descriptions)))
        # Later images weigh more, since deep layers saw the first ones before earlier layers had settled.
        rate = 2 * count / (self.length + count)
        self.chance.copy_((1 - rate).square() * self.chance + rate.square() / count)
        self.mean.lerp_(shares @ descriptions, rate)
        # Differences of neighbours give the spread within a domain, whatever the domain does.
        steps = descriptions.diff(dim=0, prepend=self.previous).square() / 2
        self.var_count.copy_(self.var_count.minimum(self.length + _RECENT).clamp(max=200) + count)
        self.var.lerp_(shares @ steps.minimum(_OUTLIER**2 * self.var + 1e-2), count / self.var_count)
        self.previous.copy_(descriptions[-1:])
        return rate

    def _shrink_at_change(self, descriptions: Tensor, shares: Tensor, count: Tensor) -> None:
        deviations = ((descriptions - self.mean) * (self.var + 1e-4).rsqrt()).clamp(-_OUTLIER, _OUTLIER)
        rate = -(-count / _RECENT).expm1()
        self.surprise.lerp_(shares @ deviations * self.length.sign(), rate)
        self.surprise_chance.mul_((1 - rate) ** 2).add_(rate**2 / count)
        expected = CHANCE_MARGIN * (self.surprise_chance + self.chance) + _TOLERATED
        excess = (self.surprise.square().mean() - expected).clamp(min=1e-3)
        kept = self.length.minimum(excess.square().reciprocal())
        # The change has been acted on, and should not cut the new pool again.
        self.surprise.mul_((kept / self.length.clamp(min=1)) ** 0.25)
        self.length.copy_(kept)
