import pytest
import torch

from driftwise.core import Random


def test_draws_depend_on_the_seed_and_the_call_alone():
    first, again, other = Random(1), Random(1), Random(2)
    draws = first.uniform(100)
    assert torch.equal(draws, again.uniform(100))
    assert not torch.equal(draws, other.uniform(100))
    assert not torch.equal(draws, first.uniform(100))


def test_the_sequence_never_changes_so_that_saved_states_go_on_alike():
    assert Random(0).indices(5, 1000).tolist() == [436, 927, 620, 33, 72]


def test_uniform_draws_are_even_and_independent():
    random = Random(0)
    draws = torch.stack([random.uniform(400) for _ in range(400)])
    counts = draws.histc(100, 0, 1)
    assert ((counts - 1600).square() / 1600).sum() < 150  # chi-squared with 99 degrees of freedom, p = 0.001
    for a, b in ((draws[1:], draws[:-1]), (draws[:, 1:], draws[:, :-1]), (draws[:, ::2], draws[:, 1::2])):
        assert torch.stack([a.flatten(), b.flatten()]).corrcoef()[0, 1].abs() < 0.012


def test_the_distributions_have_their_moments():
    random = Random(3)
    normal = random.normal(200_000)
    assert normal.isfinite().all()
    assert (float(normal.mean()), float(normal.std())) == pytest.approx((0, 1), abs=0.01)
    assert float(random.chance(0.01, 500, 400).float().mean()) == pytest.approx(0.01, abs=0.001)
    orders = random.permutation(5000, 4)
    assert torch.equal(orders.sort().values, torch.arange(4).expand(5000, 4))
    assert orders.float().mean(0).tolist() == pytest.approx([1.5] * 4, abs=0.06)
