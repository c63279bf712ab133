"""Orders: steps that rearrange a stream, applied from left to right, as in "skewed:0.6,runs:40,laps:3"."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from driftwise.data.array_files import load_array
from driftwise.data.domain import Domain, generator
from driftwise.data.stream import Segment, Stream
from driftwise.data.text import split_names
from driftwise.errors import DriftwiseError

MAX_LAPS = 10_000
MAX_IMAGES = 200_000_000

Draw = Callable[[Segment], np.random.Generator]
Step = Callable[[Stream, float, Draw], Sequence[Segment]]


def _each(reorder: Callable[[np.ndarray, float, np.random.Generator], np.ndarray]) -> Step:
    """A step that treats each segment by itself, from a function of its labels that gives positions."""

    def step(stream: Stream, value: float, draw: Draw) -> list[Segment]:
        return [
            replace(segment, rows=segment.rows[reorder(stream.labels[segment.rows], value, draw(segment))])
            for segment in stream.segments
        ]

    return step


def _runs(labels: np.ndarray, mean_length: float, random: np.random.Generator) -> np.ndarray:
    runs = []
    for label in np.unique(labels):
        members = random.permutation(np.flatnonzero(labels == label))
        # Cutting at each place with the same chance gives geometric lengths.
        runs += np.split(members, 1 + np.flatnonzero(random.random(len(members) - 1) < 1 / mean_length))
    return np.concatenate([runs[index] for index in random.permutation(len(runs))])


def _skewed(labels: np.ndarray, ratio: float, random: np.random.Generator) -> np.ndarray:
    classes, counts = np.unique(labels, return_counts=True)
    shares = np.maximum(ratio ** np.arange(len(classes)), 1e-12)
    kept = np.maximum(1, np.rint(shares * (counts / shares).min())).astype(int)
    members = (np.flatnonzero(labels == label) for label in classes)
    return np.sort(np.concatenate([random.permutation(each)[:n] for each, n in zip(members, kept, strict=True)]))


def _interleave(segments: Sequence[Segment], times: Sequence[np.ndarray]) -> np.ndarray:
    """All rows by their times. Each segment keeps its own order, so earlier steps hold."""
    when = np.concatenate([np.sort(each) for each in times])
    return np.concatenate([segment.rows for segment in segments])[np.argsort(when, kind="stable")]


def _gradual(stream: Stream, overlap: float, draw: Draw) -> list[Segment]:
    segments = stream.segments
    times = [
        number + np.linspace(0, 1, len(segment)) + overlap * (draw(segment).random(len(segment)) - 0.5)
        for number, segment in enumerate(segments)
    ]
    pieces = np.split(_interleave(segments, times), np.cumsum([len(segment) for segment in segments])[:-1])
    return [replace(segment, rows=rows) for segment, rows in zip(segments, pieces, strict=True)]


def _mixed(stream: Stream, _: float, draw: Draw) -> list[Segment]:
    laps = [list(lap) for _, lap in itertools.groupby(stream.segments, lambda segment: segment.lap)]
    return [
        Segment("mixed", _interleave(lap, [draw(segment).random(len(segment)) for segment in lap]), lap[0].lap)
        for lap in laps
    ]


def _laps(stream: Stream, count: float, _: Draw) -> list[Segment]:
    so_far = stream.segments[-1].lap + 1
    if count * len(stream) > MAX_IMAGES or count * so_far > MAX_LAPS:
        raise DriftwiseError(f"A stream has at most {MAX_IMAGES:,} images and {MAX_LAPS:,} laps. Ask for fewer laps.")
    return [replace(each, lap=lap * so_far + each.lap) for lap in range(int(count)) for each in stream.segments]


@dataclass(frozen=True)
class _Order:
    step: Step
    usage: str = ""
    default: float | None = None
    accepts: Callable[[float], bool] = lambda _: False


_ORDERS = {
    "given": _Order(lambda stream, _, __: stream.segments, default=0),
    "shuffled": _Order(_each(lambda labels, _, random: random.permutation(len(labels))), default=0),
    "runs": _Order(_each(_runs), ":LENGTH (1 or more)", 40, lambda length: length >= 1),
    "skewed": _Order(_each(_skewed), ":RATIO (above 0, up to 1)", 0.6, lambda ratio: 0 < ratio <= 1),
    "gradual": _Order(_gradual, ":OVERLAP (above 0, up to 1)", 1, lambda overlap: 0 < overlap <= 1),
    "mixed": _Order(_mixed, default=0),
    "laps": _Order(
        _laps, f":COUNT (1 to {MAX_LAPS})", None, lambda count: count.is_integer() and 1 <= count <= MAX_LAPS
    ),
    "first": _Order(
        _each(lambda labels, count, _: np.arange(min(len(labels), int(count)))),
        ":COUNT (1 or more)",
        None,
        lambda count: count.is_integer() and count >= 1,
    ),
}


def arrange(domains: Sequence[Domain], order: str, seed: int, as_read: Sequence[str] = ()) -> Stream:
    """A segment's order depends on its name and lap, so choosing other domains leaves it as it was."""
    stream = Stream(tuple(domains), ())
    rows = [np.arange(*ends, dtype=np.int32) for ends in itertools.pairwise(stream.starts)]
    segments: Sequence[Segment] = [Segment(each.name, own) for each, own in zip(domains, rows, strict=True)]
    for part in split_names(order):
        stream = replace(stream, segments=tuple(segments))
        if file := re.fullmatch(r"(?:file:)?(.+\.np[yz])(?::(.+))?", part, re.IGNORECASE):
            segments = _from_file(stream, Path(file[1]).expanduser(), file[2], as_read)
        else:
            name, value = _parse(part)
            if name in ("runs", "skewed") and domains[0].annotations is not None:
                raise DriftwiseError(f"The order '{name}' needs one class an image. Use given, shuffled or mixed.")
            segments = _ORDERS[name].step(stream, value, _draw(seed, name))
    return replace(stream, segments=tuple(segments))


def _draw(seed: int, step: str) -> Draw:
    return lambda segment: generator(seed, step, segment.name, segment.lap)


def _parse(part: str) -> tuple[str, float]:
    name, _, text = (piece.strip() for piece in part.lower().partition(":"))
    if name not in _ORDERS:
        choices = ", ".join(name + order.usage.split(" ")[0] for name, order in _ORDERS.items())
        raise DriftwiseError(f"There is no order '{part}'. Join any of these by commas: {choices}, FILE.npz:ARRAY.")
    order = _ORDERS[name]
    if not text and order.default is not None:
        return name, order.default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not order.accepts(value):
        raise DriftwiseError(f"The order '{part}' is not valid. Write it as {name}{order.usage}.")
    return name, value


def _from_file(stream: Stream, path: Path, key: str | None, as_read: Sequence[str]) -> list[Segment]:
    table = np.atleast_2d(load_array(path, key))
    if table.ndim != 2 or table.dtype.kind not in "iu" or not table.size:
        raise DriftwiseError(f"The order in {path} must be whole numbers, with one row for each domain.")
    names = list(dict.fromkeys(segment.name for segment in stream.segments))
    if len(table) == len(as_read) and set(names) <= set(as_read):
        names = list(as_read)
    if len(table) not in (1, len(names)):
        raise DriftwiseError(
            f"The order in {path} has {len(table)} rows for {len(names)} domains. Give one for each, or one for all."
        )
    segments = []
    for segment in stream.segments:
        positions = table[names.index(segment.name) if len(table) > 1 else 0]
        if positions.min() < 0 or positions.max() >= len(segment):
            raise DriftwiseError(
                f"The order in {path} has numbers from {positions.min()} to {positions.max()}, but the images of "
                f"'{segment.name}' are 0 to {len(segment) - 1}. Give the data that the order was made for."
            )
        segments.append(replace(segment, rows=segment.rows[positions]))
    return segments
