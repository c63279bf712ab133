import warnings

import pytest
import torch
from tiny import source_data, stream_data, trained_net
from torch import nn

import driftwise
from driftwise import DriftwiseWarning
from driftwise.methods import METHODS

BATCHES, _ = stream_data()


@pytest.fixture
def compiled(monkeypatch):
    """The graphs handed to the compiler, which gives each back as it is."""
    graphs = []
    monkeypatch.setattr("torch._inductor.compile", lambda graph, inputs: graphs.append(graph) or graph)
    return graphs


def test_a_compiled_step_equals_the_eager_one_through_reset_and_load(tmp_path, monkeypatch):
    # torch would first try out each vector instruction set, in a new process each time. Plain loops need none.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    # The one test of the real compiler. Each further layer would add kernels of the same kinds, at seconds each.
    net, options = trained_net(torch.float64), {"source": source_data(torch.float64), "teacher_momentum": 0.5}
    net.fc.weight = nn.Parameter(net.fc.weight[:, :8].clone())
    net.fc.in_features = 8
    model = nn.Sequential(net.conv1, net.bn1, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), net.fc).eval()
    fast, exact = (driftwise.adapt(model, "artta", fast=fast, **options) for fast in (True, False))
    with warnings.catch_warnings(action="error", category=DriftwiseWarning):
        first = [fast(batch) for batch in BATCHES[24:30]]
        torch.testing.assert_close(first, [exact(batch) for batch in BATCHES[24:30]])
        fast.save(tmp_path / "state")
        torch.testing.assert_close(driftwise.load(tmp_path / "state", model)(BATCHES[30]), exact(BATCHES[30]))
        fast.reset()
        torch.testing.assert_close([fast(batch) for batch in BATCHES[24:30]], first, atol=0, rtol=0)


def test_changing_sizes_do_not_recompile_for_ever(compiled):
    adapter = driftwise.adapt(trained_net(), "bn1", fast=True)
    for size in (10, 10, 3, 7, 10):
        adapter(BATCHES[0][:size])
    assert len(compiled) == 1
    for _ in range(55):
        for size in range(2, 9):
            assert len(adapter(BATCHES[0][:size])) == size
    assert len(compiled) == 4


def test_reduced_precision_keeps_its_state_in_float32(compiled, monkeypatch):
    monkeypatch.setattr("driftwise.core.adapter.has_bfloat16", lambda device: True)
    fast, exact = (driftwise.adapt(trained_net(), "artta", source=source_data(), fast=fast) for fast in (True, False))
    ours, theirs = (torch.cat([adapter(batch) for batch in BATCHES[:5]]) for adapter in (fast, exact))
    assert "bfloat16" in compiled[0].code
    assert {tensor.dtype for tensor in fast.state_dict().values() if tensor.is_floating_point()} == {torch.float32}
    assert ours.dtype == torch.float32
    torch.testing.assert_close(ours, theirs, atol=0.3, rtol=0)


class Branches(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.mean() > 0 else -x)


def no_compiler(graph, inputs):
    raise RuntimeError("No working C++ compiler found")


@pytest.mark.parametrize("model", [Branches, nn.Sequential])
def test_what_cannot_be_compiled_runs_eagerly_with_one_warning(model, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile", no_compiler)
    fast, exact = (driftwise.adapt(model(trained_net(torch.float64)), "cotta", fast=fast, lr=0) for fast in (1, 0))
    with pytest.warns(DriftwiseWarning, match="runs eagerly") as caught:
        torch.testing.assert_close([fast(x) for x in BATCHES[:3]], [exact(x) for x in BATCHES[:3]])
    assert len(caught) == 1


def test_a_model_that_needs_the_usual_layout_still_runs_fast(compiled):
    class Views(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = nn.Conv2d(3, 2, 3), nn.Linear(200, 5)

        def forward(self, x):
            return self.fc(self.conv(x).view(len(x), -1))

    model = Views()
    torch.testing.assert_close(
        driftwise.adapt(model, "source", fast=True)(BATCHES[0]), model(BATCHES[0]), atol=0.05, rtol=0
    )
    assert len(compiled) == 1


def test_a_copy_does_not_write_to_its_original(compiled):
    adapter = driftwise.adapt(trained_net(), "tent", lr=0.1, fast=True)
    adapter(BATCHES[0])
    assert torch.equal(adapter.copy()(BATCHES[1]), adapter(BATCHES[1]))
    assert len(compiled) == 2


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_in_reduced_precision_without_the_compiler(method, compiled, monkeypatch):
    monkeypatch.setattr("driftwise.core.adapter.has_bfloat16", lambda device: True)
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    fast, exact = (driftwise.adapt(trained_net(), method, source=source_data(), fast=fast) for fast in (True, False))
    ours, theirs = (torch.cat([adapter(batch) for batch in BATCHES[:3]]) for adapter in (fast, exact))
    assert ours.dtype == torch.float32
    assert (ours.argmax(1) == theirs.argmax(1)).float().mean() >= 0.9
    assert not compiled
