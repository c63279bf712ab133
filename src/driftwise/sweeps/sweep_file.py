"""Reading a sweep from a TOML file."""

import copy
import os
import tomllib
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from driftwise.data.text import read_text, split_names
from driftwise.errors import DriftwiseError
from driftwise.methods import resolve
from driftwise.sweeps.stream_spec import Checked, Names, StreamSpec, Whole, anchored, parse
from driftwise.sweeps.sweep import Sweep, Tuning, check_size, grid, variants, with_frozen

FORMAT_VERSION = 1
MOST_BYTES = 2**20
_LISTS = ("classes", "stages", "domains", "source_domains", "corruptions", "night", "seeds")
"""The keys of a stream whose value is a list anyway. For any other, a list is a grid."""
_TABLES = ("preprocessing", "options", "settings")
_INNER_LISTS = ("size", "resize", "mean", "std", "layers")
"""The same inside a stream's tables, where a list of lists is a grid."""


class _TuningTable(Checked):
    streams: Names
    budget: Annotated[Whole, Field(ge=1)] | None = None
    metric: Literal["accuracy", "amca"] = "accuracy"


def read_toml(path: Path) -> dict[str, Any]:
    """A file of sweeps or streams, without its `version`."""
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise DriftwiseError(f"{path} is larger than the limit of 1 MiB. Is it the right file?")
    try:
        content = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DriftwiseError(
            f"{path} is not valid TOML: {error}. Write key = value, with text in straight quotes, true and false in "
            "lower case, and a Windows path in 'single quotes'."
        ) from None
    if (version := content.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise DriftwiseError(f"{path} has version {version!r}, and this release reads version 1. Upgrade driftwise.")
    return content


def stream_tables(content: Mapping[str, Any], path: Path) -> dict[str, dict[str, Any]]:
    """Each stream's keys, laid over those at the top of the file."""
    shared = dict(content)
    tables = _tables(shared.pop("streams", None) or {Path(str(shared.get("data", "data"))).stem: {}}, "streams", path)
    return {name: shared | table for name, table in tables.items()}


def read_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Read and check a sweep. Paths in it are relative to the file, and the frozen model is always included."""
    file = Path(path).expanduser()
    content = read_toml(file)
    methods, tuning = content.pop("methods", None), content.pop("tuning", None)
    streams: dict[str, StreamSpec] = {}
    labels: dict[str, list[str]] = {}
    for name, table in stream_tables(content, file).items():
        for label, values in _stream_grid(name, table):
            streams[label] = parse(StreamSpec, anchored(values, file.parent), f"{file}, stream '{name}'")
            labels.setdefault(name, []).append(label)
        check_size(len(streams))
    if isinstance(methods, str) or (isinstance(methods, list) and all(isinstance(name, str) for name in methods)):
        methods = {name: {} for name in split_names(methods)}
    if not methods:
        raise DriftwiseError(f'{file} names no method. Add methods = ["auto", "tent"] at its top, or [methods.tent].')
    tables = {
        label.rpartition(":")[2] if ".py:" in label else label: anchored({"method": label} | table, file.parent)
        for label, table in _tables(methods, "methods", file).items()
    }
    if len(tables) < len(methods):
        raise DriftwiseError(f"{file} has two methods of one name. Give each a table with its own label and `method`.")
    if tuning is not None:
        table = dict(parse(_TuningTable, tuning, f"{file}, [tuning]"))
        table["streams"] = tuple(label for name in table["streams"] for label in labels.get(name, [name]))
        tuning = Tuning(**table)
    try:
        sweep = Sweep(streams, with_frozen(variants(tables)), tuning)
        check_settings(sweep)
    except DriftwiseError as error:
        raise DriftwiseError(f"{file}: {error}") from None
    return sweep


def check_settings(sweep: Sweep) -> None:
    """Refuse a stream's preset or settings that no method would get, rather than ignore them."""
    kinds = {resolve(method) for method in {variant.method for variant in sweep.variants}}
    presets = sorted({name for kind in kinds for name in kind.presets})
    for name, stream in sweep.streams.items():
        if stream.preset and presets and stream.preset not in presets:
            raise DriftwiseError(f"No method has the preset '{stream.preset}'. Choose one of: {', '.join(presets)}.")
        if unused := set(stream.settings) - {kind.name for kind in kinds}:
            raise DriftwiseError(
                f"The stream '{name}' has settings for {min(unused)}, which is not among the methods. Add or remove it."
            )


def _stream_grid(name: str, table: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The label and keys of each stream that the lists in `table` make, also those in its inner tables."""
    axes = dict(_axes(table))
    places = {".".join(place): place for place in axes}
    for label, point in grid(name, {key: axes[place] for key, place in places.items()}):
        values = copy.deepcopy(table)
        for key, value in point.items():
            *outer, last = places[key]
            reduce(getitem, outer, values)[last] = value
        yield label, values


def _axes(table: Mapping[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    for key, value in table.items():
        if isinstance(value, dict) and (above or key in _TABLES):
            yield from _axes(value, (*above, key))
        elif isinstance(value, list):
            nested = any(isinstance(each, list) for each in value)
            if (nested or key not in _INNER_LISTS) if above else key not in _LISTS:
                yield (*above, key), value


def _tables(value: Any, key: str, path: Path) -> dict[str, dict[str, Any]]:
    if not isinstance(value, dict) or not all(isinstance(table, dict) for table in value.values()):
        raise DriftwiseError(f"{path}: each of the {key} needs a table with its name, such as [{key}.first].")
    return value
