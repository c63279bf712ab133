"""The streams that a study runs on: the paper's, where their data is at hand, or the user's own in their place."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from driftwise.data.benchmarks import BENCHMARKS, locate, recognise
from driftwise.data.readers.common import existing
from driftwise.errors import DriftwiseError
from driftwise.studies.catalogue import Study, merged, paper_streams
from driftwise.sweeps.stream_spec import StreamSpec, anchored, parse
from driftwise.sweeps.sweep_file import read_toml, stream_tables

_INHERITED = ("order", "protocol", "epochs", "batch_size", "seeds", "preset", "settings", "keep_probabilities")
"""What a user's stream takes from the paper's stream that it is like."""
_HARMLESS = ("data", "weights", "classes", "stages", "device", "graph", "monitor", "keep_probabilities", "settings")
"""Keys that may differ from the paper's stream without a warning."""


@dataclass(frozen=True, kw_only=True)
class StreamChoices:
    """Where the data is, and what is to differ from the paper.

    Attributes:
        root: The folder of the benchmarks and of `models/`. Paths in `file` are relative to it, if it is given.
        download: Whether to fetch the benchmarks that are missing there.
        file: A TOML file of streams, to take instead of the study's.
        on: The names of the streams to run on.
        like: The paper's stream whose protocol and settings the user's own data takes; else the study's first.
        shifted: For the gauntlet, images with a real shift.
        keys: Laid over every stream. `data` among them makes a stream of its own, unless it is the study's benchmark.
    """

    root: Path | None = None
    download: bool = False
    file: Path | None = None
    on: tuple[str, ...] = ()
    like: str | None = None
    shifted: str | None = None
    keys: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StudyStream:
    title: str
    spec: StreamSpec
    is_papers: bool = False
    """Whether the data is the paper's benchmark, so that published figures may stand beside ours."""
    departures: tuple[str, ...] = ()


def choose_streams(study: Study, choices: StreamChoices) -> tuple[dict[str, StudyStream], list[str]]:
    """The streams by name, and for each of the paper's that is left out, what it lacks."""
    root = (choices.root or Path()).expanduser()
    keys = anchored(choices.keys, Path())
    tables = _tables(study, choices, keys.pop("data", None))
    if unknown := [name for name in choices.on if name not in tables]:
        raise DriftwiseError(f"There is no stream '{unknown[0]}' here. Choose from: {', '.join(tables)}.")
    streams, lacking = {}, []
    for name in choices.on or tables:
        table = _overlaid(tables[name], keys)
        if name not in paper_streams():
            table = merged(_inherited(study, table.pop("like", choices.like)), table)
            streams[name] = StudyStream(name, _parsed(study, name, table))
            continue
        paper, published = paper_streams()[name], anchored(_published_keys(study, name), root)
        table = _overlaid(published, table)
        try:
            table["data"] = table.get("data") or str(locate(paper.benchmark, root, choices.download).absolute())
        except DriftwiseError as error:
            lacking.append(str(error))
            continue
        spec = _parsed(study, name, table)
        weights = [spec.run(seed).model.weights for seed in spec.seeds if study.methods]
        if absent := next((file for file in weights if file and not Path(file).is_file()), None):
            lacking.append(f"{paper.title} needs the weights {absent}: {paper.origin}. Or give --model or --weights.")
        elif _benchmark(spec.data) != paper.benchmark:
            streams[name] = StudyStream(Path(spec.data).name, spec)
        else:
            reference = _parsed(study, name, published | {"data": spec.data})
            streams[name] = StudyStream(paper.title, spec, True, _departures(spec, reference))
    if not streams:
        raise DriftwiseError("\n".join([*dict.fromkeys(lacking), "Give --root, or your own --model and --data."]))
    return streams, list(dict.fromkeys(lacking))


def _tables(study: Study, choices: StreamChoices, data: str | None) -> dict[str, dict[str, Any]]:
    """The user's keys for each stream. Those named as a paper's stream amend it."""
    if choices.file and (data or choices.shifted):
        raise DriftwiseError("The file of streams names their data. Give either --streams or --data.")
    if choices.shifted and not study.from_shifted:
        raise DriftwiseError(f"--shifted belongs to the gauntlet. Give the images of {study.name} as --data.")
    if choices.file:
        folder = (choices.root or choices.file.parent).expanduser()
        tables = stream_tables(read_toml(choices.file.expanduser()), choices.file)
        wanted = [name for name in tables if name not in paper_streams() or name in (*study.streams, *choices.on)]
        if not wanted:
            raise DriftwiseError(f"{choices.file} has no stream of {study.name}. Name those to run on with --on.")
        return {name: anchored(tables[name], folder) for name in wanted}
    named = choices.on if set(choices.on) <= set(paper_streams()) else ()
    if data and not choices.like:
        benchmark = _benchmark(data)
        if same := [name for name in named or study.streams if paper_streams()[name].benchmark == benchmark]:
            return {name: {"data": data} for name in same}
    if study.from_data:
        made = [(study.from_data, data), (study.from_shifted, choices.shifted)]
        tables = {name: keys | {"data": path} for kinds, path in made if path for name, keys in kinds.items()}
        if not tables and not named:
            raise DriftwiseError(f"{study.name} runs on your own images. Give --model and --data, or --streams.")
        return {name: anchored(table, Path()) for name, table in tables.items()} or {name: {} for name in named}
    if data:
        name = Path(data).stem
        return {f"own {name}" if name in paper_streams() else name: {"data": data}}
    return {name: {} for name in (*study.streams, *named)}


def _overlaid(base: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    """Another model drops the first one's weights and stages, and another source its choice of targets."""
    stale = ("weights", "stages") * ("model" in keys) + ("domains",) * ("source_domains" in keys)
    return merged({key: value for key, value in base.items() if key not in stale}, keys)


def _published_keys(study: Study, name: str) -> dict[str, Any]:
    keys = paper_streams()[name].keys
    if name in study.streams:
        return keys | study.changes
    # The study's protocol on another of the papers' streams.
    protocol = {key: value for key, value in _inherited(study, None).items() if key == "protocol"}
    return keys | protocol | {key: value for key, value in study.changes.items() if key in _INHERITED}


def _inherited(study: Study, like: Any) -> dict[str, Any]:
    if like is not None and (not isinstance(like, str) or like not in paper_streams()):
        raise DriftwiseError(f"A stream cannot be like '{like}'. Choose one of: {', '.join(paper_streams())}.")
    name = like or next(iter(study.streams), None)
    return {key: value for key, value in _published_keys(study, name).items() if key in _INHERITED} if name else {}


def _parsed(study: Study, name: str, table: dict[str, Any]) -> StreamSpec:
    if "model" not in table and study.methods:
        raise DriftwiseError(f"The stream '{name}' has no model. Give --model, and --weights if it needs them.")
    return parse(StreamSpec, {"model": ""} | table, f"The stream '{name}'")


def _benchmark(data: str) -> str | None:
    found = recognise(existing(data))
    return next((key for key, benchmark in BENCHMARKS.items() if found and benchmark is found[0]), None)


def _departures(ours: StreamSpec, papers: StreamSpec) -> tuple[str, ...]:
    def shown(value: Any) -> str:
        return (",".join(map(str, value)) if isinstance(value, tuple) else str(value)) if value else "none"

    keys = [key for key, value in ours if key not in _HARMLESS and value != getattr(papers, key)]
    settings = [
        f"{method}.{key} {value}"
        for method, own in ours.settings.items()
        for key, value in own.items()
        if value != papers.settings.get(method, {}).get(key)
    ]
    return (
        *(f"{key} {shown(getattr(ours, key))} (the paper: {shown(getattr(papers, key))})" for key in keys),
        *settings,
    )
