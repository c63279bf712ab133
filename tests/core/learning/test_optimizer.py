import pytest
import torch

from driftwise.core import Optimizer, TrainingSettings, optimizer


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"optimizer": "adam", "weight_decay": 0.1}, torch.optim.Adam),
        ({"optimizer": "sgd", "momentum": 0.0}, torch.optim.SGD),
        ({"optimizer": "sgd", "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}, torch.optim.SGD),
    ],
)
def test_equals_torchs_with_skipped_steps_and_odd_layouts(settings, reference, traced, monkeypatch):
    monkeypatch.setattr(optimizer, "is_tracing", lambda: traced)
    ours, theirs = ([torch.nn.Parameter(torch.ones(3, 40, dtype=torch.float64)) for _ in range(2)] for _ in range(2))
    our_optimizer = Optimizer(ours, TrainingSettings(lr=0.1, **settings))
    their_optimizer = reference(theirs, lr=0.1, **{k: v for k, v in settings.items() if k != "optimizer"})
    for skip in (True, False, False, True, False):
        gradient = torch.randn(40, 3, dtype=torch.float64).T
        our_optimizer.step([None, gradient], torch.tensor(skip))
        if not skip:
            theirs[1].grad = gradient.contiguous()
            their_optimizer.step()
        torch.testing.assert_close(ours, theirs)
