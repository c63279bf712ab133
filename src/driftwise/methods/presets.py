"""Published settings as data: the AR-TTA paper's columns (its Appendix A.2), for batches of 10."""

from collections.abc import Sequence
from typing import Any

BENCHMARKS = ("cifar10c", "imagenetc", "cifar101", "cladc", "shiftc")
LOW, MIDDLE, HIGH = 3.125e-5, 2.5e-4, 1e-3


def by_benchmark(**settings: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """One preset a benchmark, from each setting's values in the order of `BENCHMARKS`."""
    return {name: {key: row[column] for key, row in settings.items()} for column, name in enumerate(BENCHMARKS)}


LARGE_IMAGES: dict[str, Any] = {"optimizer": "sgd", "lr": 2.5e-4, "nesterov": True}
"""Döbler's optimizer for the newer methods on ImageNet-C (batches of 64) and DomainNet-126 (128)."""
DOBLER = {"imagenetc": LARGE_IMAGES, "domainnet": LARGE_IMAGES}
