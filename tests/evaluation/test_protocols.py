from dataclasses import replace

import numpy as np
import pytest
import torch
from small_runs import DOMAINS, small_run, write_data
from tiny import stream_data, trained_net
from torch import nn

import driftwise
from driftwise.data import Preprocessing, read
from driftwise.errors import DriftwiseError
from driftwise.evaluation import score
from driftwise.evaluation.loop import evaluate
from driftwise.evaluation.protocols import Pass
from driftwise.runs.execute import execute
from driftwise.runs.setup import Loader
from driftwise.runs.spec import Run

LEARNING = {"lr": 0.05}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def by_hand(reset):
    adapter, answers = driftwise.adapt(trained_net(), "tent", **LEARNING), []
    for rows in DOMAINS.values():
        if reset:
            adapter.reset()
        answers += [adapter(batch) for batch in stream_data()[0].flatten(0, 1)[rows].split(10)]
    return torch.cat(answers).softmax(1).numpy()


@pytest.mark.parametrize("protocol", ["continual", "reset"])
def test_a_run_stores_what_a_plain_loop_predicts(files, tmp_path, protocol):
    run = small_run(files, "tent", settings=LEARNING, protocol=protocol, keep_probabilities=True, monitor=True)
    stored = execute(run, tmp_path).predictions().to_pydict()
    expected = by_hand(reset=protocol == "reset")
    np.testing.assert_allclose(stored["probabilities"], expected, atol=1e-5)
    np.testing.assert_allclose(stored["confidence"], expected.max(1), atol=1e-5)
    assert stored["prediction"] == expected.argmax(1).tolist()
    assert stored["domain"] == ["clean"] * 45 + ["noisy"] * 60 + ["dark"] * 40
    assert not np.allclose(expected, by_hand(reset=protocol != "reset"), atol=0.01)


def test_probes_leave_the_adapter_as_it_was(files, tmp_path):
    plain = small_run(files, "tent", settings=LEARNING, order="shuffled")
    probed = execute(replace(plain, protocol="short_term", order=None), tmp_path / "probed")
    rows = probed.predictions().to_pylist()
    confidences = execute(plain, tmp_path / "plain").predictions()["confidence"].to_pylist()
    assert [row["confidence"] for row in rows if not row["probe"]] == confidences
    assert [(column.epoch, column.probe) for column in probed.scores.columns] == [
        (0, True),
        *[(1, False)] * 3,
        (1, True),
    ]
    before, after = rows[:20], rows[-20:]
    assert [row["item"] for row in before] == [row["item"] for row in after]
    right = [sum(row["label"] == row["prediction"] for row in probe) for probe in (before, after)]
    assert probed.scores.forget_rate == pytest.approx(100 * (right[0] - right[1]) / 20)
    assert probed.steps.positions[-1] == 145


def test_the_probe_is_held_out_from_the_source_data(files):
    setup = Loader().setup(small_run(files, "artta", protocol="short_term"))
    assert (len(setup.data.source), len(setup.probe)) == (180, 20)
    assert not set(setup.data.source.items) & set(setup.probe.items)


def test_long_term_reshuffles_each_epoch_and_probes_after_it(files, tmp_path):
    result = execute(small_run(files, "bn1", protocol="long_term", epochs=3), tmp_path)
    rows = result.predictions().to_pylist()
    epochs = [[row["item"] for row in rows if row["epoch"] == epoch and not row["probe"]] for epoch in (1, 2, 3)]
    assert len({tuple(items) for items in epochs}) == 3
    assert sorted(epochs[0]) == sorted(epochs[2])
    assert len(result.scores.probe_accuracies) == 4
    assert result.scores.forget_rate == 0
    assert [name for _, name in result.steps.borders] == [*DOMAINS] * 3


def test_a_mixed_stream_is_scored_by_each_images_own_domain(files, tmp_path):
    given = execute(small_run(files), tmp_path / "given").scores
    mixed = execute(small_run(files, order="mixed,laps:2", data={"night": ("dark",)}), tmp_path / "mixed").scores
    assert [(name, tally.images) for name, tally in mixed.domains.items()] == [
        ("clean", 90),
        ("noisy", 120),
        ("dark", 80),
    ]
    assert mixed.day_and_night() == pytest.approx(
        (given.pooled(["clean", "noisy"]).accuracy, given.domains["dark"].accuracy)
    )


def test_a_limit_keeps_the_start_of_each_ordered_domain(files, tmp_path):
    whole = execute(small_run(files, order="shuffled"), tmp_path / "whole").predictions()["item"].to_pylist()
    part = execute(small_run(files, order="shuffled", data={"limit": 7}), tmp_path / "part")
    assert part.predictions()["item"].to_pylist() == whole[:7] + whole[45:52] + whole[105:112]


def test_scoring_in_memory_agrees_with_a_stored_run(files, tmp_path):
    stored = execute(small_run(files, "tent", settings=LEARNING, order="gradual"), tmp_path).scores
    stream = read(files / "stream", domains=list(DOMAINS)).stream("gradual")
    scores = score(driftwise.adapt(trained_net(), "tent", **LEARNING), stream)
    assert [(name, tally.right) for name, tally in scores.domains.items()] == [
        (name, tally.right) for name, tally in stored.domains.items()
    ]
    assert scores.calibration_error == pytest.approx(stored.calibration_error)


def test_one_logit_is_the_odds_of_the_second_class():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1))
    images = stream_data()[0][0]
    stream = read((images, torch.arange(10) % 2)).stream("given")
    (record,) = evaluate(driftwise.adapt(model, "source"), [Pass(stream)], Preprocessing(), 10)
    torch.testing.assert_close(record.probabilities[:, 1:], model(images).sigmoid().detach())


def test_a_bad_frame_is_stored_as_unanswered(files, tmp_path):
    images, labels = (part[0].numpy().copy() for part in stream_data())
    images[3] = np.nan
    np.savez(tmp_path / "frames.npz", images=images, labels=labels)
    run = small_run(files, "bn1", data={"path": str(tmp_path / "frames.npz"), "domains": ()})
    with pytest.warns(driftwise.DriftwiseWarning, match="NaN"):
        predictions = execute(run, tmp_path / "out").predictions()["prediction"].to_pylist()
    assert [row for row, prediction in enumerate(predictions) if prediction < 0] == [3]


def test_a_description_refuses_unknown_keys(files):
    values = small_run(files).to_dict()
    assert Run.from_dict(values) == small_run(files)
    with pytest.raises(DriftwiseError, match="limt"):
        Run.from_dict({**values, "data": {"path": "x", "limt": 3}})
    with pytest.raises(DriftwiseError, match="batch size cannot be 0"):
        Run.from_dict({**values, "batch_size": 0})
