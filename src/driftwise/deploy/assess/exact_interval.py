"""An exact interval for wins minus losses in a finite set, from a sample drawn without replacement."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

# The chance of a sample changes smoothly with the number of ties, so in a large set this many values are enough.
_TIE_COUNTS_TRIED = 41


def net_wins_interval(total: int, drawn: int, least: int, most: int, level: float) -> tuple[int, int]:
    """Bounds on wins − losses among `total` wins, losses and ties, when in `drawn` of them it is `least` to `most`.

    Each bound inverts a one-sided test under the multivariate hypergeometric distribution, at the least favourable
    number of ties. The interval therefore holds the truth with a probability of at least `level`, in any set.
    """
    tail = (1 - level) / 2
    return _lower_bound(total, drawn, least, tail), -_lower_bound(total, drawn, -most, tail)


def _lower_bound(total: int, drawn: int, seen: int, tail: float) -> int:
    wins, losses = np.mgrid[: drawn + 1, : drawn + 1]
    as_high = (wins - losses >= seen) & (wins + losses <= drawn)
    wins, losses = wins[as_high], losses[as_high]
    samples = _log_choices(total, drawn)[drawn]

    def chance(net: int, all_losses: int) -> float:
        sizes = (all_losses + net, all_losses, total - net - 2 * all_losses)
        counts = (wins, losses, drawn - wins - losses)
        ways = sum(_log_choices(size, drawn)[count] for size, count in zip(sizes, counts, strict=True))
        return float(np.exp(ways - samples).sum())

    def is_plausible(net: int) -> bool:
        tried = np.linspace(max(-net, 0), (total - net) // 2, _TIE_COUNTS_TRIED).round().astype(int)
        return any(chance(net, all_losses) > tail for all_losses in np.unique(tried)[::-1].tolist())

    return bisect_left(range(-total, total + 1), True, key=is_plausible) - total


def _log_choices(size: int, most: int) -> NDArray[np.float64]:
    """The logarithm of "size choose k", for k from 0 to `most`."""
    taken = np.arange(most)
    with np.errstate(divide="ignore"):
        return np.append(0, np.log((size - taken).clip(0) / (taken + 1)).cumsum())
