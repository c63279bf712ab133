"""An adapter's own random numbers."""

import hashlib
import math

import torch
from torch import Tensor, nn

from driftwise.core.state import Stored

_LOW_32_BITS = 0xFFFFFFFF


def _scramble(bits: Tensor) -> Tensor:
    # The multiplier has 27 bits, so the product never overflows int64.
    return (((bits >> 16) ^ bits) * 0x45D9F3B) & _LOW_32_BITS


class Random(nn.Module):
    """Draws made by hashing a counter, in tensor operations alone.

    Unlike a torch.Generator it is ordinary state: it gives the same draws on every device, it is saved and reset like
    any buffer, and a captured step draws afresh on each replay. Subclass it to supply recorded draws.
    """

    stored = Stored("key", "calls")

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.seed = seed
        digest = hashlib.sha256(str(seed).encode()).digest()
        self.key = nn.Buffer(torch.tensor([int.from_bytes(digest[:4]), int.from_bytes(digest[4:8])]))
        self.calls = nn.Buffer(torch.tensor(0))

    def _bits(self, *shape: int) -> Tensor:
        self.calls.add_(1)
        key = _scramble(_scramble(_scramble((self.key + self.calls) & _LOW_32_BITS)))
        position = torch.arange(math.prod(shape), device=key.device).view(shape)
        bits = _scramble(_scramble(_scramble(position ^ key[0]) ^ key[1]))
        return (bits >> 16) ^ bits

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        """Float32 draws strictly between `low` and `high`."""
        unit = ((self._bits(*shape) >> 9).float() + 0.5) / 2**23
        return low + (high - low) * unit

    def normal(self, *shape: int) -> Tensor:
        return math.sqrt(2) * self.uniform(*shape, low=-1.0).erfinv()

    def chance(self, probability: float, *shape: int) -> Tensor:
        """A mask in which each element is true with the given probability."""
        return self._bits(*shape) < round(probability * 2**32)

    def indices(self, count: int, below: int) -> Tensor:
        """Draws from 0 to `below` − 1, with replacement."""
        return self._bits(count) % below

    def pick(self, values: Tensor) -> Tensor:
        """One of `values`, as a scalar."""
        return values[self._bits(1) % len(values)].squeeze(0)

    def permutation(self, *shape: int) -> Tensor:
        """Independent permutations along the last dimension."""
        return self._bits(*shape).argsort(dim=-1, stable=True)
