"""Accuracy from labels on two samples: of the images on which the two models agree, and of the others."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple


class Stratum(NamedTuple):
    share: float
    """Of all images, in %."""
    right: int
    labelled: int
    skipped: int
    """Images of the sample that were passed over. They may be the hard ones, so each could have gone either way."""


def accuracy(strata: Sequence[Stratum], level: float) -> tuple[float, tuple[float, float]]:
    """In %, with an interval that joins each stratum's Wilson interval (Zou and Donner's MOVER)."""
    z, estimate, below, above = NormalDist().inv_cdf((1 + level) / 2), 0.0, 0.0, 0.0
    for share, right, labelled, skipped in strata:
        rate, drawn = right / labelled if labelled else 0.5, labelled + skipped
        estimate += share * rate
        below += (share * (rate - _wilson_bound(right, drawn, -z))) ** 2
        above += (share * (_wilson_bound(right + skipped, drawn, z) - rate)) ** 2
    return estimate, (max(estimate - math.sqrt(below), 0), min(estimate + math.sqrt(above), 100))


def _wilson_bound(right: int, drawn: int, z: float) -> float:
    return (right + z * z / 2 + z * math.sqrt(right * (drawn - right) / max(drawn, 1) + z * z / 4)) / (drawn + z * z)
