"""Metrics, added up piece by piece so that a stream of any length fits in memory. All are in percent or points."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftwise.errors import DriftwiseError
from driftwise.evaluation.box_metrics import BoxTally
from driftwise.evaluation.pixel_metrics import PixelTally

CALIBRATION_BINS = 15
DENSE_TALLIES: dict[str, type[PixelTally | BoxTally]] = {"segmentation": PixelTally, "detection": BoxTally}
"""Their `accuracy` is the task's own metric: mIoU or mAP."""


@dataclass
class Tally:
    """The counts behind the metrics of a set of predictions."""

    metric: ClassVar[str] = "accuracy"

    seen: Counter[int] = field(default_factory=Counter)
    """Images of each class."""
    right: Counter[int] = field(default_factory=Counter)
    overconfidence: NDArray[np.float64] = field(default_factory=lambda: np.zeros(CALIBRATION_BINS))
    """For each band of confidence, the sum of the confidences less the number of right answers."""

    def add(self, labels: ArrayLike, predictions: ArrayLike, confidences: ArrayLike) -> "Tally":
        labels, confidences = np.asarray(labels), np.nan_to_num(np.asarray(confidences, dtype=np.float64))
        correct = labels == np.asarray(predictions)
        self.seen.update(labels.tolist())
        self.right.update(labels[correct].tolist())
        bands = np.clip(np.ceil(confidences * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)
        self.overconfidence += np.bincount(bands, confidences - correct, CALIBRATION_BINS)
        return self

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.seen + other.seen, self.right + other.right, self.overconfidence + other.overconfidence)

    @property
    def images(self) -> int:
        return self.seen.total()

    @property
    def accuracy(self) -> float:
        return 100 * self.right.total() / self.images

    @property
    def mean_class_accuracy(self) -> float:
        """The mean recall of the classes that are present."""
        return 100 * statistics.fmean(self.right[label] / count for label, count in self.seen.items())

    @property
    def calibration_error(self) -> float:
        """The expected calibration error of the top answer, over bands of equal width."""
        return 100 * float(np.abs(self.overconfidence).sum()) / self.images


class Column(NamedTuple):
    """A domain in one epoch. Epochs count from 1; the probe before any adaptation has epoch 0."""

    domain: str
    epoch: int = 1
    probe: bool = False


@dataclass(frozen=True)
class Scores:
    """The metrics of one run. Probes count only in `column_mean` and `forget_rate`."""

    columns: dict[Column, Any]
    """In stream order. Each is a `Tally`, or one of the `DENSE_TALLIES`."""
    night: tuple[str, ...] = ()

    @cached_property
    def domains(self) -> dict[str, Any]:
        """The target domains in stream order, each pooled over laps and epochs."""
        pooled: dict[str, Any] = {}
        for column, tally in self.columns.items():
            if not column.probe:
                pooled[column.domain] = pooled.get(column.domain, type(tally)()) + tally
        return pooled

    def pooled(self, domains: Collection[str] | None = None, epoch: int | None = None) -> Any:
        """The target images of these domains and this epoch; by default, of all."""
        chosen = (
            tally
            for column, tally in self.columns.items()
            if not column.probe and (domains is None or column.domain in domains) and epoch in (None, column.epoch)
        )
        return sum(chosen, type(next(iter(self.columns.values()), Tally()))())

    @cached_property
    def accuracy(self) -> float:
        """Pooled over all target images: AR-TTA's "Mean"."""
        return self.pooled().accuracy

    @property
    def amca(self) -> float:
        """Average mean class accuracy: each class counts alike in its domain, and each domain alike."""
        if self.dense:
            raise DriftwiseError("AMCA is a metric of classifiers. Use accuracy, which here is mIoU or mAP.")
        return statistics.fmean(tally.mean_class_accuracy for tally in self.domains.values())

    @property
    def dense(self) -> bool:
        return not all(isinstance(tally, Tally) for tally in self.columns.values())

    @property
    def calibration_error(self) -> float:
        return self.pooled().calibration_error

    @property
    def column_mean(self) -> float:
        """The unweighted mean of all columns, probes included: Kerssies' "Mean"."""
        return statistics.fmean(tally.accuracy for tally in self.columns.values())

    @property
    def probe_accuracies(self) -> list[float]:
        """Accuracy on the source probe before adapting, and after each epoch."""
        return [tally.accuracy for column, tally in self.columns.items() if column.probe]

    @property
    def forget_rate(self) -> float | None:
        """The first probe's accuracy less the last one's, or None for a protocol without probes."""
        probes = self.probe_accuracies
        return probes[0] - probes[-1] if probes else None

    def day_and_night(self, night: Collection[str] = ()) -> tuple[float, float] | None:
        """Pooled accuracy outside and inside the `night` domains, or None unless there are both kinds."""
        domains = set(self.domains)
        dark = domains & set(night or self.night)
        return (self.pooled(domains - dark).accuracy, self.pooled(dark).accuracy) if dark and dark != domains else None


class Spread(NamedTuple):
    """A figure over seeds. The deviation is the sample's, and None for one seed."""

    mean: float
    deviation: float | None = None

    def __format__(self, spec: str) -> str:
        spec = spec or ".1f"
        rest = "" if self.deviation is None else f" ± {self.deviation:{spec.lstrip('+')}}"
        return f"{self.mean:{spec}}{rest}"


def spread(values: Iterable[float]) -> Spread:
    listed = list(values)
    return Spread(statistics.fmean(listed), statistics.stdev(listed) if len(listed) > 1 else None)


def paired_error(ours: NDArray[np.bool_], theirs: NDArray[np.bool_]) -> float:
    """The standard error, in points, of the difference in accuracy between two sets of answers to the same images."""
    wins, losses, count = np.count_nonzero(ours & ~theirs), np.count_nonzero(theirs & ~ours), len(ours)
    return 100 * math.sqrt(wins + losses - (wins - losses) ** 2 / count) / count


def jackknife_error(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """The standard error of the difference in a metric, from two methods' tallies of the same groups of images."""
    if (count := len(ours)) < 2:
        return 100.0

    def without(tallies: Sequence[Any], left_out: int) -> float:
        first, *rest = (tally for number, tally in enumerate(tallies) if number != left_out)
        return sum(rest, first).accuracy

    differences = [without(ours, number) - without(theirs, number) for number in range(count)]
    return math.sqrt((count - 1) * statistics.pvariance(differences))


def windowed(sums: ArrayLike, counts: ArrayLike, window: int) -> NDArray[np.float64]:
    """At each position, the ratio of the latest `window` sums to the latest `window` counts (fewer at the start)."""
    totals = np.array([sums, counts], dtype=np.float64).cumsum(1)
    totals[:, window:] -= totals[:, :-window].copy()
    return totals[0] / totals[1]
