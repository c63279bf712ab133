import pytest
import torch
from tiny import source_data, stream_data, trained_net

import driftwise
from driftwise import DriftwiseError
from driftwise.core import BatchStatistics, Network, Optimizer
from driftwise.methods import TENT

BATCHES, LABELS = stream_data()
CLEAN, DARK = BATCHES[:13], BATCHES[27:]


def health_after(batches, method, model=None, **options):
    adapter = driftwise.adapt(model or trained_net(), method, **{"monitor": True, **options})
    for batch in batches:
        adapter(batch)
    return adapter.health


@pytest.mark.parametrize("source", [None, source_data()])
def test_drift_and_strength_rise_under_a_shift(source):
    clean, dark = (health_after(batches, "bn1", source=source) for batches in (CLEAN, DARK))
    assert dark.drift > 10 * clean.drift > 0
    assert dark.strength > 2 * clean.strength
    assert dark.collapse == 0
    assert health_after(DARK, "source").strength == 0


def test_without_stored_statistics_drift_is_measured_from_the_start():
    model = trained_net()
    model.bn1, model.bn2, model.bn3 = (torch.nn.GroupNorm(2, width) for width in (8, 12, 16))
    steady, shifted = (health_after([*CLEAN, *CLEAN, *last], "tent", model) for last in (CLEAN, DARK))
    assert shifted.drift > 10 * steady.drift


def test_watching_changes_no_prediction():
    watched, plain = (driftwise.adapt(trained_net(), "artta", source=source_data(), monitor=on) for on in (True, False))
    assert all(torch.equal(watched(batch), plain(batch)) for batch in BATCHES[:5])
    with pytest.raises(DriftwiseError, match="monitor=True"):
        plain.health  # noqa: B018


class Collapsing(TENT):
    """Slides towards one class at a steady pace. TENT at a high rate does too, but differently on each processor."""

    def build(self, model):
        self.network = Network(model, BatchStatistics)
        self.optimizer = Optimizer(self.network.trainable(["fc.bias"]), self.settings)
        return self.network

    def step(self, x):
        logits = self.network(x)
        self.optimizer.minimize(-logits[:, 2].mean())
        return logits


def collapsing(lr, **options):
    return driftwise.adapt(trained_net(), Collapsing, optimizer="sgd", momentum=0, lr=lr, **options)


def accuracy(adapter, laps):
    right = [adapter(x).argmax(1) == y for _ in range(laps) for x, y in zip(BATCHES, LABELS, strict=True)]
    return float(torch.stack(right).float().mean())


def test_the_guard_undoes_a_collapse():
    bare, guarded = (collapsing(0.3, monitor=True, guard=on) for on in (False, True))
    assert accuracy(bare, 6) < 0.4
    assert bare.health.collapse > 0.5
    assert accuracy(guarded, 6) > 0.6
    assert guarded.health.rollbacks > 0


def test_a_collapse_lowers_the_estimated_accuracy_however_sure_the_model_is():
    adapter = collapsing(3, source=source_data(), monitor=True)
    assert accuracy(adapter, 1) < 0.4
    assert adapter.health.estimated_accuracy < 40


def test_a_guarded_adapter_resumes_with_its_healthy_state(tmp_path):
    adapter = collapsing(0.1, guard=True)
    accuracy(adapter, 1)
    assert adapter.health.rollbacks == 0
    adapter.save(tmp_path / "state")
    loaded = driftwise.load(tmp_path / "state", trained_net(), method=Collapsing)
    for batch in BATCHES.repeat(3, 1, 1, 1, 1):
        assert torch.equal(loaded(batch), adapter(batch))
        if loaded.health.rollbacks:
            break
    assert (loaded.health, loaded.health.rollbacks) == (adapter.health, 1)
    # Back at the state that was kept after 20 or 40 steps, and not at the start.
    assert round(float(loaded.export().fc.bias[2] - trained_net().fc.bias[2].detach()), 3) in (2, 4)


def test_weights_that_turn_nan_are_rolled_back_at_once():
    adapter = driftwise.adapt(trained_net(), "tent", guard=True)
    adapter(BATCHES[0])
    adapter.network.model.bn1.weight.data.fill_(torch.nan)
    assert adapter(BATCHES[1]).isfinite().all()
    assert adapter.health.rollbacks == 1


@pytest.mark.parametrize("method", ["source", "tent", "artta", "rotta", "auto"])
def test_a_long_run_of_one_class_does_not_trip_the_guard(method):
    images, labels = source_data()
    own, draws = images[labels == 2], torch.Generator().manual_seed(0)
    batches = [own[torch.randperm(len(own), generator=draws)[:10]] for _ in range(150)]
    assert health_after(batches, method, source=(images, labels), guard=True).rollbacks == 0


def in_runs():
    images, labels = source_data()
    order = labels.argsort(stable=True)
    return images[order].split(10), labels[order]


def test_the_guard_sees_the_harm_of_batch_statistics_on_runs_of_one_class():
    batches, labels = in_runs()
    right, statuses = [], []
    for options in ({"method": "source"}, {"method": "bn1"}, {"method": "bn1", "guard": True}):
        adapter = driftwise.adapt(trained_net(), monitor=True, **options)
        for batch in batches:  # seeing the harm takes some dozens of images
            adapter(batch)
        right.append(float((torch.cat([adapter(batch) for batch in batches]).argmax(1) == labels).float().mean()))
        statuses.append(adapter.health.status)
    assert right[1] < right[0] - 0.3 and right[2] > right[0] - 0.1
    assert statuses == ["steady", "doing harm", "holding back"]


@pytest.mark.parametrize("method", ["auto", "tent"])
@pytest.mark.parametrize("fault", [torch.zeros_like, lambda x: x[:1].expand_as(x)], ids=["black", "stuck"])
def test_the_status_says_while_the_input_is_unusable(method, fault):
    assert health_after([CLEAN[0], fault(CLEAN[1])], method).status == "input unusable"
    assert health_after([CLEAN[0], fault(CLEAN[1]), CLEAN[2]], method).status != "input unusable"
