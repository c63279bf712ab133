"""State files of format 1, as commit 3db9170 wrote them. They must go on loading, so never write them again.

Each was saved after some batches of the tiny network's stream. Its `extra` holds the logits of batches 20 to 22 and,
in some, the adapter's health and the logits of batch 20 after a reset. A name is the method's, then what sets it apart.
"""

from dataclasses import asdict
from pathlib import Path

import pytest
import released_methods
import torch
from tiny import layer_norm_net, stream_data, trained_net

import driftwise

FORMAT_1 = sorted((Path(__file__).parent / "states_format_1").glob("*.safetensors"))
BATCHES = stream_data()[0][20:23]


def load(path, stem):
    model = layer_norm_net() if "layernorm" in stem else trained_net()
    return driftwise.load(path, model, method=getattr(released_methods, stem.split("-")[0], None))


def test_every_released_method_has_a_kept_state():
    assert len({path.stem.split("-")[0] for path in FORMAT_1 if path.stem[0].islower()}) == 17


@pytest.mark.parametrize("path", FORMAT_1, ids=lambda path: path.stem)
def test_a_format_1_state_goes_on_as_it_did(path, tmp_path):
    opened = load(path, path.stem)
    opened.save(tmp_path / "again")
    for adapter in (opened, load(tmp_path / "again", path.stem)):
        expected = adapter.extra
        if "health" in expected:
            health = asdict(adapter.health)
            assert {name: health[name] for name in expected["health"]} == pytest.approx(expected["health"], abs=1e-4)
        logits = torch.stack([adapter(batch) for batch in BATCHES])
        torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-3, rtol=0)
        if "after_reset" in expected:
            adapter.reset()
            torch.testing.assert_close(adapter(BATCHES[0]), torch.tensor(expected["after_reset"]), atol=1e-3, rtol=0)
