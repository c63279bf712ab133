"""What only a GPU can show. `make gpu-check` runs these, and then measures."""

import warnings

import pytest
import torch
from tiny import source_data, stream_data, trained_net

import driftwise
from driftwise import DriftwiseWarning
from driftwise.methods import METHODS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
# SGD, because Adam would magnify the rounding noise of kernels that add in no fixed order.
SETTINGS = {
    "cotta": {"optimizer": "sgd", "confidence_threshold": 0.9},
    "rmt": {"optimizer": "sgd"},
    "rotta": {"optimizer": "sgd", "update_every": 20},
}


@pytest.fixture(autouse=True)
def no_fallback():
    with warnings.catch_warnings(action="error", category=DriftwiseWarning):
        yield


def make(method, device="cuda", dtype=torch.float64, **options):
    model = trained_net(dtype).to(device)
    return driftwise.adapt(model, method, source=source_data(dtype), **SETTINGS.get(method, {}), **options)


def run(adapter, steps):
    batches = stream_data(torch.float64)[0]
    # Kept until the end, so that logits overwritten by a later replay would show.
    return torch.stack([adapter(batches[step % len(batches)]) for step in range(steps)]).cpu()


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_replay_equals_eager_execution_through_reset_and_load(method, fast, tmp_path):
    graph, eager = make(method, graph=True, fast=fast), make(method)
    expected = run(eager, 100)
    torch.testing.assert_close(run(graph, 100), expected, atol=1e-4, rtol=0)
    graph.save(tmp_path / "state")
    loaded = driftwise.load(tmp_path / "state", trained_net(torch.float64).cuda(), graph=True)
    torch.testing.assert_close(run(loaded, 10), run(eager, 10), atol=1e-4, rtol=0)
    graph.reset()
    torch.testing.assert_close(run(graph, 20), expected[:20], atol=1e-4, rtol=0)


def test_each_replay_draws_afresh():
    adapter = make("cotta", graph=True, lr=0.0)
    batch = stream_data(torch.float64)[0][0].cuda()
    replays = [adapter.averaged_views(batch) for _ in range(8)]
    assert not torch.equal(replays[-1], replays[-2])


@pytest.mark.parametrize("method", METHODS)
def test_a_state_moves_between_devices(method, tmp_path):
    run(on_gpu := make(method), 10)
    on_gpu.save(tmp_path / "state")
    on_cpu = driftwise.load(tmp_path / "state", trained_net(torch.float64))
    torch.testing.assert_close(run(on_cpu, 10), run(on_gpu, 10), atol=1e-4, rtol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_replay_on_a_second_gpu_equals_eager_execution():
    expected = run(make("tent"), 20)
    for device in ("cuda:0", "cuda:1"):
        torch.testing.assert_close(run(make("tent", device, graph=True), 20), expected, atol=1e-4, rtol=0)
