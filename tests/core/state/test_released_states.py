"""State files as 3db9170 (format 1) and d26abe9 (format 2) wrote them. They must go on loading, so never write them
again.

Each was saved after some batches of the tiny network's stream. Its `extra` holds the logits of batches 20 to 22 and,
in some, the adapter's health and the logits of batch 20 after a reset. A name is the method's, then what sets it apart.
"""

from dataclasses import asdict
from pathlib import Path

import pytest
import released_methods
import torch
from tiny import layer_norm_net, source_data, stream_data, trained_net

import driftwise

FORMAT_1 = sorted((Path(__file__).parent / "states_format_1").glob("*.safetensors"))
FORMAT_2 = Path(__file__).parent / "states_format_2"
UNNAMED = FORMAT_1 + [path for path in sorted(FORMAT_2.iterdir()) if not path.stem.endswith(("-streams", "-yard"))]
BATCHES = stream_data()[0][20:23]


def load(path, stem):
    model = layer_norm_net() if "layernorm" in stem else trained_net()
    return driftwise.load(path, model, method=getattr(released_methods, stem.split("-")[0], None))


def expect_health(health, expected):
    assert {name: asdict(health)[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def expect_answers(adapter, logits, expected, batches):
    """`auto` now learns from blocks, so it goes on from what it had learnt, and not to the same digits."""
    expected = torch.tensor(expected)
    if adapter.name != "auto":
        return torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    frozen = adapter.predictor.export()(batches.flatten(0, -4)).view_as(expected)
    allowed = (0.5 if adapter.has_source else 1) * (frozen - expected).abs().mean()
    assert (logits - expected).abs().mean() < allowed + 1e-4


def test_every_released_method_has_a_kept_state():
    assert len({path.stem.split("-")[0] for path in FORMAT_1 if path.stem[0].islower()}) == 17


@pytest.mark.parametrize("path", UNNAMED, ids=lambda path: f"{path.stem}-{path.parent.name[-1]}")
def test_a_state_goes_on_as_it_did(path, tmp_path):
    opened = load(path, path.stem)
    opened.save(tmp_path / "again")
    for adapter in (opened, load(tmp_path / "again", path.stem)):
        expected = adapter.extra
        if "health" in expected:
            expect_health(adapter.health, expected["health"])
        logits = torch.stack([adapter(batch) for batch in BATCHES])
        if path.stem != "auto-unused":
            expect_answers(adapter, logits, expected["logits"], BATCHES)
        if "after_reset" in expected or path.stem == "auto-unused":
            adapter.reset()
            if adapter.name == "auto":
                assert adapter.status() == "steady"
                assert not adapter.has_source or adapter.input_shift.power.source.all()
            else:
                expect_answers(adapter, adapter(BATCHES[0]), expected["after_reset"], BATCHES[0])


@pytest.mark.parametrize("method", ["auto", "tent"])
def test_named_streams_go_on_from_the_whole_file_and_from_their_own(method):
    whole = driftwise.load(FORMAT_2 / f"{method}-streams.safetensors", trained_net())
    made_anew = driftwise.adapt(trained_net(), method, guard=True, source=source_data() if method == "auto" else None)
    assert made_anew.streams.load("yard", FORMAT_2 / f"{method}-yard.safetensors") == whole.extra
    assert list(whole.streams) == ["yard", "gate"]
    for adapter, name, number in ((whole, "yard", 20), (whole, "gate", 30), (made_anew, "yard", 20)):
        if name == "yard":
            expect_health(adapter.streams[name].health, whole.extra["health"])
        logits = adapter(stream_data()[0][number], stream=name)
        expect_answers(adapter, logits, whole.extra["logits"][name], stream_data()[0][number])
