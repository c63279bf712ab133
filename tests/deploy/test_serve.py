"""Every server here is real, on a free port of loopback. One is a process of its own; the rest are threads."""

import base64
import io
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, fields

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from pictures import MODEL, write_classes
from PIL import Image
from scenes import Detector, Segmenter, scene
from servers import CLEAN, NOISY, Client, confidences, counts, infer, make_service, png, serving, tent, until
from tiny import trained_net
from tritonclient.utils import InferenceServerException

import driftwise
from driftwise import DriftwiseError
from driftwise.cli import main
from driftwise.core.health.monitor import Health
from driftwise.data import Preprocessing, read
from driftwise.deploy.predict import Adaptation
from driftwise.deploy.serve import admission
from driftwise.deploy.serve.batcher import Batcher
from driftwise.deploy.serve.decoding import model_input
from driftwise.deploy.serve.limits import Limits, Refusal
from driftwise.deploy.serve.listening import read_token
from driftwise.deploy.serve.service import Record

TOKEN = "0123456789abcdef"
# TENT makes every earlier image count in an answer, which these tests rely on.
pytestmark = pytest.mark.filterwarnings("ignore:tent relies on the statistics")


@pytest.fixture(autouse=True)
def batches_of_any_duration(monkeypatch):
    monkeypatch.setattr("driftwise.deploy.serve.batcher._BATCH_SECONDS", float("inf"))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("states"), megabytes=0.1, pixels=10_000, batch=4) as client:
        yield client


def test_two_cameras_get_the_answers_of_two_adapters_before_and_after_a_restart(tmp_path, capsys):
    source = write_classes(tmp_path / "source")
    flags = ["serve", *MODEL, "--classes", "a,b,c,d,e", "--states", str(tmp_path / "states"), "--port", "0"]
    found = {"clean": [], "noisy": []}

    def interleave(client, frames):
        with client.triton() as connection:
            for frame in frames:
                found["clean"].append(client.predict("clean", CLEAN[frame]))
                reply = infer(connection, np.array([png(NOISY[frame])], object), "noisy")
                found["noisy"].append(json.loads(reply.as_numpy("rows")[0]))

    command = [sys.executable, "-m", "driftwise", *flags, "--source", str(source), "--model-name", "tiny"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r"auto at http://127.0.0.1:(\d+)", process.stdout.readline())[1]
            interleave(Client(int(port)), range(25))
            assert main(flags) == 1
            assert "Another server is using" in capsys.readouterr().err
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
    with serving(tmp_path / "states", how=Adaptation()) as client:
        interleave(client, range(25, 40))

    data = read(source).for_model(tuple("abcde"), 5).joined().dataset(Preprocessing())
    for name, images in (("clean", CLEAN), ("noisy", NOISY)):
        adapter = driftwise.adapt(trained_net(), source=data, normalization=(0, 1), monitor=True)
        assert [row["confidence"] for row in found[name]] == confidences(adapter, images[:40])
        assert [row["item"] for row in found[name]] == [f"{name}#{number}" for number in range(40)]
        health = asdict(adapter.health)
        assert {field: found[name][-1][field] for field in health} == pytest.approx(health, abs=1e-3)
    assert found["noisy"][-1]["drift"] > found["clean"][-1]["drift"]


def test_a_reply_has_the_fields_of_a_row_of_predict(client, tmp_path):
    (tmp_path / "frame.png").write_bytes(png(NOISY[0]))
    flags = ["--classes", "a,b,c,d,e", "--method", "tent", "--set", "lr=0.01", "--out", str(tmp_path / "rows.jsonl")]
    assert main(["predict", *MODEL, "--data", str(tmp_path / "frame.png"), *flags]) == 0
    expected = json.loads((tmp_path / "rows.jsonl").read_text()) | {"item": "row#0"}
    row = client.predict("row", NOISY[0])
    assert {field: row[field] for field in expected} == pytest.approx(expected, abs=1e-4)


def test_streams_share_batches_by_size_and_each_keeps_its_order(tmp_path):
    batcher = Batcher(make_service(tmp_path))
    cameras = {"a": CLEAN[:5], "b": NOISY[:5], "small": NOISY[:5, :, :8, :10]}
    replies = {name: [batcher.predict(name, [png(image)]) for image in images] for name, images in cameras.items()}
    bad, out_of_range = batcher.predict("bad", [b"text"]), batcher.predict("wild", 100 * CLEAN[5:6])
    batcher.apply("a", batcher.service.reset)
    afresh = batcher.predict("a", [png(CLEAN[0])])
    with batcher.running():
        pass
    for name, images in cameras.items():
        assert [reply.result().rows[0]["confidence"] for reply in replies[name]] == confidences(tent(), images)
    assert afresh.result().rows == replies["a"][0].result().rows
    assert isinstance(bad.exception(), Refusal) and "normalisation" in str(out_of_range.exception())
    assert (batcher.passes, set(batcher.service.records)) == (2 * 5 + 1, set(cameras))


@pytest.mark.parametrize(("limits", "passes"), [({}, 1), ({"batch": 2}, 3), ({"pixels": 3 * 12 * 12}, 2)])
def test_a_batch_keeps_within_the_limits(tmp_path, limits, passes):
    batcher = Batcher(make_service(tmp_path, **limits))
    replies = [batcher.predict(name, CLEAN[:1]) for name in "abcde"]
    with batcher.running():
        pass
    assert all(reply.result().rows for reply in replies) and batcher.passes == passes


@pytest.mark.parametrize("kind", [Segmenter, Detector])
def test_each_request_gets_its_own_masks_or_boxes(tmp_path, kind):
    module = kind().eval()
    batcher = Batcher(make_service(tmp_path, Adaptation(method="norm"), module=module))
    cameras = {"two": (0, 3), "one": (6,), "tall": (1,)}
    files = {name: [png(Preprocessing()(scene(n)[0])) for n in numbers] for name, numbers in cameras.items()}
    replies = {name: batcher.predict(name, own) for name, own in files.items()}
    with batcher.running():
        pass
    for name, numbers in cameras.items():
        for row, (_, mask, boxes) in zip(replies[name].result().rows, map(scene, numbers), strict=True):
            row = json.loads(json.dumps(row))
            if kind is Segmenter:
                assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(row["mask"]))), mask)
            else:
                assert sorted((n, *box) for n, box in zip(row["prediction"], row["boxes"], strict=True)) == boxes


def test_streams_are_listed_inspected_reset_and_dropped(client):
    first, second = (client.predict("door", image) for image in NOISY[:2])
    health = {field.name: second[field.name] for field in fields(Health)}
    assert client("GET", "/streams/door") == (200, {"name": "door", "images": 2, **health})
    assert client.metrics()["driftwise_stream_drift", "door"] == second["drift"]
    assert client("POST", "/streams/door/reset")[0] == 200
    assert client.streams()["door"] == 0 and client.predict("door", NOISY[0]) == first
    assert client("DELETE", "/streams/door")[0] == 200
    assert "door" not in client.streams() and not client.service.folder.file("door").exists()
    assert not any("door" in key for key in client.metrics())
    for method, path in (("GET", "/streams/door"), ("DELETE", "/streams/door"), ("POST", "/streams/door/reset")):
        assert client(method, path)[0] == 404


def test_metrics_show_numbers_as_gauges_and_words_as_labels(client, monkeypatch):
    monkeypatch.setitem(client.service.records, "made", Record(3, {"status": "steady", "level": 0.5, "unknown": None}))
    assert client("GET", "/nothing")[0] == 404
    metrics = client.metrics()
    assert {key: value for key, value in metrics.items() if "made" in key} == {
        ("driftwise_stream_images", "made"): 3,
        ("driftwise_stream_status", "steady", "made"): 1,
        ("driftwise_stream_level", "made"): 0.5,
    }
    client.predict("counted", CLEAN[0])
    key = ("driftwise_requests_total", "200", "predict")
    assert client.metrics()[key] == metrics.get(key, 0) + 1


def test_metrics_show_each_streams_own_status(tmp_path):
    with serving(tmp_path, how=Adaptation()) as client:
        rows = {"yard": client.predict("yard", CLEAN[0]), "door": client.predict("door", 0 * CLEAN[0])}
        statuses = {key[1:]: value for key, value in client.metrics().items() if key[0] == "driftwise_stream_status"}
    assert rows["door"]["status"] == "input unusable" != rows["yard"]["status"]
    assert statuses == {(row["status"], name): 1 for name, row in rows.items()}


def test_the_estimated_accuracy_reaches_replies_and_metrics(tmp_path):
    with serving(tmp_path / "states", how=Adaptation(source=str(write_classes(tmp_path / "source")))) as client:
        estimates = (client.predict("yard", image)["estimated_accuracy"] for image in CLEAN)
        assert next(estimates) is None and (first := next(filter(None, estimates))) > 50
        assert client.metrics()["driftwise_stream_estimated_accuracy", "yard"] == first


def test_a_bad_image_is_refused_with_the_cause_and_changes_nothing(client):
    whole, rows = png(NOISY[1]), [client.predict("refusing", NOISY[0])]
    for body, status, cause in [
        (b"", 400, "0 bytes sent are no image"),
        (b'--form\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + whole, 400, "--data-binary"),
        (whole[: len(whole) // 2], 400, "truncated"),
        (png(torch.zeros(3, 101, 100)), 413, "10,100 pixels"),
        (bytes(100_001), 413, "0.1 MB"),
        (iter([bytes(60_000)] * 2), 413, "0.1 MB"),
    ]:
        found, reply = client.post("refusing", body)
        assert found == status and cause in reply["error"]
    assert client.post("refusing", whole, Content_Encoding="gzip")[0] == 415
    assert client.post("refusing", None, Content_Length=str(10**12))[0] == 413
    assert client.post("unborn", b"text")[0] == 400 and "unborn" not in client.streams()
    rows.append(client.predict("refusing", NOISY[1]))
    assert [row["confidence"] for row in rows] == confidences(tent(), NOISY[:2])


def stall(client, path, stack):
    connection = stack.enter_context(client.connection())
    connection.request("POST", path, b"begun", {"Content-Length": "100"})
    return connection


def test_a_full_queue_refuses_at_once_and_a_stalled_upload_frees_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "_STALL_SECONDS", 1000)
    with serving(tmp_path, queue=1, streams=1) as client:
        with ExitStack() as stack:
            stall(client, "/streams/a/predict", stack)
            until(lambda: client.metrics()["driftwise_queue",] == 1)
            assert client.post("b", png(CLEAN[0]))[0] == 503
        until(lambda: client.metrics()["driftwise_queue",] == 0)
        with monkeypatch.context() as patch:
            patch.setattr(admission, "UPLOAD_SECONDS", 0.01)
            assert client.post("a", None, Content_Length="10")[0] == 408
        client.predict("a", CLEAN[0])
        status, reply = client.post("b", png(CLEAN[0]))
        assert status == 429 and "--max-streams" in reply["error"]


def test_one_streams_requests_take_half_the_queue_at_most(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "_STALL_SECONDS", 1000)
    with serving(tmp_path, queue=4) as client, ExitStack() as stack, client.triton() as connection:
        for _ in range(2):
            stall(client, "/streams/a/predict", stack)
        until(lambda: client.metrics()["driftwise_queue",] == 2)
        assert client.post("a", png(CLEAN[0]))[0] == 429
        with pytest.raises(InferenceServerException, match="2 requests waiting"):
            infer(connection, CLEAN[:1].numpy(), "a")
        assert client.predict("b", CLEAN[0])["item"] == "b#0"


@pytest.mark.parametrize("path", ["/streams/other/predict", "/streams/good/predict", "/v2/models/tiny/infer"])
def test_a_stalled_upload_gives_way_to_a_request_that_needs_its_place(tmp_path, monkeypatch, path):
    monkeypatch.setattr(admission, "_STALL_SECONDS", 0)
    with serving(tmp_path, queue=1) as client, ExitStack() as stack:
        stalled = stall(client, path, stack)
        until(lambda: client.metrics()["driftwise_queue",] == 1)
        assert client.predict("good", CLEAN[0])["item"] == "good#0"
        assert stalled.getresponse().status == 408


def test_two_streams_cannot_both_take_the_last_place(tmp_path):
    batcher = Batcher(make_service(tmp_path, streams=1))
    replies = [batcher.predict(name, CLEAN[:1]) for name in "aab"]
    with batcher.running():
        pass
    assert [reply.exception() and reply.exception().status for reply in replies] == [None, None, 429]


def test_a_slow_model_takes_small_batches_and_the_streams_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr("driftwise.deploy.serve.batcher._BATCH_SECONDS", 0)
    batcher, order = Batcher(make_service(tmp_path)), []
    for name in "aaabbc":
        batcher.predict(name, CLEAN[:1]).add_done_callback(lambda _, name=name: order.append(name))
    with batcher.running():
        pass
    assert (batcher.passes, "".join(order)) == (6, "abcaba")


def test_pixels_are_counted_as_they_are_once_resized():
    strip, preprocessing = png(torch.zeros(3, 1, 70_000)), Preprocessing(size=32)
    with pytest.raises(Refusal, match="71,680,000 pixels"):
        model_input([strip], preprocessing, Limits())
    with pytest.raises(Refusal, match="2,048 pixels"):
        model_input([png(CLEAN[0])] * 2, preprocessing, Limits(pixels=2000))


def test_a_stop_saves_first_and_refuses_in_json_what_it_does_not_learn(tmp_path, monkeypatch):
    monkeypatch.setattr("driftwise.deploy.serve.server._ANSWER_SECONDS", 0)
    monkeypatch.setattr("driftwise.deploy.serve.server._SEND_SECONDS", 60)
    running = threading.Event()
    with ExitStack() as stack, ThreadPoolExecutor(3) as cameras, serving(tmp_path) as client:
        answer, batcher = client.service.answer, client.server.batcher

        def until_stopping(steps):
            running.set()
            until(lambda: batcher._deadline)
            return answer(steps)

        client.predict("earlier", NOISY[0])
        monkeypatch.setattr(client.service, "answer", until_stopping)
        replies = [cameras.submit(client.post, "running", png(NOISY[0]))]
        running.wait(60)
        replies += [cameras.submit(client.post, name, png(NOISY[1])) for name in ("earlier", "new")]
        stalled = stall(client, "/streams/stalled/predict", stack)
        until(lambda: client.metrics()["driftwise_queue",] == 4)
        client.server.should_exit = True
        cut_off = stalled.getresponse()
        assert cut_off.status == 503 and "stopping" in json.load(cut_off)["error"]
    assert [reply.result()[0] for reply in replies] == [200, 503, 503]
    assert "stopping" in replies[1].result()[1]["error"]
    assert counts(tmp_path) == {"earlier": 1, "running": 1}


def test_names_stay_text_through_files_metrics_and_a_restart(tmp_path):
    names = ["../../up", "Yard", "yard", 'a"} 1 \\', "%79ard", ".hidden", "café", "é" * 32, "a/predict"]
    with serving(tmp_path / "states") as client:
        for name in [*names, "cafe\u0301"]:
            client.predict(name, CLEAN[0])
        for unfit in ("a%00", "a%1B[2J", "%FF", "x" * 65, ""):
            assert client("POST", f"/streams/{unfit}/predict", png(CLEAN[0]))[0] == 400
    files = {path.name.lower() for path in (tmp_path / "states" / "streams").iterdir()}
    assert len(files) == len(names) and [path.name for path in tmp_path.iterdir()] == ["states"]
    with serving(tmp_path / "states") as client:
        assert client.streams() == dict.fromkeys(names, 1) | {"café": 2}
        assert {key[1] for key in client.metrics() if key[0] == "driftwise_stream_images"} == set(names)


def test_a_failing_model_gets_a_500_and_the_server_goes_on(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(client.service.adapter, "forward", lambda *given, **named: 1 / 0)
        status, reply = client.post("failing", png(CLEAN[0]))
    assert status == 500 and "ZeroDivisionError" in reply["error"]
    assert client.predict("failing", CLEAN[0])["item"] == "failing#0"


def test_tritonclient_gets_health_metadata_and_logits(client):
    adapter = tent()
    with client.triton() as connection:
        assert connection.is_server_live() and connection.is_server_ready() and connection.is_model_ready("tiny", "1")
        assert not connection.is_model_ready("other") and not connection.is_model_ready("tiny", "2")
        assert connection.get_server_metadata()["version"] == driftwise.__version__
        described = connection.get_model_metadata("tiny")
        assert described["inputs"] == [{"name": "images", "datatype": "FP32", "shape": [-1, 3, -1, -1]}]
        for batch, binary in zip(NOISY[:8].split(4), (True, False), strict=True):
            outputs = [triton.InferRequestedOutput(each["name"], binary) for each in described["outputs"]]
            reply = infer(connection, batch.numpy(), 7, binary, outputs=outputs, request_id="mine")
            expected = adapter(batch)
            np.testing.assert_allclose(reply.as_numpy("logits"), expected, atol=1e-4)
            assert [json.loads(row)["prediction"] for row in reply.as_numpy("rows")] == expected.argmax(1).tolist()
            assert reply.get_response()["id"] == "mine"
    assert client.streams()["7"] == 8


def test_a_sequence_starts_afresh_and_ends_unless_its_request_is_refused(client):
    first, second, adapter = NOISY[:2].numpy(), NOISY[2:4].numpy(), tent()
    expected = [adapter(NOISY[:2]), adapter(NOISY[2:4])]
    with client.triton() as connection:
        infer(connection, first, "sequence", sequence_start=True)
        with pytest.raises(InferenceServerException, match="normalisation"):
            infer(connection, 255 * first, "sequence", sequence_start=True, sequence_end=True)
        np.testing.assert_allclose(infer(connection, second, "sequence").as_numpy("logits"), expected[1], atol=1e-4)
        again = infer(connection, first, "sequence", sequence_start=True, sequence_end=True)
        np.testing.assert_allclose(again.as_numpy("logits"), expected[0], atol=1e-4)
    assert "sequence" not in client.streams()


@pytest.mark.parametrize(
    ("tensor", "more", "cause"),
    [
        ({}, {"parameters": {}}, "sequence_id"),
        ({}, {"outputs": [{"name": "labels"}]}, "logits or rows"),
        ({"name": "input0"}, {}, "'images'"),
        ({"datatype": "INT64"}, {}, "FP32"),
        ({"shape": [1, 2, 2, 3]}, {}, "[-1, 3, -1, -1]"),
        ({"shape": [1, 3, 10**30, 2]}, {}, "fill the shape"),
        ({"shape": [0, 3, 2, 2]}, {}, "inputs.0.shape.0"),
        ({"shape": [5, 3, 2, 2]}, {}, "--max-batch"),
        ({"data": np.zeros((1, 2, 2, 3)).tolist()}, {}, "channels first"),
        ({"datatype": "BYTES", "shape": [1], "data": ["a"]}, {}, "base64"),
        ({"datatype": "BYTES", "shape": [2], "data": ["YQ=="]}, {}, "2 files"),
        ({}, {"outputs": [{"name": "rows", "parameters": {"classification": 1}}]}, "class_count"),
        ({"data": ["0.5"] * 12}, {}, "fill the shape"),
        ({"data": [float("nan")] * 12}, {}, "NaN"),
        ({"parameters": {"binary_data_size": 48}}, {}, "binary_data_size"),
        ({"datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 0}}, {}, "1 files"),
    ],
)
def test_a_bad_inference_request_is_refused_with_the_cause(client, tensor, more, cause):
    given = {"name": "images", "datatype": "FP32", "shape": [1, 3, 2, 2], "data": [0.5] * 12} | tensor
    body = json.dumps({"inputs": [given], "parameters": {"sequence_id": "malformed"}} | more)
    status, reply = client("POST", "/v2/models/tiny/infer", body)
    assert status in (400, 413) and cause in reply["error"] and "malformed" not in client.streams()


@pytest.mark.parametrize(
    "tensor",
    [
        {"datatype": "BYTES", "shape": [1], "data": [base64.b64encode(png(NOISY[0])).decode()]},
        *(
            {"datatype": "FP32", "shape": [1, 3, 12, 12], "data": NOISY[0].reshape(nesting).tolist()}
            for nesting in [(1, 3, 12, 12), (3, 12, 12), (1, 3, -1), (1, -1)]
        ),
    ],
    ids=["base64", "nested", "one image", "flat channels", "flat images"],
)
def test_json_may_hold_files_nested_numbers_and_nulls(client, tensor):
    parameters = {"sequence_id": "json", "sequence_start": True, "sequence_end": None}
    given = {"name": "images", "parameters": None} | tensor
    body = json.dumps({"id": None, "inputs": [given], "outputs": None, "parameters": parameters})
    status, reply = client("POST", "/v2/models/tiny/infer", body)
    assert status == 200
    np.testing.assert_allclose(reply["outputs"][0]["data"], tent()(NOISY[:1])[0], atol=1e-4)


@pytest.mark.parametrize(("asked", "given", "binary"), [(2, 2, True), (9, 5, False)])
def test_class_count_gives_the_best_classes(client, asked, given, binary):
    outputs = [triton.InferRequestedOutput("logits", binary, class_count=asked)]
    with client.triton() as connection:
        found = infer(connection, NOISY[:3].numpy(), "best", outputs=outputs, sequence_start=True).as_numpy("logits")
    values, indices = tent()(NOISY[:3]).topk(given)
    parts = np.array([[text.split(":") for text in row] for row in found.astype(str)])
    np.testing.assert_allclose(parts[..., 0].astype(float), values, atol=1e-4)
    assert parts[..., 1:].tolist() == [[[str(index), "abcde"[index]] for index in row] for row in indices.tolist()]


def test_a_token_guards_all_but_the_health_probes(tmp_path, client):
    assert client.post("page", png(CLEAN[0]), Origin="null")[0] == 403
    routes = ["GET /streams", "GET /metrics", "GET /v2", "POST /v2/models/tiny/infer", "DELETE /streams/a"]
    with serving(tmp_path, token=TOKEN) as guarded:
        assert guarded.post("a", png(CLEAN[0]), Authorization=f"Bearer {TOKEN}")[0] == 200
        for route in [*routes, "POST /streams/a/predict", "POST /streams/a/reset"]:
            assert guarded(*route.split())[0] == guarded(*route.split(), Authorization="Bearer wröng")[0] == 401
        assert guarded("GET", "/v2/health/ready")[0] == 200


def test_a_token_is_read_as_editors_save_it(tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    assert read_token(tmp_path / "token") == TOKEN
    monkeypatch.setenv("DRIFTWISE_TOKEN", "")
    with pytest.raises(DriftwiseError, match="16 or more"):
        read_token(None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--no-token"),
        (["--port", "70000"], "--port cannot"),
        (["--max-queue", "0"], "--max-queue"),
        (["--save-seconds", "nan"], "--save-seconds"),
        (["--token-file", "absent"], "Cannot read a token"),
    ],
)
def test_bad_flags_are_refused_before_anything_listens(tmp_path, capsys, monkeypatch, flags, cause):
    monkeypatch.setattr("socket.create_server", lambda *given, **named: pytest.fail("it listened"))
    assert main(["serve", *MODEL, "--states", str(tmp_path / "states"), *flags]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "states").exists()


def test_a_port_in_use_and_a_file_as_the_folder_are_named(client, tmp_path, capsys):
    (tmp_path / "file").touch()
    for port, cause in ((client.port, "Cannot listen"), (0, "Choose another --states")):
        assert main(["serve", *MODEL, "--states", str(tmp_path / "file"), "--port", str(port)]) == 1
        assert cause in capsys.readouterr().err
