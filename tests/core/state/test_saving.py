from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from state_headers import edit_header
from tiny import ORACLES, TinyNet, source_data, stream_data, trained_net

import driftwise
from driftwise import DriftwiseError
from driftwise.methods import BN1

BATCHES, _ = stream_data()


@pytest.fixture
def saved(tmp_path):
    adapter = driftwise.adapt(trained_net(), "artta", source=source_data(), memory_size=10)
    adapter(BATCHES[0])
    adapter.save(tmp_path / "state.safetensors", extra={"frame": 10})
    return tmp_path / "state.safetensors"


def test_extra_values_come_back(saved):
    assert driftwise.load(saved, trained_net()).extra == {"frame": 10}


def test_the_file_has_the_usual_permissions(saved):
    (other := saved.with_name("other")).touch()
    assert saved.stat().st_mode == other.stat().st_mode


def test_a_state_saved_before_the_first_batch_loads(tmp_path):
    adapter = driftwise.adapt(trained_net(), "roid", seed=4)
    adapter.save(tmp_path / "state")
    loaded = driftwise.load(tmp_path / "state", trained_net())
    assert all(torch.equal(loaded(batch), adapter(batch)) for batch in BATCHES[:3])


@pytest.mark.parametrize("share", [0, 0.001, 0.3, 0.999])
def test_a_truncated_file_is_refused(saved, share):
    saved.write_bytes(saved.read_bytes()[: int(share * saved.stat().st_size)])
    with pytest.raises(DriftwiseError, match=r"state\.safetensors is cut short"):
        driftwise.load(saved, trained_net())


def test_damage_other_files_and_other_models_are_refused(saved):
    with pytest.raises(DriftwiseError, match="another model"):
        driftwise.load(saved, TinyNet())
    with pytest.raises(DriftwiseError, match="not an adapter state"):
        driftwise.load(ORACLES / "model.safetensors", trained_net())
    with pytest.raises(DriftwiseError, match="no state file"):
        driftwise.load(saved.parent, trained_net())
    content = bytearray(saved.read_bytes())
    content[-100] ^= 1
    saved.write_bytes(content)
    with pytest.raises(DriftwiseError, match="damaged"):
        driftwise.load(saved, trained_net())


def test_a_later_format_is_refused(saved):
    edit_header(saved, lambda header: header.update(version=99))
    with pytest.raises(DriftwiseError, match="Upgrade driftwise"):
        driftwise.load(saved, trained_net())


def test_damage_to_the_description_is_not_taken_for_another_model(saved):
    edit_header(saved, lambda header: header["model"].pop())
    with pytest.raises(DriftwiseError, match="damaged"):
        driftwise.load(saved, trained_net())


def test_a_failed_save_leaves_the_earlier_file(saved, monkeypatch):
    def full_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    adapter, before = driftwise.load(saved, trained_net()), saved.read_bytes()
    monkeypatch.setattr("driftwise.core.state.storage.save_file", full_disk)
    with pytest.raises(DriftwiseError, match="No space left"):
        adapter.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_code_of_ones_own_must_be_passed_again(tmp_path):
    class Own(BN1):
        pass

    driftwise.adapt(trained_net(), Own).save(tmp_path / "own")
    with pytest.raises(DriftwiseError, match=r"'own'\. Pass that one as method="):
        driftwise.load(tmp_path / "own", trained_net())
    driftwise.adapt(trained_net(), "roid", augmentation=torch.nn.Identity()).save(tmp_path / "views")
    with pytest.raises(DriftwiseError, match="augmentation="):
        driftwise.load(tmp_path / "views", trained_net())


def test_calls_from_several_threads_are_taken_one_by_one(tmp_path):
    shared, alone = (driftwise.adapt(trained_net(), "sar", lr=0.05) for _ in range(2))

    def call(number):
        shared.save(tmp_path / "state")
        return shared(BATCHES[30])

    with ThreadPoolExecutor(4) as pool:
        together = sorted(logits.flatten().tolist() for logits in pool.map(call, range(24)))
    assert together == sorted(alone(BATCHES[30]).flatten().tolist() for _ in range(24))
    assert driftwise.load(tmp_path / "state", trained_net()).name == "sar"


def test_the_export_keeps_what_was_gained():
    batches, labels = (part[27:] for part in stream_data())
    frozen = (trained_net()(batches.flatten(0, 1)).argmax(1) == labels.flatten()).float().mean()
    for method in ("bn1", "tent", "cotta", "artta"):
        adapter = driftwise.adapt(trained_net(), method, source=source_data())
        for batch in batches.repeat(3, 1, 1, 1, 1):
            adapter(batch)
        with pytest.warns(match="teacher") if method == "cotta" else torch.no_grad():
            exported = adapter.export()
        assert (exported(batches.flatten(0, 1)).argmax(1) == labels.flatten()).float().mean() > frozen + 0.3
