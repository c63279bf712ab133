"""Each method's figures over its seeds, set against the frozen model."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from driftwise.errors import DriftwiseError
from driftwise.evaluation.metrics import Spread, jackknife_error, paired_error, spread
from driftwise.runs.results import RunResult
from driftwise.runs.spec import FROZEN

LOSS = 0.5
"""A method hurts on a domain where it is more than this many points below the frozen model."""
CHECKS_FOLDER = "checks"
"""In a result folder, it holds further result folders: the same methods with another batch size or order."""


_GROUPS = 10


@dataclass(frozen=True)
class DomainSummary:
    accuracy: Spread
    gain: float


@dataclass(frozen=True, eq=False)
class MethodSummary:
    name: str
    pairs: list[tuple[RunResult, RunResult]]
    """For each seed, the method's run and the frozen model's."""

    @property
    def results(self) -> list[RunResult]:
        return [result for result, _ in self.pairs]

    @cached_property
    def accuracy(self) -> Spread:
        return spread(result.scores.accuracy for result in self.results)

    @cached_property
    def gain(self) -> Spread:
        return spread(ours.scores.accuracy - frozen.scores.accuracy for ours, frozen in self.pairs)

    @cached_property
    def margin(self) -> float:
        """About a 95% margin of the gain. Seeds, laps and epochs repeat the images, so they add none."""
        if self.results[0].dense:
            images = statistics.fmean(jackknife_error(*map(_groups, pair)) for pair in self.pairs)
        else:
            images = statistics.fmean(paired_error(ours.correct(), frozen.correct()) for ours, frozen in self.pairs)
            images *= math.sqrt(max(Counter(name for _, name in self.results[0].steps.borders).values()))
        return 1.96 * math.hypot(images, (self.gain.deviation or 0) / math.sqrt(len(self.pairs)))

    @property
    def verdict(self) -> Literal["better", "worse", "level"]:
        if abs(self.gain.mean) <= max(self.margin, 0.05):
            return "level"
        return "better" if self.gain.mean > 0 else "worse"

    @cached_property
    def domains(self) -> dict[str, DomainSummary]:
        seeds = [(ours.scores.domains, frozen.scores.domains) for ours, frozen in self.pairs]
        # A short mixed stream may miss a domain with one seed and not with another.
        present = {name: [pair for pair in seeds if name in pair[0]] for name in self.results[0].info["domains"]}
        return {
            name: DomainSummary(
                spread(ours[name].accuracy for ours, _ in pairs),
                statistics.fmean(ours[name].accuracy - frozen[name].accuracy for ours, frozen in pairs),
            )
            for name, pairs in present.items()
            if pairs
        }

    @property
    def losses(self) -> list[tuple[str, float]]:
        """The domains where the method hurts, worst first, with the gains there."""
        gains = ((name, domain.gain) for name, domain in self.domains.items())
        return sorted(((name, gain) for name, gain in gains if round(gain, 6) < -LOSS), key=lambda pair: pair[1])

    @property
    def measures(self) -> dict[str, Spread]:
        """The task's other metrics, by their titles."""
        seeds = [
            each.pooled().measures | {"Mean of domains": statistics.fmean(t.accuracy for t in each.domains.values())}
            if each.dense
            else {"AMCA": each.amca, "Calibration error": each.calibration_error}
            for each in (result.scores for result in self.results)
        ]
        return {title: spread(seed[title] for seed in seeds) for title in seeds[0] if title not in ("mIoU", "mAP")}

    @cached_property
    def by_class(self) -> dict[int, Spread]:
        """A dense task's IoU or average precision for each class."""
        seeds = [result.scores.pooled().by_class for result in self.results]
        return {label: spread(seed[label] for seed in seeds if label in seed) for label in seeds[0]}

    @property
    def column_mean(self) -> Spread:
        return spread(result.scores.column_mean for result in self.results)

    @property
    def forget_rate(self) -> Spread | None:
        rates = [rate for result in self.results if (rate := result.scores.forget_rate) is not None]
        return spread(rates) if rates else None

    @property
    def probes(self) -> list[Spread]:
        """Accuracy on the source probe before adapting and after each epoch."""
        return list(map(spread, zip(*(result.scores.probe_accuracies for result in self.results), strict=True)))

    @property
    def day_and_night(self) -> list[Spread]:
        """Empty unless the stream has both."""
        means = [pair for result in self.results if (pair := result.scores.day_and_night())]
        return list(map(spread, zip(*means, strict=True)))

    @property
    def step_ms(self) -> float:
        return statistics.fmean(result.step_ms for result in self.results)

    @property
    def cost(self) -> float:
        """A batch's time, in the frozen model's."""
        return self.step_ms / statistics.fmean(frozen.step_ms for _, frozen in self.pairs)

    @property
    def peak_memory_mb(self) -> float:
        return max(result.peak_memory_mb for result in self.results)

    @property
    def rollbacks(self) -> int:
        """With the first seed. A reset clears the adapter's own count, so its rises are counted."""
        return int(np.count_nonzero(np.diff(self.results[0].steps.health.get("rollbacks", [0]), prepend=0) > 0))


@dataclass(frozen=True)
class Summary:
    frozen: MethodSummary
    adapted: list[MethodSummary]
    """In the order in which they were run."""
    checks: list[RunResult] = field(default_factory=list)
    """The runs in `CHECKS_FOLDER`. Only the recommendation uses them."""

    @property
    def methods(self) -> list[MethodSummary]:
        return [self.frozen, *self.adapted]

    @property
    def task(self) -> str:
        return self.frozen.results[0].task

    @property
    def dense(self) -> bool:
        return self.frozen.results[0].dense

    @property
    def metric(self) -> str:
        """What "accuracy" stands for, as it is written within a sentence."""
        return self.frozen.results[0].scores.pooled().metric

    @property
    def metric_title(self) -> str:
        return self.metric if self.dense else self.metric.capitalize()

    @property
    def ranked(self) -> list[MethodSummary]:
        return sorted(self.adapted, key=lambda method: (-round(method.gain.mean, 1), len(method.losses)))

    @property
    def frozen_guesses(self) -> bool:
        """Whether the frozen model is at chance on every domain, as with the wrong class order or preprocessing."""
        scores = self.frozen.results[0].scores
        chance = 0 if self.dense else 100 / max(len(scores.pooled().seen), 2)
        return all(tally.accuracy <= max(1.2 * chance, 1) for tally in scores.columns.values())

    @property
    def images(self) -> int:
        return self.frozen.results[0].scores.pooled().images


def summarize(results: Sequence[RunResult]) -> Summary:
    """Refuses runs that cannot be compared: those of different streams, or without a frozen run of the same model."""
    homes = {result.folder.parent.parent / CHECKS_FOLDER for result in results}
    checks = [result for result in results if not homes.isdisjoint(result.folder.parents)]
    results = [result for result in results if result not in checks]
    first = results[0]
    frozen = {result.run.seed: result for result in results if result.run.name == result.run.method == FROZEN}
    pairs: dict[str, dict[int, tuple[RunResult, RunResult]]] = {FROZEN: {}}
    for result in results:
        run = result.run
        if _stream(result) != _stream(first) or run.seed in pairs.setdefault(run.name, {}):
            raise DriftwiseError(
                f"{first.folder} and {result.folder} belong to different experiments, which one report would mix up. "
                "Give the folder of one `driftwise run`."
            )
        if run.seed not in frozen or _inputs(frozen[run.seed]) != _inputs(result):
            raise DriftwiseError(
                f"{result.folder} has no run of the frozen model on the same images beside it. "
                "Give the whole folder of a `driftwise run`."
            )
        pairs[run.name][run.seed] = (result, frozen[run.seed])
    baseline, *adapted = (MethodSummary(name, list(seeds.values())) for name, seeds in pairs.items())
    return Summary(baseline, adapted, checks)


def _groups(result: RunResult) -> list[Any]:
    """The tallies of the images, dealt out in turn. An image that comes again stays in its group."""
    numbers: dict[str, int] = {}
    tallies = result.tallies(
        lambda row: None if row["probe"] else numbers.setdefault(row["item"], len(numbers)) % _GROUPS
    )
    return list(tallies.values())


def _stream(result: RunResult) -> object:
    run = result.run
    return replace(run.data, path="", source=None), run.order, run.protocol, run.epochs, run.batch_size


def _inputs(result: RunResult) -> object:
    return result.info["inputs"]["weights_hash"], result.info["inputs"]["data_hash"]
