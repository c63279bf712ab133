"""Executing one run into its folder."""

import os
import platform
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from driftwise import __version__
from driftwise.api import load
from driftwise.core import Adapter
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.evaluation.loop import evaluate
from driftwise.runs.journal import LOCK_FILE, Journal
from driftwise.runs.overlays import Overlays
from driftwise.runs.peak_memory import PeakMemory
from driftwise.runs.results import DENSE_FORMAT_VERSION, RunResult, is_finished
from driftwise.runs.samples import Progress, write_samples
from driftwise.runs.setup import Loader, Setup
from driftwise.runs.spec import FROZEN, Run

CHECKPOINT_SECONDS = 5.0
# Checkpoints are at least this many times their own duration apart, so a large state costs about 3% of a run.
CHECKPOINT_SPACING = 30
_PACKAGES = ("torch", "torchvision", "timm", "transformers", "numpy", "pillow", "imagecorruptions-imaug")
_PATHS = {"model.name", "model.weights", "model.classes", "method", "order"}
_PATHS |= {"data.path", "data.source", "data.probe", "data.options.subset"}
_PATHS |= {"data.options.masks", "data.options.mask_classes"}
_INPUT_NAMES = {
    "weights_hash": "the model's weights differ",
    "data_hash": "the images, their labels or their order differ",
    "method_hash": "the method's file has changed",
}


def execute(
    run: Run, folder: str | os.PathLike[str], *, loader: Loader | None = None, progress: Progress | None = None
) -> RunResult:
    """Execute `run` into `folder`. A finished run is kept, and a killed one goes on from its last checkpoint."""
    folder = Path(folder)
    setup = (loader or Loader()).setup(run)
    with locked(folder):
        journal = Journal(folder, setup.model.task)
        if (stored := journal.stored()) and (reason := difference(stored, setup.identity)):
            raise DriftwiseError(f"{folder} holds another run: {reason}. Choose another folder, or delete this one.")
        if is_finished(folder):
            journal.clear()
        else:
            _stream(setup, folder, journal, progress)
    return RunResult(folder)


def difference(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    """In words, the first thing that sets two runs' identities apart. A run may move to another device."""
    old, new = (_flat(identity) for identity in (stored, wanted))
    began_in = stored.get("directory", "")  # Earlier releases did not store it.
    for name in [*new, *old]:
        same = old.get(name) == new.get(name) or name == "device"
        # A setting that came after the stored run is off unless it is given.
        same = same or (name.startswith("settings.") and name not in old and not new[name])
        if not same and not (name in _PATHS and _same_files(old.get(name), new.get(name), began_in)):
            return _INPUT_NAMES.get(name, f"{name} was {old.get(name)!r} and is now {new.get(name)!r}")
    return None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other processes out of it."""
    lock = FileLock(folder / LOCK_FILE, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise DriftwiseError(f"Another process is writing to {folder}. Wait for it, or choose another.") from error
    except OSError as error:
        raise DriftwiseError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another.") from error
    try:
        yield
    finally:
        lock.release()


def _flat(identity: Mapping[str, Any]) -> dict[str, Any]:
    # Through Run, so that a field added since the folder was written has its default. Settings count as resolved.
    return dict(_leaves({**Run.from_dict(identity["run"]).to_dict(), **identity["inputs"]}))


def _leaves(values: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{above}{name}.")
        else:
            yield above + name, value


def _same_files(old: object, new: object, began_in: str) -> bool:
    """Whether two values differ only in how they spell paths, as `./net.py:build` and `net.py:build` do."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    now = [_resolved(part) for part in new.split(",")]  # An order has several steps.
    return any(
        now == [_resolved(part, base) for part in old.split(",")] or _resolved(old, base) == _resolved(new)
        for base in ("", began_in)
    )


def _resolved(text: str, base: str = "") -> str:
    prefix = next((prefix for prefix in ("hf:", "timm:local-dir:", "file:") if text.startswith(prefix)), "")
    whole = os.path.expanduser(text.removeprefix(prefix))  # noqa: PTH111
    for path in filter(None, (whole, whole.rpartition(":")[0])):
        if os.path.exists(found := Path(base, path)):  # noqa: PTH110
            return prefix + os.path.realpath(found) + whole.removeprefix(path)
    return text


def _stream(setup: Setup, folder: Path, journal: Journal, progress: Progress | None) -> None:
    run = setup.run
    segments: list[dict[str, Any]] = [
        {"name": segment.name, "images": len(segment), "epoch": each.epoch, "probe": each.probe}
        for each in setup.passes()
        for segment in each.stream.segments
    ]
    total, title = sum(segment["images"] for segment in segments), f"{run.name}, seed {run.seed}"
    report = progress or (lambda *_: None)
    report(title, 0, total)
    overlays = Overlays(setup, folder) if setup.model.dense else None
    with PeakMemory(setup.device) as memory:
        adapter, so_far = _start(setup, journal)
        due = time.monotonic() + CHECKPOINT_SECONDS
        with closing(evaluate(adapter, setup.passes(), setup.preprocessing, run.batch_size, so_far["steps"])) as loop:
            for record in loop:
                journal.add(run, record)
                if overlays:
                    overlays.add(record)
                so_far["steps"] += 1
                so_far["images"] += len(record.batch.labels)
                # A probe's copy is not saved, so a probe is done again from its start.
                if (began := time.monotonic()) >= due and not record.probe:
                    so_far["peak"] = max(so_far["peak"], memory.bytes)
                    with memory.paused():
                        journal.checkpoint(adapter, so_far=so_far)
                    due = began + max(CHECKPOINT_SECONDS, CHECKPOINT_SPACING * (time.monotonic() - began))
                report(title, so_far["images"], total)
        peak = max(so_far["peak"], memory.bytes)
    if overlays:
        samples = list(overlays.samples.values())
    else:
        samples = write_samples(folder, setup.data.domains, setup.preprocessing) if run.method == FROZEN else []
    journal.finish(
        {
            **({"format": DENSE_FORMAT_VERSION, "task": setup.model.task} if overlays else {}),
            **setup.identity,
            "settings": asdict(adapter.settings),
            "benchmark": setup.data.benchmark,
            "order": setup.order,
            "source_images": 0 if setup.data.source is None else len(setup.data.source),
            "used_source": setup.method.uses_source and setup.data.source is not None,
            "domains": [domain.name for domain in setup.data.domains],
            "night": setup.night,
            "stream": segments,
            "steps": so_far["steps"],
            "peak_memory_bytes": peak,
            "notes": [*setup.data.notes, *so_far["notes"]],
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "machine": _machine(setup.device),
            "versions": _versions(),
            "classes": setup.data.classes,
            "samples": samples,
        }
    )


def _start(setup: Setup, journal: Journal) -> tuple[Adapter, dict[str, Any]]:
    """The adapter, and how far the run has come."""
    if journal.stored():
        model = setup.model.module.to(setup.device)
        adapter = load(journal.state, model, method=setup.method, fast=setup.run.fast, graph=setup.run.graph)
        journal.resume(adapter)
        return adapter, adapter.extra["so_far"]
    journal.begin(setup.identity)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DriftwiseWarning)
        adapter = setup.adapter()
    for warning in caught:
        warnings.warn(warning.message, stacklevel=1)
    notes = [str(warning.message) for warning in caught if issubclass(warning.category, DriftwiseWarning)]
    return adapter, {"steps": 0, "images": 0, "peak": 0, "notes": notes}


def _machine(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})"
    return {"device": name, "threads": torch.get_num_threads(), "system": platform.system()}


@cache
def _versions() -> dict[str, str]:
    installed = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    return {"driftwise": __version__, "python": platform.python_version(), **installed}
