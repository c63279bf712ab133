"""What a server keeps on disk, and what it makes of its folder at the next start."""

import errno
import json
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pictures import dark_images, write_classes
from PIL import Image
from servers import NOISY, TENT, counts, fill, make_service, png, serving, tent, until
from state_headers import as_released, edit_header
from tiny import stream_data, trained_net

import driftwise
from driftwise import DriftwiseError, DriftwiseWarning
from driftwise.core.state import storage
from driftwise.data import Preprocessing
from driftwise.deploy.predict import Adaptation
from driftwise.deploy.serve.batcher import Batcher
from driftwise.deploy.serve.decoding import model_input
from driftwise.deploy.serve.limits import Limits, Refusal
from driftwise.deploy.serve.service import Step

# TENT makes every earlier image count in an answer, which these tests rely on.
pytestmark = pytest.mark.filterwarnings("ignore:tent relies on the statistics")


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


def failing_with(error):
    def fail(*given, **named):
        raise error

    return fail


def test_one_damaged_file_stops_no_other_stream(tmp_path):
    fill(tmp_path, "ab")
    (tmp_path / "streams" / "a.state").write_bytes(b"cut")
    with pytest.warns(DriftwiseWarning, match="'a' starts afresh"):
        assert [reply.rows[0]["item"] for reply in fill(tmp_path, "ab")] == ["a#0", "b#1"]
    assert (tmp_path / "streams" / "a.damaged1").read_bytes() == b"cut"
    whole = (tmp_path / "adapter.state").read_bytes()
    (tmp_path / "adapter.state").write_bytes(whole[:100])
    with pytest.warns(DriftwiseWarning, match="restored"):
        assert [reply.rows[0]["item"] for reply in fill(tmp_path, "ab")] == ["a#1", "b#2"]
    assert (tmp_path / "adapter.state").read_bytes() == whole


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"how": Adaptation(method="bn1")}, "'tent'. Give the same --method as then. Or pass --afresh-if-changed"),
        ({"how": Adaptation(settings={"lr": 0.5})}, "lr=0.01"),
        ({"module": trained_net(torch.float64)}, "another model. Give the same --model and --weights"),
        ({"streams": 1}, "--max-streams"),
    ],
)
def test_flags_that_contradict_the_folder_are_refused_and_lose_nothing(tmp_path, options, cause):
    fill(tmp_path, "ab")
    before = files(tmp_path)
    with pytest.raises(DriftwiseError, match=cause):
        make_service(tmp_path, **options)
    assert files(tmp_path) == before
    assert set(make_service(tmp_path).records) == {"a", "b"}


def test_without_the_adapters_files_the_streams_go_on_only_with_the_same_model(tmp_path):
    fill(tmp_path, "ab")
    for path in tmp_path.glob("adapter*"):
        path.unlink()
    before = files(tmp_path)
    with pytest.raises(DriftwiseError, match="--model and --weights"):
        make_service(tmp_path, module=trained_net(torch.float64))
    assert files(tmp_path) == before and counts(tmp_path) == {"a": 1, "b": 1}


@pytest.mark.parametrize("name", ["streams/b.state", "adapter.state"])
@pytest.mark.parametrize("cause", ["Permission denied", "Upgrade driftwise", "another model"])
def test_a_file_that_is_not_shown_to_be_damaged_stops_the_start_and_none_is_touched(tmp_path, monkeypatch, name, cause):
    fill(tmp_path, "ab")
    (tmp_path / "streams" / "a.state").write_bytes(b"cut")
    changes = {"Upgrade driftwise": {"version": 99}, "another model": {"model": []}}
    edit_header(tmp_path / name, lambda header: header.update(changes.get(cause, {}), checksum=None))
    before, opened = files(tmp_path), Path.open

    def forbidding(path, *given):
        if path == tmp_path / name and cause == "Permission denied":
            raise PermissionError(errno.EACCES, cause)
        return opened(path, *given)

    with monkeypatch.context() as patch, pytest.raises(DriftwiseError, match=cause):
        patch.setattr(Path, "open", forbidding)
        make_service(tmp_path)
    assert files(tmp_path) == before


def test_a_lack_of_memory_is_not_taken_for_damage(tmp_path, monkeypatch):
    fill(tmp_path, "a")
    before = files(tmp_path)
    monkeypatch.setattr("driftwise.core.state.streams.States.start", failing_with(MemoryError()))
    with pytest.raises(DriftwiseError, match="'a' cannot be loaded: MemoryError"):
        make_service(tmp_path)
    assert files(tmp_path) == before


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path, monkeypatch):
    fill(tmp_path, "a")
    monkeypatch.setattr("tempfile.TemporaryFile", failing_with(OSError(errno.EROFS, "Read-only file system")))
    with pytest.raises(DriftwiseError, match="streams: Read-only"):
        make_service(tmp_path)


@pytest.mark.parametrize("released", [False, True], ids=["with a digest", "of an earlier release"])
def test_replaced_source_images_are_refused(tmp_path, released):
    source, states = write_classes(tmp_path / "source", 10), tmp_path / "states"
    how = replace(TENT, source=str(source))
    fill(states, "a", how=how)
    if released:
        for path in states.rglob("*.state"):
            as_released(path)
    source.rename(tmp_path / "moved")
    with pytest.warns(DriftwiseWarning, match="--source is not read"):
        assert counts(states, how=how) == {"a": 1}
    for path in write_classes(source, 10).rglob("*.png"):
        Image.open(path).point(lambda value: value // 2).save(path)
    before = files(states)
    with pytest.raises(DriftwiseError, match="other images in --source"):
        make_service(states, how=how)
    assert files(states) == before
    write_classes(source, 10)
    assert counts(states, how=how) == counts(states, how=replace(how, source=str(tmp_path / "moved"))) == {"a": 1}


def test_after_retraining_one_flag_starts_afresh_once_and_keeps_the_old_files(tmp_path):
    fill(tmp_path, "ab")
    before, retrained = files(tmp_path), trained_net()
    retrained.fc.bias.data += 1
    options = {"how": replace(TENT, afresh_if_changed=True), "module": retrained}
    with pytest.warns(DriftwiseWarning, match="Starting afresh"), pytest.raises(DriftwiseError, match="speed"):
        make_service(tmp_path, replace(options["how"], settings={"speed": 1}), module=retrained)
    assert files(tmp_path) == before
    with pytest.warns(DriftwiseWarning, match="Starting afresh|kept in .*earlier1"):
        fill(tmp_path, "c", **options)
    assert counts(tmp_path, **options) == {"c": 1}
    assert files(tmp_path / "earlier1") == before and counts(tmp_path / "earlier1") == {"a": 1, "b": 1}


def test_every_due_stream_is_saved_while_answers_go_on_without_the_disk(tmp_path, monkeypatch):
    batcher, disk, write = Batcher(make_service(tmp_path, save_seconds=1e-9)), threading.Event(), storage.save_file
    monkeypatch.setattr(storage, "save_file", lambda *given: disk.wait(60) and write(*given))
    names, alone = "abcdefghij", tent()
    with batcher.running():
        for image in NOISY[:2]:
            assert all(reply.result(30).rows for reply in [batcher.predict(name, image[None]) for name in names])
            alone(image[None])
        assert not list(tmp_path.glob("streams/*.state"))
        disk.set()
        reader = driftwise.load(tmp_path / "adapter.state", trained_net()).streams
        for path in map(batcher.service.folder.file, names):
            until(lambda path=path: path.exists() and reader.load("any", path) == {"images": 2})
    assert torch.equal(make_service(tmp_path).adapter(NOISY[2:3], stream="j"), alone(NOISY[2:3]))


def test_ready_tells_of_failing_saves_until_one_succeeds(tmp_path, monkeypatch, caplog):
    with serving(tmp_path, save_seconds=0.02) as client:
        with monkeypatch.context() as patch:
            patch.setattr(storage, "save_file", failing_with(OSError(errno.ENOSPC, "No space left")))
            client.predict("a", NOISY[0])
            until(lambda: client("GET", "/v2/health/ready")[0] == 503)
            assert "cannot be saved" in client("GET", "/v2/models/tiny/ready")[1]["error"]
            assert client("GET", "/v2/health/live")[0] == 200 and client.metrics()["driftwise_failed_saves_total",]
        until(lambda: client("GET", "/v2/health/ready")[0] == 200)
        adapter = driftwise.load(tmp_path / "adapter.state", trained_net())
        assert adapter.streams.load("a", tmp_path / "streams" / "a.state") == {"images": 1}
    assert "'a' was not saved" in caplog.text


def test_a_last_save_that_fails_is_an_error(tmp_path, monkeypatch):
    batcher = Batcher(make_service(tmp_path))
    monkeypatch.setattr(storage, "save_file", failing_with(OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(DriftwiseError, match="could not be saved"), batcher.running():
        batcher.predict("a", NOISY[:1]).result()


def test_an_acknowledged_reset_drop_or_restart_outlasts_a_crash_even_on_a_full_disk(tmp_path, monkeypatch):
    fill(tmp_path, ["reset", "dropped", "restarted", "full", "stuck"])
    service = make_service(tmp_path)
    service.reset("reset")
    monkeypatch.setattr(storage, "save_file", failing_with(OSError(errno.ENOSPC, "No space left")))
    service.reset("full")
    service.drop("dropped")
    assert service.answer([Step("restarted", *model_input(NOISY[:2], Preprocessing(), Limits()), starts=True)])[0].rows
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", failing_with(OSError(errno.EROFS, "Read-only file system")))
        for action in (service.reset, service.drop):
            with pytest.raises(Refusal, match="Read-only"):
                action("stuck")
    assert service.records["stuck"].images == 1 and service.saver.failing == {"full", "stuck"}
    assert counts(tmp_path) == {"reset": 0, "stuck": 1}


def test_a_write_under_way_does_not_bring_a_dropped_stream_back(tmp_path, monkeypatch):
    fill(tmp_path, "a")
    service, write, written = make_service(tmp_path, save_seconds=0), storage.save_file, threading.Event()
    monkeypatch.setattr(storage, "save_file", lambda *given: (time.sleep(0.1), write(*given), written.set()))
    service.saver.note_change("a")
    service.saver.start_due()
    service.drop("a")
    assert written.is_set() and counts(tmp_path) == {}


def test_the_second_releases_folder_goes_on_behind_every_route_that_it_had(tmp_path):
    shutil.copytree(Path(__file__).with_name("states-format-2"), folder := tmp_path / "states")
    routes = json.loads((Path(__file__).parents[1] / "released_surface_2.json").read_text())["routes"]
    with serving(folder, how=Adaptation()) as client:
        assert client.streams() == {"Yard": 100, "gate": 1}
        rows = [client.predict("Yard", image) for image in dark_images()]
        labels = stream_data()[1][30:].flatten()
        frozen = (trained_net()(dark_images()).argmax(1) == labels).float().mean()
        assert (torch.tensor([row["prediction"] for row in rows]) == labels).float().mean() > frozen + 0.1
        assert (rows[-1]["item"], rows[-1]["status"]) == ("Yard#199", "adapting")
        tensor = {"name": "images", "shape": [1, *NOISY.shape[1:]], "datatype": "FP32", "data": NOISY[:1].tolist()}
        bodies = {"predict": png(NOISY[0]), "infer": json.dumps({"inputs": [tensor], "parameters": {"sequence_id": 1}})}
        for method, path in map(str.split, routes):
            assert client(method, path.replace("driftwise", "tiny"), bodies.get(path.split("/")[-1]))[0] == 200, path
