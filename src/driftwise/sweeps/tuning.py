"""Choosing each method's settings on streams of their own, with the same number of tries for each method."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from driftwise.data.text import name_key
from driftwise.errors import DriftwiseError
from driftwise.sweeps.runner import Outcome
from driftwise.sweeps.stream_spec import StreamSpec
from driftwise.sweeps.sweep import Sweep, Tuning, Variant, check_size


def search(sweep: Sweep, tuning: Tuning) -> Sweep:
    """The tuning runs: of each grid `budget` points, drawn with a fixed seed where it has more."""
    unknown = [name for name in tuning.streams if name not in sweep.streams]
    if unknown or not 0 < len(set(tuning.streams)) < len(sweep.streams):
        raise DriftwiseError(
            f"Tuning cannot use the streams {list(tuning.streams)}. Name some of {', '.join(sweep.streams)}, "
            "and leave one or more to report on."
        )
    grids = {family: points for family, points in _families(sweep.variants).items() if len(points) > 1}
    if not grids:
        raise DriftwiseError(
            "There is nothing to tune. Give a list of values for a setting, such as lr = [1e-4, 1e-3]."
        )
    smallest = min(grids, key=lambda family: len(grids[family]))
    budget = tuning.budget or len(grids[smallest])
    if budget > len(grids[smallest]):
        raise DriftwiseError(
            f"The budget is {budget} tries a method, but the grid of '{smallest}' has {len(grids[smallest])} points. "
            "Lower the budget or widen that grid, so that every method gets the same."
        )
    drawn = [
        points[i] for points in grids.values() for i in sorted(random.Random(0).sample(range(len(points)), budget))
    ]
    tries = Sweep({name: sweep.streams[name] for name in tuning.streams}, tuple(drawn))
    reported = sum(len(stream.seeds) for stream in _reported(sweep, tuning).values()) * len(_families(sweep.variants))
    check_size(len(tries.jobs()) + reported)
    return tries


def tuned(sweep: Sweep, tuning: Tuning, tries: Sequence[Outcome]) -> Sweep:
    """The runs to report: each grid's best point. A point with a failed run is out, and ties go to the first."""
    scores: dict[str, list[float]] = {}
    for outcome in tries:
        if outcome.result:
            scores.setdefault(outcome.job.variant.label, []).append(getattr(outcome.result.scores, tuning.metric))
    for outcome in tries:
        if outcome.error:
            scores.pop(outcome.job.variant.label, None)
    chosen = []
    for points in _families(sweep.variants).values():
        if len(points) == 1:
            chosen += points
        elif finished := [point for point in points if point.label in scores]:
            chosen.append(max(finished, key=lambda point: statistics.fmean(scores[point.label])))
    return replace(sweep, streams=_reported(sweep, tuning), variants=tuple(chosen), tuning=None)


def leaks(sweep: Sweep, tuning: Tuning) -> list[str]:
    """A warning for each reported stream that has the images of a tuning stream."""
    return [
        f"The tuning stream '{own}' has images of '{other}', so the figures for '{other}' are too hopeful."
        for own, other in product(tuning.streams, _reported(sweep, tuning))
        if _overlap(sweep.streams[own], sweep.streams[other])
    ]


def _overlap(first: StreamSpec, second: StreamSpec) -> bool:
    if (first.data, first.corruptions, first.options) != (second.data, second.corruptions, second.options):
        return False
    return not (first.domains and second.domains) or bool(
        {*map(name_key, first.domains)} & {*map(name_key, second.domains)}
    )


def _reported(sweep: Sweep, tuning: Tuning) -> dict[str, StreamSpec]:
    return {name: stream for name, stream in sweep.streams.items() if name not in tuning.streams}


def _families(variants: Sequence[Variant]) -> dict[str, list[Variant]]:
    families: dict[str, list[Variant]] = {}
    for variant in variants:
        families.setdefault(variant.family or variant.label, []).append(variant)
    return families
