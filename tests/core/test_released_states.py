"""State files of format 1, as a release wrote them. They must go on loading, so never write them again.

Each was saved after ten batches of the tiny network's stream, and its `extra` holds the logits of the next three.
"""

from pathlib import Path

import pytest
import torch
from tiny import stream_data, trained_net

import driftwise
from driftwise.methods import METHODS

FORMAT_1 = sorted((Path(__file__).parent / "states_format_1").glob("*.safetensors"))


def test_every_method_has_a_kept_state():
    assert {path.stem.split("-")[0] for path in FORMAT_1} == set(METHODS)


@pytest.mark.parametrize("path", FORMAT_1, ids=lambda path: path.stem)
def test_a_format_1_state_goes_on_as_it_did(path):
    adapter = driftwise.load(path, trained_net())
    logits = torch.stack([adapter(batch) for batch in stream_data()[0][20:23]])
    torch.testing.assert_close(logits, torch.tensor(adapter.extra["logits"]), atol=1e-3, rtol=0)
