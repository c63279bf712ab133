"""A stored run as a user would type it: the command that repeats it, and the line that makes its adapter."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from driftwise.runs.results import RunResult
from driftwise.runs.spec import Run

_FLAGS = {"name": "model", "path": "data", "mode": "resize_mode", "method": "methods"}
_UNTYPED = ("model", "data", "preprocessing", "options", "settings", "label", "seed", "monitor", "keep_probabilities")
_DEFAULTS = {"protocol": "continual", "device": "auto"}


def run_command(run: Run, seeds: Sequence[int], out: Path, *more: str) -> str:
    values = {**asdict(run.model), **run.model.preprocessing, **asdict(run.data), **run.data.options, **asdict(run)}
    if isinstance(values.get("subset"), str):
        values["subset_list"] = values.pop("subset")
    if run.protocol != "long_term":
        del values["epochs"]
    values |= {"seeds": list(seeds), "no_monitor": not run.monitor, "out": out}
    words = ["driftwise", "run"]
    for name, value in values.items():
        if name not in _UNTYPED and value not in (None, (), _DEFAULTS.get(name)) and value is not False:
            words += _flag(_FLAGS.get(name, name), value)
    for name, value in run.settings.items():
        words += _flag("set", f"{name}={_text(value)}")
    return shlex.join([*words, *more])


def adapt_line(result: RunResult) -> str:
    run, info = result.run, result.info
    mean, std = (tuple(round(value, 4) for value in info["inputs"]["preprocessing"][name]) for name in ("mean", "std"))
    arguments = [
        repr(run.method),
        *(["source=source"] if info.get("used_source") else []),
        *([f"normalization=({mean}, {std})"] if set(mean) != {0} or set(std) != {1} else []),
        *(f"{name}={info['settings'].get(name, value)!r}" for name, value in run.settings.items()),
        *(f"{name}={value!r}" for name in ("features", "guard", "fast", "graph") if (value := getattr(run, name))),
    ]
    return f"adapter = driftwise.adapt(model, {', '.join(arguments)})"


def _flag(name: str, value: Any) -> list[str]:
    flag, text = f"--{name.replace('_', '-')}", _text(value)
    # A value that begins with a dash would be read as another flag.
    return [flag] if value is True else [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
