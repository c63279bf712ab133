"""Small data, models and methods for the tests of sweeps and studies."""

import numpy as np
from small_runs import read_csv
from tiny import ORACLES

MODELS = """
import torch
from tiny import TinyNet


def build(classes=5):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return TinyNet(classes)


def classes6(): return build(6)
def classes10(): return build(10)
def classes50(): return build(50)
def classes126(): return build(126)
def classes1000(): return build(1000)
"""

METHODS = """
import os
import signal
from pathlib import Path

from driftwise.methods import TENT

HERE = Path(__file__).parent


class Broken(TENT):
    name = "broken"

    def step(self, x):
        if not (HERE / "mended").exists():
            raise RuntimeError("out of order")
        return super().step(x)


class Killed(TENT):
    '''TENT, but the first process to reach its fifth batch is killed there.'''

    name = "killed"
    calls = 0

    def step(self, x):
        Killed.calls += 1
        if Killed.calls == 5 and not (HERE / "killed").exists():
            (HERE / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(x)
"""

HEAD = """
model = "net.py:build"
weights = "net.safetensors"
preprocessing = { mean = 0, std = 1 }
source = "source.npz"
data = "stream"
"""


def own_project(folder):
    """A trained tiny model with its source images, and the domains clean, dark and noisy of 40 images each."""
    (folder / "stream").mkdir()
    (folder / "net.py").write_text((ORACLES.parent / "tiny.py").read_text() + "\n\nbuild = TinyNet\n")
    (folder / "net.safetensors").write_bytes((ORACLES / "model.safetensors").read_bytes())
    (folder / "mine.py").write_text(METHODS)
    with np.load(ORACLES / "data.npz") as data:
        np.savez(folder / "source.npz", images=data["source_x"].transpose(0, 2, 3, 1), labels=data["source_y"])
        for name, start in (("clean", 0), ("noisy", 15), ("dark", 30)):
            images = data["stream_x"][start : start + 4].reshape(-1, 3, 12, 12).transpose(0, 2, 3, 1)
            np.savez(folder / "stream" / name, images=images, labels=data["stream_y"][start : start + 4].ravel())
    return folder


def write_sweep(folder, text, head=HEAD):
    (folder / "sweep.toml").write_text(head + text, encoding="utf-8")
    return folder / "sweep.toml"


def read_table(path):
    return {next(iter(row.values())): row for row in read_csv(path)}
