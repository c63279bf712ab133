"""From each image's numbers to the estimates, their intervals and the verdict. docs/assess.md has the reasoning."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftwise.deploy.assess.calibration import SourceFacts
from driftwise.deploy.assess.comparison import Comparison, Rows
from driftwise.deploy.assess.result import LEVEL, WORTHWHILE, Assessment, Interval, Part, verdict_for
from driftwise.errors import DriftwiseError

_Z = NormalDist().inv_cdf((1 + LEVEL) / 2)
_FEWEST_IMAGES, _FEWEST_DENSE_IMAGES = 100, 10
_FEWEST_SOURCE_IMAGES, _FEWEST_MISTAKES = 50, 20
_MEMORISED_FROM = 0.99
_UNFIT_SOURCE_BELOW = 0.5
_ONE_FAINT_OBJECT = math.log1p(0.25)
"""A detector's score for an image with one box at 50%."""
_ONE_ANSWER_FROM = 0.75
_MOST_POINTS, _MOST_FOLDERS = 60, 200

# These were set on the development streams of benchmarks/assess.py.
_STEEPNESS = 1.9
"""How fast the disagreements go to the model that leads, as its lead grows."""
_COLLAPSE_LEAD = 0.6
"""Added to the lead for each point by which the frozen model's answers are more alike than the adapted one's."""
_LESS_ALIKE = (65, 85)
"""The percentages of images made less like the source, between which a lead stops counting. Such a correction can
inflate every logit."""
_REVISION_GAIN, _FEW_REVISIONS = 0.5, 8.0
"""The net share of revised answers that are gains if there are many, and the share of images at which it is half that.
The scores rest on the source, and so cannot judge them."""
_SHARE_ERROR = 0.13
"""The standard error of the net share of disagreements that are gains, however many there are."""
ACCURACY_WIDTH, GAIN_WIDTH = 2.1, 1.3
"""What the intervals are widened by, so that they hold on a backbone that is new."""
_ERROR_AT_BEST, _ERROR_PER_MISTAKE = 1.5, 0.14
"""The estimator's standard error in points, and what each point of estimated error rate adds to it."""


class Accuracies(NamedTuple):
    frozen: float
    adapted: float


class Doubt(NamedTuple):
    reason: str
    widens: float = 1.0
    """The intervals of the accuracies, by this factor."""
    forbids: bool = False
    """Whether the scores cannot be trusted to tell which model is better."""
    as_low_as: float = 100.0
    """An accuracy that the intervals must reach down to."""


def conclude(comparison: Comparison, folders: Sequence[str] = ()) -> Assessment:
    """`folders` names each image's subfolder."""
    rows, task, calibration = comparison.rows, comparison.task, comparison.calibration
    if not len(rows):
        cause = "Every image is unreadable, or has NaN or infinite values" if comparison.left_out else "It is empty"
        raise DriftwiseError(f"The data has no image to assess. {cause}.")
    assert comparison.adapter.shapes is not None
    facts = calibration.facts if calibration else None
    result = judge(rows, facts, comparison.adapter.name, task.name, comparison.adapter.shapes.classes)
    stretches = np.array_split(np.arange(len(rows)), min(max(len(rows) // _fewest_images(task.name), 1), _MOST_POINTS))
    members: dict[str, list[int]] = {}
    for row, folder in enumerate(folders):
        members.setdefault(folder, []).append(row)
    if len(members) > _MOST_FOLDERS:
        rest = [members.pop(name) for name in list(members)[_MOST_FOLDERS - 1 :]]
        members[f"{len(rest):,} more subfolders"] = [row for own in rest for row in own]
    return replace(
        result,
        left_out=comparison.left_out,
        examples=tuple(kept.example for kept in comparison.kept),
        over_time=tuple(_part(f"{own[0] + 1}–{own[-1] + 1}", rows[own], facts) for own in stretches),
        by_folder=tuple(_part(name, rows[own], facts) for name, own in members.items() if len(members) > 1),
    )


def judge(rows: Rows, facts: SourceFacts | None, method: str, task: str, classes: int) -> Assessment:
    """Without `facts` there was no calibration, and so there are no accuracies."""
    share = _percent(rows.disagreement)
    result = Assessment(
        verdict="unsure", disagreement=share, images=len(rows), method=method, task=task, classes=classes
    )
    doubts = _doubts_of_data(rows, task)
    if task in ("segmentation", "detection", "multilabel"):
        result = _by_margin(result, rows, trusted=method == "auto" and task != "multilabel")
    elif facts is None:
        cause = "there are no source images" if method == "auto" else "they are calibrated for auto only"
        reason = f"There are no estimates of accuracy, since {cause}. A few labels can measure the gain."
        bound = (-share, share)
        result = replace(result, verdict=verdict_for(None, bound), gain_interval=bound, reasons=(reason,))
    else:
        doubts += _doubts_of_source(rows, facts, classes)
        result = _by_estimates(result, rows, facts, doubts)
    reasons = (*result.reasons, *(doubt.reason for doubt in doubts))
    return replace(
        result, verdict="unsure" if any(doubt.forbids for doubt in doubts) else result.verdict, reasons=reasons
    )


def _by_estimates(result: Assessment, rows: Rows, facts: SourceFacts, doubts: list[Doubt]) -> Assessment:
    frozen, adapted = accuracies(rows)
    share, best = result.disagreement, max(frozen, adapted)
    # Which model is right on one disagreement is a matter of chance too, and repeats of a picture count as one.
    independent = max(float(rows.novelty[rows.disagreement > 0].sum()), 1)
    error = GAIN_WIDTH * _Z * share * math.sqrt(_SHARE_ERROR**2 + 0.5 / independent)
    low, high = adapted - frozen - error, adapted - frozen + error
    interval = (-share, share) if any(each.forbids for each in doubts) else (max(low, -share), min(high, share))
    verdict, reasons = verdict_for(adapted - frozen, interval), []
    if verdict == "unsure" and not any(each.forbids for each in doubts):
        reasons.append("Neither model is clearly ahead where the two disagree. A few labels can settle it.")

    # The threshold is only as exact as the accuracy on the copies, and the shares only as exact as the stream is long.
    chance = 50 * math.sqrt(0.5 / min(facts.copies, 3 * facts.images) + 0.5 / max(float(rows.novelty.sum()), 1))
    widened = ACCURACY_WIDTH * math.prod(doubt.widens for doubt in doubts)

    def around(accuracy: float, behind: float) -> Interval:
        own = widened * (_ERROR_AT_BEST + _ERROR_PER_MISTAKE * (100 - best))
        reach = _Z * math.hypot(own, chance * 2 * math.sqrt(best * (100 - best)) / 100, 0.15 * behind)
        return max(min([accuracy - reach, *(doubt.as_low_as for doubt in doubts)]), 0), min(accuracy + reach, 100)

    return replace(
        result,
        verdict=verdict,
        source_accuracy=100 * facts.accuracy if facts.labelled else None,
        frozen_accuracy=frozen,
        frozen_interval=around(frozen, share * (frozen < adapted)),
        adapted_accuracy=adapted,
        adapted_interval=around(adapted, share * (adapted < frozen)),
        gain=adapted - frozen,
        gain_interval=interval,
        reasons=tuple(reasons),
    )


def accuracies(rows: Rows) -> Accuracies:
    """The model that leads keeps its own estimate, and the other's follows from where the two disagree.

    A model that a shift has broken stays sure of its answers, so its own estimate would be far too high.
    """
    frozen, adapted = _percent(rows.frozen), _percent(rows.adapted)
    lead, share = (_percent(each * (1 - rows.revised)) for each in (rows.adapted - rows.frozen, rows.disagreement))
    revised = _percent(rows.disagreement) - share
    gain = _REVISION_GAIN * revised**2 / (revised + _FEW_REVISIONS)
    if share:
        lead = min(lead, lead * float(np.interp(_percent(rows.less_alike), _LESS_ALIKE, (1, 0))))
        # A model that has collapsed into a few classes gets high scores for its wrong answers.
        lead += _COLLAPSE_LEAD * 100 * max(_chance_of_same(rows.frozen_class) - _chance_of_same(rows.adapted_class), 0)
        gain += share * (adapted if lead > 0 else frozen) / 100 * math.tanh(_STEEPNESS * lead / share)
    best = frozen if gain < 0 else adapted
    return Accuracies(max(best - max(gain, 0), 0), max(best + min(gain, 0), 0))


def _chance_of_same(answers: NDArray[np.float32]) -> float:
    """That two images, drawn at random, get the same answer."""
    return float(np.square(np.unique(answers, return_counts=True)[1] / len(answers)).sum())


def _by_margin(result: Assessment, rows: Rows, trusted: bool) -> Assessment:
    lead, error = _lead(rows)
    if result.disagreement <= WORTHWHILE:
        return replace(result, verdict="leave")
    if trusted and abs(lead) > _Z * error:
        reason = "The verdict rests on which model gives the clearer answers. `driftwise run` measures it, with labels."
        return replace(result, verdict="adapt" if lead > 0 else "leave", reasons=(reason,))
    cause = "Neither model gives clearly sharper answers" if trusted else "No score is known to rank these two models"
    return replace(result, reasons=(f"{cause}. Label some images, and use `driftwise run`.",))


def _lead(rows: Rows) -> tuple[float, float]:
    """The adapted model's, in points, with its standard error. Neighbours may be alike, so they count as one."""
    leads = 100 * (rows.adapted - rows.frozen).astype(float)
    means = [part.mean() for part in np.array_split(leads, max(len(leads) // 2, 1))]
    return float(leads.mean()), float(np.std(means, ddof=1) / math.sqrt(len(means))) if len(means) > 1 else math.inf


def _doubts_of_data(rows: Rows, task: str) -> list[Doubt]:
    doubts = []
    if len(rows) < (fewest := _fewest_images(task)):
        doubts.append(Doubt(f"{len(rows)} images are too few to judge by. Give at least {fewest}.", forbids=True))
    elif (distinct := float(rows.novelty.sum())) < fewest / 4:
        reason = f"The images are so alike that they count as about {distinct:.0f}. Give some of more scenes."
        doubts.append(Doubt(reason, forbids=True))
    if (unfamiliar := _percent(rows.unfamiliar)) > 50:
        reason = (
            f"{unfamiliar:.0f}% of the images are blank, plain noise, or unlike any that the estimates were "
            "calibrated on. Check the camera and the preprocessing."
        )
        doubts.append(Doubt(reason, widens=3, forbids=True))
    if task == "detection" and _percent(np.maximum(rows.frozen, rows.adapted) > _ONE_FAINT_OBJECT) < 5:
        reason = (
            "The detector finds next to nothing in these images, adapted or not. Unless they show no objects, check "
            "the preprocessing, or retrain it."
        )
        doubts.append(Doubt(reason, forbids=True))
    if comes_in_runs(rows):
        reason = (
            "The images come in runs of one class, which changes what adapting gains. If they have been sorted, and "
            "come in another order in the field, shuffle them."
        )
        doubts.append(Doubt(reason))
    return doubts


def comes_in_runs(rows: Rows) -> bool:
    answers = rows.adapted_class
    usual = (1 + _chance_of_same(answers)) / 2 + 1 / math.sqrt(len(rows))
    return len(rows) > 1 and (answers[1:] == answers[:-1]).mean() > usual


def _doubts_of_source(rows: Rows, facts: SourceFacts, classes: int) -> list[Doubt]:
    doubts = []
    if not facts.labelled:
        reason = "The source images have no labels, so the estimates take the model to be right on all of them."
        doubts.append(Doubt(reason, widens=1.5))
    elif facts.accuracy >= _MEMORISED_FROM:
        reason = (
            f"The model is right on {100 * facts.accuracy:.1f}% of the source images, so it may have memorised them. "
            "Source images that it was not trained on show better how much has been lost."
        )
        doubts.append(Doubt(reason))
    if facts.images < _FEWEST_SOURCE_IMAGES:
        reason = f"{facts.images} source images are too few to calibrate on. Give at least {_FEWEST_SOURCE_IMAGES}."
        doubts.append(Doubt(reason, widens=1.5, forbids=True))
    elif min(facts.mistakes, facts.copies - facts.mistakes) < _FEWEST_MISTAKES:
        reason = (
            f"The model is wrong on {facts.mistakes} of {facts.copies} corrupted source images, which leaves too "
            "little to calibrate on. Check that the source images and their labels belong to this model."
        )
        doubts.append(Doubt(reason, widens=2, forbids=True))
    if facts.labelled and facts.accuracy < _UNFIT_SOURCE_BELOW:
        reason = (
            f"The model is right on only {facts.accuracy:.0%} of the source images. Give images of the kind that it "
            "was trained on, not those from the field, and check their labels and the preprocessing."
        )
        doubts.append(Doubt(reason, widens=1.5, forbids=True))
    # Few images cannot hold every one of many classes, which the estimates allow for.
    unseen = _percent(~np.isin(rows.adapted_class, facts.classes))
    if 2 * len(facts.classes) <= min(classes, facts.images / 4) or (unseen > 10 and facts.images >= 10 * classes):
        reason = (
            f"The source images have {len(facts.classes)} of the model's {classes} classes, and {unseen:.0f}% of the "
            "answers are of another. Give source images of every class."
        )
        doubts.append(Doubt(reason, widens=2, forbids=True))
    commonest = np.unique(rows.adapted_class, return_counts=True)[1].max() / len(rows)
    if commonest > max(_ONE_ANSWER_FROM, (1 + facts.commonest) / 2):
        reason = (
            f"The model gives one class to {100 * commonest:.0f}% of the images. Unless most are of that class, the "
            "shift has broken it, and the estimates are far too high. Look at a few."
        )
        doubts.append(Doubt(reason, as_low_as=50 * facts.commonest))
    return doubts


def _fewest_images(task: str) -> int:
    return _FEWEST_DENSE_IMAGES if task in ("segmentation", "detection") else _FEWEST_IMAGES


def _part(name: str, rows: Rows, facts: SourceFacts | None) -> Part:
    frozen, adapted = accuracies(rows) if facts else (None, None)
    share = _percent(rows.disagreement)
    return Part(name=name, images=len(rows), disagreement=share, frozen_accuracy=frozen, adapted_accuracy=adapted)


def _percent(shares: NDArray[Any]) -> float:
    return 100 * float(shares.mean(dtype=np.float64))
