"""What an assessment finds. Accuracies are in %, and gains in points."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Literal

from driftwise.deploy.assess.exact_interval import net_wins_interval
from driftwise.deploy.assess.labelled_accuracy import Stratum, accuracy
from driftwise.errors import DriftwiseError

Verdict = Literal["adapt", "leave", "unsure"]
Interval = tuple[float, float]

LEVEL = 0.9
"""Of every interval."""
WORTHWHILE = 1.0
"""A gain or a loss of fewer points than this does not count."""
MUCH_LOST = 15.0
"""Points below the accuracy at the source."""
_FEWEST_AGREEING = 10
"""With fewer labels of images on which the models agree, the estimate of the accuracy is better than they are."""


@dataclass(frozen=True, kw_only=True)
class Part:
    """A stretch of the stream, or a subfolder."""

    name: str
    images: int
    disagreement: float
    frozen_accuracy: float | None
    adapted_accuracy: float | None


@dataclass(frozen=True, kw_only=True)
class Example:
    """An image to show, or to label. A classifier's answers are class numbers."""

    position: int
    """In the data, from 0."""
    item: str
    frozen: int | None
    adapted: int | None

    @property
    def differs(self) -> bool:
        """Whether the two models disagree on it."""
        return self.frozen is None or self.frozen != self.adapted


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """Whether adapting helps. What cannot be estimated, such as a detector's accuracy, is None."""

    verdict: Verdict
    source_accuracy: float | None = None
    """The frozen model's on the source images, if they have labels."""
    frozen_accuracy: float | None = None
    frozen_interval: Interval | None = None
    adapted_accuracy: float | None = None
    adapted_interval: Interval | None = None
    gain: float | None = None
    gain_interval: Interval | None = None
    disagreement: float
    """The % of images, pixels or objects on which the two models differ."""
    reasons: tuple[str, ...] = ()
    """Why the verdict is unsure, or an interval wider than usual."""
    labelled: int = 0
    """The number of labels that `gain` is measured on; 0 if it is estimated without any."""
    accuracy_is_measured: bool = False
    """Whether the two accuracies are measured on those labels too."""
    images: int
    left_out: int = 0
    """Further images, which could not be read or had NaN or infinite values."""
    method: str
    task: str
    classes: int
    examples: tuple[Example, ...] = field(default=(), repr=False)
    """For a classifier, random samples of disagreements and of the rest. Otherwise the largest disagreements."""
    over_time: tuple[Part, ...] = field(default=(), repr=False)
    by_folder: tuple[Part, ...] = field(default=(), repr=False)

    @property
    def to_label(self) -> list[int]:
        """The positions in the data of the images whose labels would tell most. Label them in this order."""
        return [example.position for example in self.examples if example.frozen is not None]

    def with_labels(self, labels: Mapping[int, int | None]) -> "Assessment":
        """The assessment with gain and accuracy measured on the true classes of `to_label`, or of its first few.

        `labels` maps a position to its class number, or to None for an image of none of the classes.
        """
        sample = self._labelled_sample(labels)
        differing, agreeing = ([each for each in sample if each.differs == kind] for kind in (True, False))

        def stratum(examples: list[Example], share: float, side: str) -> Stratum:
            answers = [
                bool(labels[each.position] == getattr(each, side)) for each in examples if each.position in labels
            ]
            return Stratum(share, sum(answers), len(answers), len(examples) - len(answers))

        frozen, adapted = (stratum(differing, self.disagreement, side) for side in ("frozen", "adapted"))
        net, skipped, total = adapted.right - frozen.right, frozen.skipped, round(self.disagreement * self.images / 100)
        least, most = net_wins_interval(total, len(differing), net - skipped, net + skipped, LEVEL)
        low, high = 100 * least / self.images, 100 * most / self.images
        gain = min(max(self.disagreement * net / max(frozen.labelled, 1), low), high)
        verdict, reasons = verdict_for(gain, (low, high)), []
        if unlabelled := len(sample) - len(labels):
            reasons.append(f"{unlabelled} of the first {len(sample)} images have no label, which widens the intervals.")
        if verdict == "unsure":
            reasons.append("The labels leave both a loss and a gain possible. More labels would narrow the interval.")
        measured = replace(
            self, verdict=verdict, gain=gain, gain_interval=(low, high), reasons=tuple(reasons), labelled=len(labels)
        )
        if (both := stratum(agreeing, 100 - self.disagreement, "frozen")).labelled < _FEWEST_AGREEING:
            return measured._with_accuracies_apart_by(gain)
        (frozen_accuracy, frozen_interval), (adapted_accuracy, adapted_interval) = (
            accuracy([both, own], LEVEL) for own in (frozen, adapted)
        )
        return replace(
            measured,
            frozen_accuracy=frozen_accuracy,
            frozen_interval=frozen_interval,
            adapted_accuracy=adapted_accuracy,
            adapted_interval=adapted_interval,
            accuracy_is_measured=True,
        )

    def _labelled_sample(self, labels: Mapping[int, int | None]) -> tuple[Example, ...]:
        """The examples up to the last that has a label."""
        asked = self.to_label
        if not labels or not isinstance(labels, Mapping):
            raise DriftwiseError("There are no labels. Pass {position: class number} for the positions in to_label.")
        for position, label in labels.items():
            if position not in asked:
                raise DriftwiseError(f"Image {position!r} is not among those to label. Use the positions in to_label.")
            number = label.item() if label is not None and hasattr(label, "item") else label
            if number is not None and not (isinstance(number, Integral) and 0 <= int(number) < self.classes):
                raise DriftwiseError(
                    f"The label of image {position} cannot be {label!r}. Give a class number from 0 to "
                    f"{self.classes - 1}, or None."
                )
        return self.examples[: 1 + max(map(asked.index, labels))]

    def _with_accuracies_apart_by(self, gain: float) -> "Assessment":
        """The labels say how far apart the two are, and nothing about the images on which they agree."""
        frozen, adapted = self.frozen_accuracy, self.adapted_accuracy
        if frozen is None or adapted is None or self.frozen_interval is None or self.adapted_interval is None:
            return self
        middle = min(max((frozen + adapted) / 2, abs(gain) / 2), 100 - abs(gain) / 2)
        return replace(
            self,
            frozen_accuracy=middle - gain / 2,
            frozen_interval=_moved(self.frozen_interval, middle - gain / 2 - frozen),
            adapted_accuracy=middle + gain / 2,
            adapted_interval=_moved(self.adapted_interval, middle + gain / 2 - adapted),
        )

    def __str__(self) -> str:
        return " ".join([self.headline, *self.findings, *self.reasons])

    @property
    def headline(self) -> str:
        """The verdict in a sentence, unless much is lost whatever it is. Then that comes first."""
        best = max(self.frozen_accuracy or 0, self.adapted_accuracy or 0)
        if self.source_accuracy is None or not best or self.source_accuracy - best < MUCH_LOST:
            return self._verdict_sentence
        loss = (
            f"Label images from here and teach or retrain the model: it has fallen from {self.source_accuracy:.0f}% to "
            f"about {best:.0f}%, and adapting does not bring that back."
        )
        return f"{loss} {self._verdict_sentence}".replace("Leave the model as it is", "Until then, leave it as it is")

    @property
    def _verdict_sentence(self) -> str:
        if self.verdict == "unsure":
            return f"Unsure: these {'labels' if self.labelled else 'images'} do not show whether adapting helps."
        if self.verdict == "adapt":
            amount = "improves the answers" if self.gain is None else f"gains about {_points(self.gain)}"
            return f"Adapt: {self.method} {amount} on these images."
        if self.gain is not None and self.gain < -WORTHWHILE:
            return f"Leave the model as it is: {self.method} loses about {_points(-self.gain)} on these images."
        return f"Leave the model as it is: {self.method} has next to nothing to gain on these images."

    @property
    def findings(self) -> list[str]:
        """The figures, in sentences."""
        units = {"segmentation": "pixels in", "detection": "objects in", "multilabel": "answers for"}
        of_what = f"{units.get(self.task, '')} {self.images:,} images".strip()
        found = [f"The frozen and the adapted model disagree on {self.disagreement:.1f}% of the {of_what}."]
        if self.frozen_interval and self.adapted_interval:
            frozen, adapted = (
                "{:.0f} to {:.0f}".format(*ends) for ends in (self.frozen_interval, self.adapted_interval)
            )
            found.append(
                f"{'Measured' if self.accuracy_is_measured else 'Estimated'} accuracy is {self.frozen_accuracy:.0f}% "
                f"frozen ({frozen}) and {self.adapted_accuracy:.0f}% adapted ({adapted})."
            )
        if self.source_accuracy is not None:
            found.append(f"On the source images it is {self.source_accuracy:.0f}%.")
        if self.gain_interval and self.disagreement:
            basis = f"Measured on {self.labelled} labels, the" if self.labelled else "The"
            low, high = (f"{bound:+z.1f}".replace("-", "−") for bound in self.gain_interval)
            found.append(f"{basis} gain is {low if low == high else f'between {low} and {high}'} points.")
        return found


def verdict_for(gain: float | None, interval: Interval) -> Verdict:
    """Adapt if a gain is likely and no loss is plausible, and leave if no gain is."""
    low, high = interval
    if high <= WORTHWHILE:
        return "leave"
    return "adapt" if gain is not None and gain > WORTHWHILE and low >= 0 else "unsure"


def _moved(interval: Interval, by: float) -> Interval:
    return max(interval[0] + by, 0), min(interval[1] + by, 100)


def _points(gain: float) -> str:
    return f"{gain:.{int(gain < 3)}f} points"
