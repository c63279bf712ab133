import pytest
import torch

import driftwise
from driftwise.checks import CHECKS
from driftwise.core import Network
from driftwise.methods import METHODS

# So that each method's every branch runs within a few small batches.
BUSY = {
    "tent": {"lr": 0.01},
    "eata": {"lr": 0.01, "epsilon": 0.9},
    "cotta": {"views": 4, "views_per_call": 3, "confidence_threshold": 1.0, "optimizer": "sgd", "lr": 0.01},
    "rmt": {"source_batch": 8, "optimizer": "sgd"},
    "rdumb": {"reset_every": 3},
    "rotta": {"capacity": 8, "update_every": 5, "teacher_momentum": 0.5},
    "adacontrast": {"queue_size": 16, "neighbours": 3, "refine_after": 7},
}
VARIANTS = [
    ("tent", {"replay": True, "guard": True}),
    ("eata", {"replay": True}),
    ("sar", {"replay": True, "reset_clears_average": True}),
    ("cotta", {"replay": True, "augment": False}),
    ("cotta", {"confidence_threshold": "source"}),
    ("rmt", {"source": None}),
    ("artta", {"source": None}),
    ("artta", {"replay": "concat", "bn": "batch", "targets": "frozen_source", "normalization": (0.1, 0.9)}),
]


@pytest.mark.parametrize(("method", "options"), [(name, {}) for name in METHODS] + VARIANTS)
def test_keeps_the_contract(method, options):
    assert driftwise.check_adapter(method, **BUSY.get(method, {}) | options) == list(CHECKS)


class Careless(driftwise.Adapter):
    def build(self, model):
        self.network, self.offset = Network(model), 0.0
        return self.network

    def step(self, x):
        self.offset += float(torch.rand(()))
        return self.network(x) + self.offset


def test_names_what_a_careless_method_breaks():
    with pytest.raises(AssertionError) as failure:
        driftwise.check_adapter(Careless, skip=["copies"])
    failed = {line.split(":")[0] for line in str(failure.value).splitlines()}
    assert {"leaves_the_caller_alone", "resets", "resumes", "can_be_captured"} <= failed
    assert not failed & {"predicts", "copies", "exports"}
