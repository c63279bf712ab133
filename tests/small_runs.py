"""A tiny model and a short stream as files, for the tests of runs and reports."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
from tiny import ORACLES

from driftwise.runs.spec import DataSpec, ModelSpec, Run

MODEL = f"{Path(__file__).with_name('tiny.py')}:TinyNet"
WEIGHTS = str(ORACLES / "model.safetensors")
DOMAINS = {"clean": slice(0, 45), "noisy": slice(130, 190), "dark": slice(270, 310)}


def write_data(folder):
    """stream/ with a file for each of `DOMAINS`, and source.npz."""
    (folder / "stream").mkdir(parents=True)
    with np.load(ORACLES / "data.npz") as data:
        images, labels = data["stream_x"].reshape(-1, 3, 12, 12), data["stream_y"].ravel()
        for name, rows in DOMAINS.items():
            np.savez(folder / "stream" / f"{name}.npz", images=images[rows], labels=labels[rows])
        np.savez(folder / "source.npz", images=data["source_x"], labels=data["source_y"])
    return folder


def small_run(folder, method="source", data=None, **more):
    spec = DataSpec(path=str(folder / "stream"), domains=tuple(DOMAINS), source=str(folder / "source.npz"))
    model = ModelSpec(name=MODEL, weights=WEIGHTS, preprocessing={"mean": 0, "std": 1})
    return Run(model=model, data=replace(spec, **(data or {})), method=method, **more)


def command(folder, out, *flags, data=None):
    stream = ["--data", data] if data else ["--data", folder / "stream", "--domains", ",".join(DOMAINS)]
    words = ["run", "--model", MODEL, "--weights", WEIGHTS, "--std", "1", *stream, "--out", out, *flags]
    return list(map(str, words))


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
