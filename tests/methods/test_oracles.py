"""Every method against what its official code returned, step by step, in float64."""

import itertools
import json

import numpy as np
import pytest
import torch
from tiny import ORACLES, source_data, stream_data, trained_net

import driftwise
from driftwise.core import Random
from driftwise.methods import METHODS

CASES = json.loads((ORACLES / "cases.json").read_text())


class Recorded(Random):
    """The draws of the official run. Its source data was not shuffled."""

    def __init__(self, trace):
        super().__init__()
        self.exemplars = iter(trace.get("exemplar_index", ()))
        self.weights = iter(trace.get("mix_lambda", ()))
        names = [f"restore_mask.{name}" for name, _ in trained_net().named_parameters()]
        self.masks = (trace[name][step] for step in itertools.count() for name in names)

    def permutation(self, count):
        return torch.arange(count)

    def indices(self, count, below):
        return next(self.exemplars, torch.zeros(count)).long()

    def pick(self, values):
        return next(self.weights)

    def chance(self, probability, *shape):
        return next(self.masks)


def in_turn(*views):
    cycle = itertools.cycle(views)
    return lambda x: next(cycle)(x)


def reverse_patches(x):
    return x.unflatten(3, (4, 3)).unflatten(2, (4, 3)).flip(2, 4).reshape(x.shape)


def augmentation(name):
    return {
        "hflip": lambda x: x.flip(3),
        "identity": lambda x: x,
        "reverse_patches": reverse_patches,
        "views32": in_turn(*[lambda x, k=k: (x.flip(3) if k % 2 else x) * (0.7 + 0.02 * k) for k in range(32)]),
        "four_views": in_turn(lambda x: x.flip(3), lambda x: 0.8 * x, lambda x: x.roll(1, 2)),
    }.get(name)


def make_adapter(case, trace):
    settings = {key: value for key, value in case.items() if key not in ("reference", "check")}
    method, views, scale = settings.pop("method"), settings.pop("augmentation", None), settings.pop("student_scale", 1)
    if optimizer := dict(settings.pop("optimizer", {})):
        settings |= {"optimizer": optimizer.pop("type"), **optimizer}
    if method == "cotta":
        settings["augment"] = views != "none"
    if method == "rmt":
        settings["replay"] = bool(settings.pop("replay_weight"))
    if method == "artta":
        settings["balanced_memory"] = False
    adapter = driftwise.adapt(
        trained_net(torch.float64),
        method,
        source=source_data(torch.float64),
        seed=Recorded(trace),
        augmentation=augmentation(views),
        **settings,
    )
    with torch.no_grad():
        if method == "cotta":
            for parameter in adapter.student.parameters():
                parameter *= scale
        if method == "rmt":
            for parameter, name in zip(adapter.projector.parameters(), ("w1", "b1", "w2", "b2"), strict=True):
                parameter.copy_(trace[f"projector_{name}"])
        if method == "adacontrast":
            adapter.keys.copy_(trace["queue_keys"])
            adapter.key_labels.copy_(trace["queue_labels"])
    return adapter


@pytest.mark.parametrize("name", CASES)
def test_matches_the_official_code(name):
    with np.load(ORACLES / "traces" / f"{name}.npz") as file:
        trace = {key: torch.from_numpy(value) for key, value in file.items()}
    adapter = make_adapter(CASES[name], trace)
    outputs = torch.stack([adapter(batch) for batch in stream_data(torch.float64)[0]])
    torch.testing.assert_close(outputs.exp() if name == "lame" else outputs, trace["output"], atol=1e-5, rtol=0)


def test_every_published_method_has_a_trace():
    assert len(CASES) == 32
    assert {case["method"] for case in CASES.values()} == METHODS.keys() - {"auto", "norm", "dua"}
