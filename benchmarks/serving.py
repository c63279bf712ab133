"""Put `driftwise serve` under a bounded load on loopback, or end it at random moments under that load.

python benchmarks/serving.py load FOLDER
python benchmarks/serving.py kill FOLDER --cameras 200
python benchmarks/serving.py stop FOLDER --cameras 200

FOLDER holds resnet20.safetensors, train.npz and corrupted/NAME.npz. Each camera posts the PNG files of one corruption,
and sends its next as soon as it has a reply. auto does most work on a stream's first images, so it is loaded twice:
with new streams, and with settled ones, which have seen 1,000 other images of their corruption.

`kill` sends SIGKILL, and finds how far each stream is behind: the age of its oldest answered image that is not in its
file. `stop` sends SIGTERM, times the exit, and checks that the files hold the answered images and no others.
"""

import argparse
import http.client
import io
import itertools
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from PIL import Image

# Imported once here, and not after every kill.
import driftwise.deploy.serve.server
from driftwise.cli import main as driftwise_main
from driftwise.models import load_model

FRAMES, SETTLING_IMAGES = 200, 1000
MOST_GROWTH_MB, MOST_LATE_SECONDS, MOST_STOP_SECONDS = 20, 5, 8
processes = multiprocessing.get_context("fork")


def corruptions(folder):
    """Every third, since a stream has to settle on each."""
    return [np.load(path)["images"] for path in sorted((folder / "corrupted").glob("*.npz"))[::3]]


def feeds(folder):
    """For each corruption, its first images as files."""
    found = []
    for images in corruptions(folder):
        found.append([])
        for image in images[:FRAMES]:
            Image.fromarray(image).save(file := io.BytesIO(), "PNG")
            found[-1].append(file.getvalue())
    return found


def request(connection, method, path, body=None):
    connection.request(method, path, body)
    reply = connection.getresponse()
    return reply.status, reply.read().decode()


def get(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        return request(connection, "GET", path)[1]


def counts(port):
    return {stream["name"]: stream["images"] for stream in json.loads(get(port, "/streams"))["streams"]}


def run_server(words, output):
    os.environ.pop("DRIFTWISE_TOKEN", None)
    sys.stdout = os.fdopen(output, "w")
    sys.exit(driftwise_main(words))


@contextmanager
def server(folder, states, *flags):
    """The process and its port."""
    words = ["serve", "--model", "builtin:resnet20", "--weights", folder / "resnet20.safetensors", "--device", "cpu"]
    words += ["--source", folder / "train.npz", "--states", states, "--port", 0, *flags]
    reading, writing = os.pipe()
    process = processes.Process(target=run_server, args=(list(map(str, words)), writing))
    process.start()
    os.close(writing)
    with os.fdopen(reading) as output:
        try:
            address = re.search(r"http://127.0.0.1:(\d+)", output.readline()) or sys.exit("The server did not start.")
            yield process, int(address[1])
        finally:
            process.terminate()
            process.join()


class Reply(NamedTuple):
    began: float
    ended: float
    status: int
    """0 if the connection failed, and -1 if the body was not JSON."""
    item: str | None = None


def camera(port, number, files, seconds):
    """The reply to each request."""
    path, end, log = f"/streams/camera{number}/predict", time.monotonic() + seconds, []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        while (began := time.monotonic()) < end:
            try:
                status, text = request(connection, "POST", path, files[len(log) % len(files)])
                log.append(Reply(began, time.monotonic(), status, json.loads(text).get("item")))
            except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
                return [*log, Reply(began, np.nan, -isinstance(error, json.JSONDecodeError))]
            if status == 503:
                time.sleep(1)
    return log


@contextmanager
def cameras(port, files, count, seconds):
    with ThreadPoolExecutor(count) as threads:
        yield [threads.submit(camera, port, number, files[number % len(files)], seconds) for number in range(count)]


def load(options, files):
    print("| Method | Requests | Lost | Images/s | Median (ms) | p99 (ms) | Mean batch | CPU ms/image | Memory (MB) |")
    print("| --- |" + " ---: |" * 8)
    passed = []
    for method in options.methods.split(","):
        with tempfile.TemporaryDirectory() as states:
            passed.append(load_once(options, files, states, method, f"`{method}`"))
            if method == "auto":
                in_own_process(settle, options.folder, Path(states), options.cameras)
                passed.append(load_once(options, files, states, method, "`auto`, settled"))
    if not all(passed):
        sys.exit(f"A request was lost, a server failed, or its memory grew by more than {MOST_GROWTH_MB} MB.")


def load_once(options, files, states, method, title):
    """Print a row of the table, and say whether all went well."""
    with server(options.folder, states, "--method", method, "--save-seconds", options.save_seconds) as (process, port):
        # The first quarter warms up: every stream is made, and saved once.
        start, memory, cpu = time.monotonic() + options.seconds / 4, [], []
        with cameras(port, files, options.cameras, options.seconds) as running:
            for _ in range(4):
                time.sleep(options.seconds / 4)
                memory.append(psutil.Process(process.pid).memory_info().rss / 1e6)
                cpu.append(sum(psutil.Process(process.pid).cpu_times()[:2]))
        entries = [
            (reply.began, reply.ended - reply.began, reply.item == f"camera{number}#{index}")
            for number, log in enumerate(running)
            for index, reply in enumerate(log.result())
        ]
        when, latency, right = np.array(entries).T
        lost = max(int((right == 0).sum()), abs(len(right) - sum(counts(port).values())))
        metrics = dict(line.rsplit(" ", 1) for line in get(port, "/metrics").splitlines())
    batch = float(metrics["driftwise_batch_images_total"]) / float(metrics["driftwise_batches_total"])
    median, p99 = 1000 * np.nanpercentile(latency[when >= start], [50, 99])
    rate = (when >= start).sum() / (options.seconds * 3 / 4)
    figures = f"{len(right):,} | {lost} | {rate:.0f} | {median:.0f} | {p99:.0f} | {batch:.1f}"
    figures += f" | {1000 * (cpu[-1] - cpu[0]) / (when >= start).sum():.1f}"
    print(f"| {title} | {figures} | {', '.join(f'{each:.0f}' for each in memory)} |", flush=True)
    return not (lost or process.exitcode or memory[-1] - memory[0] > MOST_GROWTH_MB)


def in_own_process(function, *arguments):
    """A process that has used torch cannot fork, and this one has servers to start."""
    with processes.Pool(1) as pool:
        return pool.apply(function, arguments)


def shared_adapter(folder, states):
    return driftwise.load(
        states / "adapter.state", load_model("builtin:resnet20", folder / "resnet20.safetensors").module
    )


def settle(folder, states, count):
    """Replace each camera's state by one that has settled on its corruption."""
    adapter, each = shared_adapter(folder, states), corruptions(folder)
    for first, images in enumerate(each):
        pixels, name = torch.from_numpy(images[FRAMES:]).permute(0, 3, 1, 2), f"settling{first}"
        for batch in (*pixels[:SETTLING_IMAGES].split(10), *pixels[SETTLING_IMAGES:][:10].split(1)):
            adapter(batch, stream=name)
        later = itertools.cycle(pixels[SETTLING_IMAGES + 10 :].split(1))
        for number in range(first, count, len(each)):
            # A few more images for each camera, so that their audits do not all fall due at once.
            for image in itertools.islice(later, 3):
                adapter(image, stream=name)
            adapter.streams[name].save(states / f"streams/camera{number}.state")


def open_states(folder, states):
    """Each stream's number of images."""
    adapter = shared_adapter(folder, states)
    return {path.stem: adapter.streams.load(path.stem, path)["images"] for path in states.glob("streams/*.state")}


def interruptions(options, files, how):
    """Send the signal to one loaded server after another, all on one folder. For each, yield when it was sent, the
    seconds to the exit, the cameras' replies, and how many images each stream's file has gained."""
    draw, saved = random.Random(options.seed), {}
    with tempfile.TemporaryDirectory() as temporary:
        states = Path(temporary)
        for _ in range(options.kills):
            seconds = options.save_seconds + draw.uniform(0, options.save_seconds + 20)
            with server(options.folder, states, "--save-seconds", options.save_seconds) as (process, port):
                if counts(port) != saved:
                    sys.exit("The server did not go on from the states in its folder.")
                with cameras(port, files, options.cameras, seconds + 60) as running:
                    time.sleep(seconds)
                    sent = time.monotonic()
                    os.kill(process.pid, how)
                    process.join()
                    took = time.monotonic() - sent
            before, saved = saved, in_own_process(open_states, options.folder, states)
            names = [f"camera{number}" for number in range(options.cameras)]
            gained = [saved.get(name, 0) - before.get(name, 0) for name in names]
            if min(gained) < 0 or (how == signal.SIGTERM and process.exitcode):
                sys.exit("A stream has lost what it had saved, or the server failed.")
            yield sent, took, [log.result() for log in running], gained


def kill(options, files):
    furthest = 0
    for sent, _, logs, gained in interruptions(options, files, signal.SIGKILL):
        answered = [[reply.ended for reply in log if reply.status == 200] for log in logs]
        behind = max((sent - own[kept] for own, kept in zip(answered, gained, strict=True) if own[kept:]), default=0)
        furthest = max(furthest, behind)
        print(f"{sum(gained):,} of {sum(map(len, answered)):,} answered images kept, {behind:.1f} s behind", flush=True)
    print(f"Every state opened after each of {options.kills} kills. No stream was more than {furthest:.1f} s behind.")
    if furthest > options.save_seconds + MOST_LATE_SECONDS:
        sys.exit(f"That is more than {MOST_LATE_SECONDS} s past --save-seconds.")


def stop(options, files):
    longest = 0
    for _, took, logs, gained in interruptions(options, files, signal.SIGTERM):
        statuses, longest = Counter(reply.status for log in logs for reply in log), max(longest, took)
        print(f"gone after {took:.1f} s, with {statuses[200]:,} answered and {statuses[503]:,} refused", flush=True)
        if statuses.keys() - {0, 200, 503} or gained != [sum(reply.status == 200 for reply in log) for log in logs]:
            sys.exit("A reply was no answer and no refusal in JSON, or the files differ from what was answered.")
    print(f"The files held just the answered images after each of {options.kills} stops, in {longest:.1f} s at most.")
    if longest > MOST_STOP_SECONDS:
        sys.exit(f"That is more than {MOST_STOP_SECONDS} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=["load", "kill", "stop"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cameras", type=int, default=50)
    parser.add_argument("--methods", default="auto,source")
    parser.add_argument("--seconds", type=float, default=60, help="of load on each method")
    parser.add_argument("--save-seconds", type=float, default=10)
    parser.add_argument("--kills", type=int, default=10, help="or stops")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    {"load": load, "kill": kill, "stop": stop}[options.test](options, feeds(options.folder))


if __name__ == "__main__":
    main()
