from itertools import product

import pytest
import torch
from tiny import source_data, stream_data, trained_net
from torch import nn

import driftwise
from driftwise.core.health.corrupted_copies import CORRUPTIONS, corrupted
from driftwise.core.health.estimate import AccuracyEstimator, Answers, Copies
from driftwise.core.health.source_features import SourceFeatures
from driftwise.core.learning.random import Random
from driftwise.core.state import Scope

BATCHES, LABELS = stream_data()
CLEAN, NOISY, DARK = slice(13), slice(13, 27), slice(27, 40)


def watched(method="auto", model=None, **options):
    return driftwise.adapt(model or trained_net(), method, **{"source": source_data(), "monitor": True, **options})


def true_and_estimated(adapter, part):
    right = torch.stack([adapter(batch).argmax(1) for batch in BATCHES[part]]) == LABELS[part]
    return 100 * float(right.float().mean()), adapter.health.estimated_accuracy


@pytest.mark.parametrize(("method", "part"), [("auto", NOISY), ("source", DARK), ("bn1", DARK), ("tent", DARK)])
def test_the_estimate_follows_the_truth(method, part):
    true, estimated = true_and_estimated(watched(method), part)
    assert estimated == pytest.approx(true, abs=15)


@pytest.mark.parametrize("method", ["bn1", "alpha_bn", "dua"])
def test_estimating_leaves_no_trace_in_the_statistics(method):
    adapters = watched(method), watched(method, monitor=False)
    for adapter, batch in product(adapters, BATCHES[27:30]):
        adapter(batch)
    torch.testing.assert_close(*(adapter.export().state_dict() for adapter in adapters), rtol=0, atol=0)


def test_the_estimate_falls_when_a_shift_breaks_the_frozen_model():
    clean, noisy = (true_and_estimated(watched("source"), part) for part in (CLEAN, NOISY))
    assert clean[1] == pytest.approx(clean[0], abs=10)
    assert noisy[0] < clean[0] - 20 and noisy[1] < clean[1] - 10


def test_each_stream_has_its_own_estimate_which_is_saved_with_it(tmp_path):
    shared, alone = watched(), watched()
    for clean, noisy in zip(BATCHES[:4], BATCHES[13:17], strict=True):
        shared(torch.cat([clean, noisy]), stream=["a"] * 10 + ["b"] * 10)
        alone(noisy)
    a, b = (shared.streams[name].health.estimated_accuracy for name in "ab")
    assert a != b == pytest.approx(alone.health.estimated_accuracy, abs=0.1)
    assert shared.health.estimated_accuracy is None
    assert not [name for name in shared.stream_states.layout.tensors(Scope.STREAM) if "estimator" in name]
    shared.save(tmp_path / "state")
    loaded = driftwise.load(tmp_path / "state", trained_net())
    for adapter in (shared, loaded):
        adapter(BATCHES[17], stream="b")
    assert loaded.streams["b"].health == shared.streams["b"].health


def test_it_costs_auto_no_forward_pass():
    counts = []
    for monitor in (False, True):
        adapter, passes = watched(monitor=monitor), []
        with nn.modules.module.register_module_forward_hook(lambda part, *_, seen=passes: seen.append(type(part))):
            for batch in BATCHES[10:17]:
                adapter(batch)
        counts.append(passes.count(type(trained_net())))
    assert counts[0] == counts[1] >= 7


@pytest.mark.parametrize("method", ["auto", "bn1"])
def test_there_is_none_where_it_would_mislead(method):
    adapter, estimates = watched(method), []
    for batch in (BATCHES[0], BATCHES[1], BATCHES[2], torch.zeros_like(BATCHES[0]), BATCHES[3]):
        adapter(batch)
        estimates.append(adapter.health.estimated_accuracy is not None)
    assert estimates == [False, True, True, False, True]
    assert true_and_estimated(watched(method, source=None), slice(3))[1] is None


def test_a_multi_label_head_has_none():
    adapter = watched(source=source_data()[0], multilabel=True)
    assert true_and_estimated(adapter, slice(3))[1] is None


@pytest.mark.parametrize("memorised", [False, True])
def test_the_threshold_gives_the_accuracy_on_the_copies_or_less_if_no_other_source_image_bears_it_out(memorised):
    draws = torch.Generator().manual_seed(0)
    features, labels = torch.randn(300, 200, generator=draws), torch.arange(300) % 3
    features[:, :3] += 0 if memorised else 9 * nn.functional.one_hot(labels)
    logits = torch.randn(300, 3, generator=draws) + nn.functional.one_hot(labels)
    known, estimator = Answers(logits, features, labels), AccuracyEstimator()
    estimator.fit(known, Copies(known, torch.arange(300)), has_features=True)
    assert estimator.at_source - known.right.float().mean() == pytest.approx(-0.18 if memorised else 0.02, abs=0.03)


def test_a_copy_gets_no_vote_from_its_own_original():
    draws = torch.Generator().manual_seed(0)
    features, labels = torch.randn(300, 200, generator=draws), torch.arange(300) % 3
    source = SourceFeatures()
    source.fill(features, labels)
    assert (source.elect(features) == labels).float().mean() > 0.9
    assert (source.elect(features, without=torch.arange(300)) == labels).float().mean() < 0.45


@pytest.mark.parametrize("shape", [(3, 12, 12), (1, 5, 9), (3, 2, 8, 8), (4, 30), (7,)])
def test_input_of_any_shape_is_corrupted_within_its_own_range(shape):
    x = 5 + 3 * torch.rand(4, *shape, generator=torch.Generator().manual_seed(0))
    for turn in range(len(CORRUPTIONS)):
        copy = corrupted(x, turn, Random(0))
        assert copy.shape == x.shape and not copy.equal(x)
        assert x.min() - 1e-4 <= copy.min() and copy.max() <= x.max() + 1e-4
