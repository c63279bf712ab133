"""A sweep: methods, settings, streams and seeds, and the runs that they multiply to."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from driftwise.data.text import split_names
from driftwise.errors import DriftwiseError
from driftwise.methods import resolve
from driftwise.runs.spec import FROZEN, Run
from driftwise.sweeps.stream_spec import StreamSpec

MOST_RUNS = 10_000
RUN_KEYS = ("batch_size", "guard", "fast", "monitor")
"""Keys of a stream that a method's table may replace."""
_NOT_OF_THE_STREAM = {"seeds", "preset", "settings", "stages", "device", "guard", "monitor"}


@dataclass(frozen=True)
class Variant:
    """A method with one choice of settings: a row of a table."""

    label: str
    method: str
    settings: dict[str, Any] = field(default_factory=dict)
    family: str = ""
    """The label without the grid's values."""
    point: dict[str, Any] = field(default_factory=dict)
    """The settings that came from a grid."""


@dataclass(frozen=True)
class Job:
    """A run, and the cell of the sweep that it fills. Jobs with equal runs share a folder, also between sweeps."""

    stream: str
    variant: Variant
    run: Run
    folder: Path
    """Relative to the sweep's."""


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Each method's grid is searched on `streams`, and only its best point runs on the others."""

    streams: tuple[str, ...]
    budget: int | None = None
    """The number of points that each method may try. None: as many as the smallest grid has."""
    metric: Literal["accuracy", "amca"] = "accuracy"


@dataclass(frozen=True)
class Sweep:
    streams: dict[str, StreamSpec]
    variants: tuple[Variant, ...]
    tuning: Tuning | None = None

    def jobs(self) -> list[Job]:
        """Every variant on every stream, seed by seed, so that a sweep cut short has whole tables of fewer seeds."""
        check_size(len(self.variants) * sum(len(set(stream.seeds)) for stream in self.streams.values()))
        jobs = [
            (place, _job(name, stream, variant, seed))
            for name, stream in self.streams.items()
            for variant in self.variants
            for place, seed in enumerate(dict.fromkeys(stream.seeds))
        ]
        return [job for _, job in sorted(jobs, key=lambda pair: pair[0])]


def check_size(runs: int) -> None:
    if runs > MOST_RUNS:
        raise DriftwiseError(
            f"This sweep has {runs:,} runs or more, and the limit is {MOST_RUNS:,}. Shorten its lists, or split it."
        )


def grid(name: str, values: Mapping[str, Any], fixed: Sequence[str] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """The label and the values of each combination of the lists among `values`, except those named in `fixed`."""
    axes = {key: value for key, value in values.items() if isinstance(value, list) and key not in fixed}
    check_size(math.prod(map(len, axes.values())))
    for key, axis in axes.items():
        if not axis:
            raise DriftwiseError(f"'{name}' has an empty list for {key}. Give one value or more, or leave the key out.")
    for combination in itertools.product(*axes.values()):
        point = dict(zip(axes, combination, strict=True))
        yield labelled(name, point), point


def labelled(name: str, settings: Mapping[str, Any]) -> str:
    return " ".join([name, *(f"{key}={_text(value)}" for key, value in settings.items())])


def variants(tables: Mapping[str, Mapping[str, Any]]) -> tuple[Variant, ...]:
    """Expand tables of settings by label. A table's `method` is its label unless given, and a list is a grid."""
    found: dict[str, Variant] = {}
    for family, table in tables.items():
        settings = dict(table)
        method = settings.pop("method", family)
        if not isinstance(method, str):
            raise DriftwiseError(f"'{family}' must name one method, not {method!r}. Give each method its own table.")
        layers = settings.get("layers")
        if isinstance(layers, list) and len(layers) > 1 and all(isinstance(each, str) for each in layers):
            raise DriftwiseError(
                f"'{family}': layers = {layers} could be one choice or a grid. Write \"{','.join(layers)}\" to train "
                f"them together, or {[[each] for each in layers]} to try each."
            )
        for label, point in grid(family, settings):
            found[label] = Variant(label, method, settings | point, family, point)
        check_size(len(found))
    return tuple(found.values())


def with_frozen(given: Sequence[Variant], label: str = FROZEN) -> tuple[Variant, ...]:
    """The frozen model first, unless it is there already."""
    if any(resolve(variant.method).name == FROZEN for variant in given):
        return tuple(given)
    return (Variant(label, FROZEN, family=label), *given)


def _job(name: str, stream: StreamSpec, variant: Variant, seed: int) -> Job:
    kind = resolve(variant.method)
    preset = {"preset": stream.preset} if stream.preset in kind.presets else {}
    given = preset | stream.settings.get(kind.name, {}) | variant.settings
    if changes := {key: given.pop(key) for key in RUN_KEYS if key in given}:
        stream = stream.changed(changes, variant.label)
    if "stages" in given:
        given["layers"] = _layers(name, stream, given.pop("stages"))
    # Only what differs from the defaults is kept, so that two spellings of one configuration are one run.
    chosen, defaults = kind.configure(**given), kind.configure()
    settings = {each.name: getattr(chosen, each.name) for each in fields(chosen)}
    settings = {key: value for key, value in settings.items() if value != getattr(defaults, key)}
    method = variant.method if ".py:" in variant.method else kind.name
    run = replace(stream.run(seed), method=method, settings=settings, guard=stream.guard and method != FROZEN)
    run = replace(run, label=labelled(run.name, settings | ({"guard": True} if run.guard else {})))
    # Defaults are left out of the folders' names, so a key that a later release adds changes none of them.
    shared = stream.model_dump(exclude=_NOT_OF_THE_STREAM, exclude_defaults=True)
    own = {key: getattr(run, key) for key in ("method", "settings", "seed", "guard", "monitor")}
    folder = Path("runs", _named(Path(stream.data).stem, shared), _named(run.key, own))
    return Job(name, variant, run, folder)


def _layers(name: str, stream: StreamSpec, positions: Any) -> str:
    try:
        return ",".join(stream.stages[int(position)] for position in split_names(_text(positions)))
    except (ValueError, IndexError):
        raise DriftwiseError(
            f"The stream '{name}' has no stages at {positions!r}. List the model's stages as its `stages`, "
            "and count them from 0, or back from -1."
        ) from None


def _named(hint: str, content: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_+=-]+', '_', hint)[:100]}-{digest[:10]}"


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if isinstance(value, bool) else str(value)
