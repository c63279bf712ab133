"""Every server here is real, on a free port of loopback. One is a process of its own; the rest are threads."""

import base64
import http.client
import io
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, fields
from urllib.parse import quote

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from pictures import MODEL, write_classes
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from scenes import Detector, Segmenter, scene
from tiny import stream_data, trained_net
from tritonclient.utils import InferenceServerException

import driftwise
from driftwise import DriftwiseError, DriftwiseWarning
from driftwise.cli import main
from driftwise.core.health.monitor import Health
from driftwise.data import Preprocessing, read
from driftwise.deploy.predict import Adaptation
from driftwise.deploy.serve import admission
from driftwise.deploy.serve.batcher import Batcher
from driftwise.deploy.serve.limits import Limits, Refusal
from driftwise.deploy.serve.listening import listen, read_token
from driftwise.deploy.serve.server import Server
from driftwise.deploy.serve.service import Record, Service
from driftwise.deploy.serve.state_folder import StateFolder
from driftwise.models import Classifier

CLEAN, NOISY = stream_data()[0][:13].flatten(0, 1), stream_data()[0][13:27].flatten(0, 1)
TENT = Adaptation(method="tent", settings={"lr": 0.01})
TOKEN = "0123456789abcdef"
# TENT makes every earlier image count in an answer, which these tests rely on.
pytestmark = pytest.mark.filterwarnings("ignore:tent relies on the statistics")


def png(image):
    Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def tent():
    return driftwise.adapt(trained_net(), "tent", lr=0.01, monitor=True)


def confidences(adapter, images):
    return pytest.approx([float(adapter(image[None]).softmax(1).max()) for image in images], abs=1e-4)


def make_service(folder, how=TENT, save_seconds=1000, module=None, **limits):
    model = Classifier(module or trained_net(), Preprocessing(), tuple("abcde"), 5, "tiny")
    states = StateFolder(folder)
    return Service(states.adapter(model, how), model, states, Limits(**limits), save_seconds)


class Client:
    def __init__(self, port, service=None):
        self.port, self.service = port, service

    def connection(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def __call__(self, method, path, body=None, **headers):
        with self.connection() as connection:
            connection.request(method, path, body, {name.replace("_", "-"): text for name, text in headers.items()})
            reply = connection.getresponse()
            is_json = reply.headers["content-type"] == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read().decode()

    def post(self, name, body, **headers):
        return self("POST", f"/streams/{quote(name, safe='')}/predict", body, **headers)

    def predict(self, name, image):
        status, row = self.post(name, png(image))
        assert status == 200, row
        return row

    def streams(self):
        return {stream["name"]: stream["images"] for stream in self("GET", "/streams")[1]["streams"]}

    def metrics(self):
        families = text_string_to_metric_families(self("GET", "/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {(each.name, *(each.labels[key] for key in sorted(each.labels))): each.value for each in samples}

    def triton(self):
        return triton.InferenceServerClient(f"127.0.0.1:{self.port}")


@contextmanager
def serving(folder, token=None, **options):
    with listen("127.0.0.1", 0, may_be_remote=False) as listener, StateFolder(folder).locked():
        server = Server(service := make_service(folder, **options), "tiny", token)
        with ThreadPoolExecutor(1) as thread:
            client, running = Client(listener.getsockname()[1], service), thread.submit(server.run, [listener])
            try:
                yield client
            finally:
                server.should_exit = True
                running.result()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("states"), megabytes=0.1, pixels=10_000, batch=4) as client:
        yield client


def infer(connection, values, stream, binary=True, **options):
    given = triton.InferInput("images", list(values.shape), "BYTES" if values.dtype == object else "FP32")
    return connection.infer("tiny", [given.set_data_from_numpy(values, binary)], sequence_id=stream, **options)


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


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
    assert "door" not in client.streams() and not client.service._folder.file("door").exists()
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


def test_a_full_queue_refuses_at_once_and_a_stalled_upload_frees_its_place(tmp_path, monkeypatch):
    with serving(tmp_path, queue=1, streams=1) as client:
        with client.connection() as stalled:
            stalled.request("POST", "/streams/a/predict", headers={"Content-Length": "10"})
            until(lambda: client.metrics()["driftwise_queue",] == 1)
            assert client.post("b", png(CLEAN[0]))[0] == 503
        until(lambda: client.metrics()["driftwise_queue",] == 0)
        with monkeypatch.context() as patch:
            patch.setattr(admission, "UPLOAD_SECONDS", 0.01)
            assert client.post("a", None, Content_Length="10")[0] == 408
        client.predict("a", CLEAN[0])
        status, reply = client.post("b", png(CLEAN[0]))
        assert status == 429 and "--max-streams" in reply["error"]


def test_one_stream_cannot_fill_the_queue_nor_two_take_the_last_place(tmp_path):
    batcher = Batcher(make_service(tmp_path, queue=4, streams=1))
    replies = [batcher.predict(name, CLEAN[:1]) for name in "aab"]
    with pytest.raises(Refusal, match="2 requests waiting"):
        batcher.predict("a", CLEAN[:1])
    with batcher.running():
        pass
    assert [reply.exception() and reply.exception().status for reply in replies] == [None, None, 429]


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


def fill(folder, names, **options):
    batcher = Batcher(make_service(folder, **options))
    with batcher.running():
        return [batcher.predict(name, NOISY[:1]).result() for name in names]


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
        ({"how": Adaptation(method="bn1")}, "tent"),
        ({"how": Adaptation(settings={"lr": 0.5})}, "lr=0.01"),
        ({"module": trained_net(torch.float64)}, "another model"),
        ({"streams": 1}, "--max-streams"),
    ],
)
def test_flags_that_contradict_the_folder_are_refused_and_lose_nothing(tmp_path, options, cause):
    fill(tmp_path, "ab")
    with pytest.raises(DriftwiseError, match=cause):
        make_service(tmp_path, **options)
    assert set(make_service(tmp_path).records) == {"a", "b"}


def test_the_timer_saves_and_tries_again_after_a_failure(tmp_path, caplog):
    batcher = Batcher(make_service(tmp_path, save_seconds=0.02))
    (tmp_path / "streams").write_text("a file where the folder should be")
    with batcher.running():
        batcher.predict("a", NOISY[:1]).result()
        until(lambda: batcher.service.failed_saves)
        (tmp_path / "streams").unlink()
        until((tmp_path / "streams" / "a.state").exists)
        adapter = driftwise.load(tmp_path / "adapter.state", trained_net())
        assert adapter.streams.load("a", tmp_path / "streams" / "a.state") == {"images": 1}
    assert "'a' was not saved" in caplog.text


def test_a_last_save_that_fails_is_an_error(tmp_path):
    (tmp_path / "streams").write_text("a file where the folder should be")
    with pytest.raises(DriftwiseError, match="could not be saved"):
        fill(tmp_path, "a")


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
