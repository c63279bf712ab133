"""Several methods and seeds on one stream, beside the frozen model, in one result folder."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.methods import resolve
from driftwise.runs.derived_files import DERIVED_FILES, check_replaceable
from driftwise.runs.execute import difference, execute, locked
from driftwise.runs.journal import Journal
from driftwise.runs.results import (
    PROTOCOL_FILE,
    RunResult,
    is_finished,
    read_json,
    read_results,
    write_json,
)
from driftwise.runs.samples import Progress, try_images
from driftwise.runs.setup import Loader, Setup
from driftwise.runs.spec import FROZEN, Run

MOST_RUNS = 1000


def plan(template: Run, methods: Iterable[str], settings: Iterable[str] = (), seeds: Iterable[int] = (0,)) -> list[Run]:
    """A run for each method and seed. A setting is "method.name=value", or "name=value" for each method that has it."""
    kinds = {method if ".py:" in method else method.lower(): resolve(method) for method in methods}
    chosen: dict[str, dict[str, str]] = {method: {} for method in kinds}
    # Values may hold commas (layers=layer1,layer2), so only a comma before a name and "=" separates.
    texts = [text for given in settings for text in re.split(r",(?=\s*[\w.-]+\s*=)", given)]
    for text in sorted(texts, key=lambda text: "." in text.partition("=")[0]):
        key, equals, value = (part.strip() for part in text.partition("="))
        owner, _, name = key.lower().rpartition(".")
        name = name.replace("-", "_")
        if not (equals and name):
            raise DriftwiseError(f"--set '{text}' needs a name and a value. Write it as in --set artta.gamma=0.1.")
        takers = [
            method
            for method, kind in kinds.items()
            if (owner in (kind.name.lower(), method.rpartition(":")[2].lower()) if owner else _has(kind, name))
        ]
        if not takers:
            lack = f"'{owner}' is not among the methods" if owner else f"no method has the setting '{name}'"
            raise DriftwiseError(f"--set '{text}': {lack} of this run ({', '.join(kinds)}). Check --set and --methods.")
        for method in takers:
            chosen[method][name] = value
    for method, kind in kinds.items():
        kind.configure(**chosen[method])
    labels = {method: kind.name for method, kind in kinds.items() if ".py:" in method}
    return [
        replace(template, method=method, settings=chosen[method], label=labels.get(method), seed=seed)
        for seed in dict.fromkeys(seeds)
        for method in kinds
    ]


def compare(
    runs: Iterable[Run],
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    add: bool = False,
    progress: Progress | None = None,
    loader: Loader | None = None,
) -> list[RunResult]:
    """Check all runs, then execute them and the frozen model into `out`.

    Runs that `out` holds already are kept or resumed. Others are kept with `add`, and deleted with `overwrite`.
    """
    if overwrite and add:
        raise DriftwiseError("--overwrite deletes the runs that --add would keep. Give one of them.")
    out, loader = Path(out), loader or Loader()
    setups = {run.key: loader.setup(run) for run in _with_frozen(list(runs))}
    first = next(iter(setups.values()))
    if not overwrite:
        _kept(out, setups, add)
    unfinished = not all(is_finished(out / "runs" / key) for key in setups)
    if unfinished and not overwrite:
        check_replaceable(out)
    notes: list[str | None] = [*first.data.notes]
    if overwrite or unfinished:
        for setup in {setup.run.name: setup for setup in setups.values()}.values():
            setup.check()
        notes.append(try_images(first, progress or (lambda *_: None)))
    for note in filter(None, notes):
        warnings.warn(note, DriftwiseWarning, stacklevel=2)
    with locked(out):
        if overwrite:
            _delete(out, setups)
        listed = _kept(out, setups, add)
        listed |= {key: setup.identity for key, setup in setups.items() if key not in listed}
        if not all(is_finished(out / "runs" / key) for key in setups):
            _write_protocol(out, listed)
            for name in DERIVED_FILES:  # They would tell of fewer runs than the folder is about to hold.
                (out / name).unlink(missing_ok=True)
        for key, setup in setups.items():
            info = execute(setup.run, out / "runs" / key, loader=loader, progress=progress).info
            info = {name: value for name, value in info.items() if name not in ("format", "classes", "samples")}
            if listed[key] != info:
                listed[key] = info
                _write_protocol(out, listed)
    return read_results(out)


def _has(kind: Any, name: str) -> bool:
    return name in {field.name for field in fields(kind.Settings)} or (name == "preset" and bool(kind.presets))


def _with_frozen(runs: list[Run]) -> list[Run]:
    """The frozen model comes first for each seed."""
    if not 0 < len(runs) <= MOST_RUNS:
        raise DriftwiseError(f"That makes {len(runs):,} runs. Give methods and seeds for 1 to {MOST_RUNS:,}.")
    complete = []
    for seed in dict.fromkeys(run.seed for run in runs):
        own = [run for run in runs if run.seed == seed]
        complete += [own[0].frozen(), *(run for run in own if (run.method, run.name) != (FROZEN, FROZEN))]
    counts = Counter(run.key.lower() for run in complete)
    if twice := next((run for run in complete if counts[run.key.lower()] > 1), None):
        raise DriftwiseError(f"Two methods are called '{twice.name}'. Give your class another `name`.")
    return complete


def _kept(out: Path, setups: dict[str, Setup], add: bool) -> dict[str, Any]:
    """The entries of the folder's protocol that stay. Raises if going on would lose or mix results."""
    remedy = "Choose another --out, or pass --overwrite to replace it"
    if not (out / PROTOCOL_FILE).exists():
        if taken := next((name for name in DERIVED_FILES if (out / name).exists()), None):
            raise DriftwiseError(f"{out} already has a {taken}. {remedy}.")
        return {}
    listed = read_json(out / PROTOCOL_FILE, "runs")["runs"]
    stored = {key: identity for key in listed if (identity := Journal(out / "runs" / key).stored())}
    if not stored:
        return {}
    for key, identity in stored.items():
        if key in setups:
            reason = difference(identity, setups[key].identity)
        else:
            reason = difference(_stream_of(identity), _stream_of(next(iter(setups.values())).identity))
        if reason:
            raise DriftwiseError(f"{out} already holds another result: in {key}, {reason}. {remedy}.")
    if not add and setups.keys() - listed.keys():
        raise DriftwiseError(
            f"{out} already holds a result of other methods or seeds. {remedy}, or --add to extend it."
        )
    return {key: entry for key, entry in listed.items() if key in stored or key in setups}


def _stream_of(identity: dict[str, Any]) -> dict[str, Any]:
    """What all runs of one folder share."""
    run = replace(Run.from_dict(identity["run"]).frozen(), seed=0)
    return identity | {"run": run.to_dict(), "inputs": {"weights_hash": identity["inputs"]["weights_hash"]}}


def _delete(out: Path, setups: dict[str, Setup]) -> None:
    """Only driftwise's own files: the folder may hold others."""
    for folder in (out / "runs").glob("*-seed*"):
        if folder.name in setups or Journal(folder).holds_a_run():
            Journal(folder).delete()
    for name in (*DERIVED_FILES, PROTOCOL_FILE):
        (out / name).unlink(missing_ok=True)


def _write_protocol(out: Path, runs: dict[str, Any]) -> None:
    seeds: Sequence[int] = list(dict.fromkeys(entry["run"]["seed"] for entry in runs.values()))
    write_json(out / PROTOCOL_FILE, {"seeds": seeds, "runs": runs})
