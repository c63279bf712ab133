"""What the published methods offer beyond their papers' code."""

import itertools
import math
import warnings

import pytest
import torch
from tiny import source_data, stream_data, trained_net

import driftwise
from driftwise.core import progress
from driftwise.core.learning.losses import entropy
from driftwise.errors import DriftwiseError, DriftwiseWarning

BATCHES = stream_data()[0]


@pytest.mark.parametrize("sharpness", [1.0, 0.2])
def test_cotta_calibrates_its_threshold_to_the_models_confidence(tmp_path, sharpness):
    model, (images, labels) = trained_net(), source_data()
    model.fc.weight.data *= sharpness
    source = images[:64], labels[:64]
    adapter = driftwise.adapt(model, "cotta", source=source, confidence_threshold="source", views=2)
    confidence = driftwise.adapt(model, "bn1")(source[0]).softmax(1).amax(1)
    assert adapter.threshold == pytest.approx(float(confidence.quantile(0.05)) - 0.05, abs=1e-5)
    adapter.save(tmp_path / "state")
    assert driftwise.load(tmp_path / "state", model).threshold == adapter.threshold
    # Source-like images pass the gate, so the first answer is the teacher's on the batch as it is.
    torch.testing.assert_close(adapter(BATCHES[0]), driftwise.adapt(model, "bn1")(BATCHES[0]))


def test_cotta_takes_a_number_or_asks_for_source_data():
    assert driftwise.adapt(trained_net(), "cotta", confidence_threshold="0.5").threshold == 0.5
    with pytest.raises(DriftwiseError, match="source data to calibrate"):
        driftwise.adapt(trained_net(), "cotta", confidence_threshold="source")


def test_rmt_without_source_data_says_what_it_leaves_out_and_learns():
    with pytest.warns(DriftwiseWarning, match="without its warm-up, replay and contrastive loss"):
        adapter = driftwise.adapt(trained_net(), "rmt", preset="cifar10c")
    assert all(adapter(batch).isfinite().all() for batch in BATCHES[13:16])
    assert not torch.equal(adapter.student.model.fc.weight, trained_net().fc.weight)


def test_rotta_warns_of_fewer_slots_than_classes():
    with pytest.warns(DriftwiseWarning, match="4 slots for 5 classes.*capacity=5"):
        driftwise.adapt(trained_net(), "rotta", capacity=4)(BATCHES[0])
    with warnings.catch_warnings(action="error", category=DriftwiseWarning):
        driftwise.adapt(trained_net(), "rotta", capacity=5)(BATCHES[0])


@pytest.mark.parametrize(
    ("method", "settings"),
    [("eata", {"fisher_weight": 0, "epsilon": 2}), ("rdumb", {"epsilon": 2, "reset_every": 2}), ("sar", {"rho": 0})],
)
def test_the_share_of_samples_kept_is_that_below_the_entropy_margin(method, settings):
    adapter = driftwise.adapt(trained_net(), method, entropy_coeff=0.2, **settings)
    assert adapter.kept_share is None
    kept = entropy(torch.cat([adapter(batch) for batch in BATCHES[13:18]])) < 0.2 * math.log(5)
    assert 0 < adapter.kept_share < 1
    assert adapter.kept_share == pytest.approx(float(kept.float().mean()))
    twin = adapter.copy()
    adapter.reset()
    assert adapter.kept_share is None
    assert twin.kept_share > 0


@pytest.mark.parametrize(
    ("method", "settings", "line"),
    [
        ("rmt", {"warmup_steps": 5}, "rmt, warming up: 2 of 5 batches, about 0:00:30 left"),
        ("rmt", {"warmup_steps": 0}, "rmt, computing prototypes: 2 of 4 batches, about 0:00:20 left"),
        ("eata", {}, "eata, computing Fisher weights: 2 of 4 batches, about 0:00:20 left"),
    ],
)
def test_only_a_long_preparation_reports_its_progress(monkeypatch, caplog, method, settings, line):
    for seconds_a_batch in (1, 10):
        monkeypatch.setattr(progress, "monotonic", itertools.count(step=seconds_a_batch).__next__)
        driftwise.adapt(trained_net(), method, source=source_data(), **settings)
        assert line in caplog.messages if seconds_a_batch == 10 else not caplog.messages
