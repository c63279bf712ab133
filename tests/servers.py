"""Servers of the tiny network in threads, each on a free port of loopback, and a client for them."""

import http.client
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import quote

import pytest
import tritonclient.http as triton
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from tiny import stream_data, trained_net

import driftwise
from driftwise.data import Preprocessing
from driftwise.deploy.predict import Adaptation
from driftwise.deploy.serve.batcher import Batcher
from driftwise.deploy.serve.limits import Limits
from driftwise.deploy.serve.listening import listen
from driftwise.deploy.serve.server import Server
from driftwise.deploy.serve.service import Service
from driftwise.deploy.serve.state_folder import StateFolder
from driftwise.models import Classifier

CLEAN, NOISY = stream_data()[0][:13].flatten(0, 1), stream_data()[0][13:27].flatten(0, 1)
TENT = Adaptation(method="tent", settings={"lr": 0.01})


def png(image):
    Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def tent():
    return driftwise.adapt(trained_net(), "tent", lr=0.01, monitor=True)


def confidences(adapter, images):
    return pytest.approx([float(adapter(image[None]).softmax(1).max()) for image in images], abs=1e-4)


def make_service(folder, how=TENT, save_seconds=1000, module=None, **limits):
    model = Classifier(module or trained_net(), Preprocessing(), tuple("abcde"), 5, "tiny")
    with (states := StateFolder(folder)).locked():
        return Service(model, how, states, Limits(**limits), save_seconds)


class Client:
    def __init__(self, port, server=None):
        self.port, self.server, self.service = port, server, server and server.batcher.service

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
    with listen("127.0.0.1", 0, may_be_remote=False) as listener:
        server = Server(make_service(folder, **options), "tiny", token)
        with ThreadPoolExecutor(1) as thread:
            client, running = Client(listener.getsockname()[1], server), thread.submit(server.run, [listener])
            try:
                yield client
            finally:
                server.should_exit = True
                running.result()


def infer(connection, values, stream, binary=True, **options):
    given = triton.InferInput("images", list(values.shape), "BYTES" if values.dtype == object else "FP32")
    return connection.infer("tiny", [given.set_data_from_numpy(values, binary)], sequence_id=stream, **options)


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def counts(folder, **options):
    """Each stream's number of images, as the next start finds them."""
    return {name: record.images for name, record in make_service(folder, **options).records.items()}


def fill(folder, names, **options):
    batcher = Batcher(make_service(folder, **options))
    with batcher.running():
        return [batcher.predict(name, NOISY[:1]).result() for name in names]
