"""Which method to switch on. A method that won on one stream may fail on other batches, so `auto` is preferred."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from driftwise.reports.answer import gain_text
from driftwise.reports.commands import adapt_line, run_command
from driftwise.reports.summary import CHECKS_FOLDER, MethodSummary, Summary
from driftwise.runs.results import RunResult
from driftwise.runs.spec import FROZEN, Run

DEFAULT = "auto"
CLEAR_LEAD = 1.0
"""The least lead over `auto`, in points, for which another method is recommended."""


@dataclass(frozen=True)
class Check:
    """A condition under which methods that use batch statistics often fail."""

    folder: str
    words: str
    changes: dict[str, Any]
    """The fields of a `Run` that bring it about."""
    holds: Callable[[Run], bool]


CHECKS = (
    Check("batch-1", "In batches of 1", {"batch_size": 1}, lambda run: run.batch_size == 1),
    Check("one-class", "On runs of one class", {"order": "runs:40"}, lambda run: _ends_in_runs(run.order or "")),
)


@dataclass(frozen=True)
class Caution:
    text: str
    command: str | None = None


@dataclass(frozen=True)
class Recommendation:
    method: MethodSummary
    reason: str
    cautions: tuple[Caution, ...] = ()

    @property
    def line(self) -> str:
        return adapt_line(self.method.results[0])


def recommend(summary: Summary) -> Recommendation | None:
    """None if the frozen model is the best choice."""
    auto = next((method for method in summary.ranked if method.results[0].run.method == DEFAULT), None)
    rivals = [method for method in summary.ranked if method.verdict == "better" and method is not auto]
    for rival in rivals:
        if auto is None:
            reason = f"It is the best of those that were run. {DEFAULT}, the default, was not: compare with it first."
        elif auto.verdict == "worse" or _clearly_ahead(rival, auto):
            reason = f"It is clearly better than {auto.name} here, by {rival.gain.mean - auto.gain.mean:.1f} points."
        else:
            continue
        return Recommendation(rival, reason, tuple(_cautions(rival, summary, lacks_auto=auto is None)))
    if auto is None or auto.verdict == "worse":
        return None
    reasons = ["It is made for any batch size and order."]
    if len(summary.adapted) > 1:
        reasons.append("No other method is clearly better.")
    if auto.verdict == "level":
        reasons.append(
            "It gains nothing clear on these images, so it is worth its time only if your input will change."
        )
    return Recommendation(auto, " ".join(reasons))


def _clearly_ahead(rival: MethodSummary, auto: MethodSummary) -> bool:
    autos = {result.run.seed: result for result in auto.results}
    pairs = [(result, autos[result.run.seed]) for result in rival.results if result.run.seed in autos]
    duel = MethodSummary(rival.name, pairs)
    return bool(pairs) and duel.verdict == "better" and duel.gain.mean >= CLEAR_LEAD


def _cautions(method: MethodSummary, summary: Summary, lacks_auto: bool) -> Iterator[Caution]:
    first = method.results[0]
    run, order, root = first.run, first.info.get("order") or "given", first.folder.parent.parent
    seeds = [result.run.seed for result in method.results]
    if summary.dense:
        yield Caution(
            f"It was measured in batches of {run.batch_size}, in the order '{order}'. A method that helps on these "
            "scenes can lose on others, so measure it on each kind that you expect."
        )
    else:
        yield Caution(
            f"It was measured in batches of {run.batch_size}, in the order '{order}'. A method that uses the "
            "statistics of each batch can score far lower on smaller batches, or where one class follows itself."
        )
    for check in () if summary.dense else CHECKS:
        measured = method if check.holds(run) else _checked(first, check, summary.checks)
        if measured is None:
            command = run_command(replace(run, **check.changes), seeds, root / CHECKS_FOLDER / check.folder)
            text = f"{check.words} it was not measured. Run this, and then driftwise report on this folder:"
            yield Caution(text, command)
        else:
            text = (
                f"{check.words} it scores {measured.accuracy.mean:.1f}%, which is {gain_text(measured.gain.mean)} "
                "points from the frozen model."
            )
            yield Caution(text + (" Do not use it on such input." if measured.verdict == "worse" else ""))
    if lacks_auto:
        command = run_command(replace(run, method=DEFAULT, settings={}), seeds, root, "--add")
        yield Caution(f"To compare it with {DEFAULT}:", command)


def _checked(main: RunResult, check: Check, results: list[RunResult]) -> MethodSummary | None:
    """The method of `main` under the check's condition, if that was run with the same model, data and settings."""
    fitting = [result for result in results if check.holds(result.run) and _setting(result) == _setting(main)]
    frozen = {(each.folder.parent, each.run.seed): each for each in fitting if each.run.name == FROZEN}
    pairs = [
        (result, frozen[key])
        for result in fitting
        if _method(result) == _method(main) and (key := (result.folder.parent, result.run.seed)) in frozen
    ]
    # Where several folders fit, the one that was made for this check counts.
    pairs = [pair for pair in pairs if pair[0].folder.parent.parent.name == check.folder] or pairs
    return MethodSummary(main.run.name, pairs) if pairs else None


def _setting(result: RunResult) -> object:
    inputs = result.info["inputs"]
    return inputs["weights_hash"], inputs["preprocessing"], result.run.data, result.run.protocol, result.run.epochs


def _method(result: RunResult) -> object:
    return result.run.method, result.run.guard, result.info["settings"], result.info["inputs"].get("method_hash")


def _ends_in_runs(order: str) -> bool:
    """A later step, such as `mixed`, could break the runs up."""
    return order.rpartition(",")[2].strip().startswith("runs:")
