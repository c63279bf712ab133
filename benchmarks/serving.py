"""Put `driftwise serve` under a bounded load on loopback, or kill it at random moments.

python benchmarks/serving.py load FOLDER
python benchmarks/serving.py kill FOLDER

FOLDER holds resnet20.safetensors, train.npz and corrupted/NAME.npz. Each camera posts the PNG files of one corruption,
and sends its next as soon as it has a reply. auto does most work on a stream's first images, so it is loaded twice:
with new streams, and with settled ones, which have seen 1,000 other images of their corruption.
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
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

# Imported once here, and not after every kill.
import driftwise.deploy.serve.server
from driftwise.cli import main as driftwise_main
from driftwise.models import load_model

FRAMES, SETTLING_IMAGES = 200, 1000
MOST_GROWTH_MB = 20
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


def camera(port, number, files, seconds):
    """(when, latency, whether it got the next row of its own stream) for each request."""
    name, end, log = f"camera{number}", time.monotonic() + seconds, []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        while (began := time.monotonic()) < end:
            try:
                status, text = request(connection, "POST", f"/streams/{name}/predict", files[len(log) % len(files)])
            except (OSError, http.client.HTTPException):
                return [*log, (began, np.nan, False)]
            right = status == 200 and json.loads(text)["item"] == f"{name}#{len(log)}"
            log.append((began, time.monotonic() - began, right))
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
        when, latency, right = np.array([entry for each in running for entry in each.result()]).T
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


def kill(options, files):
    draw, saved, during_writes = random.Random(options.seed), {}, 0
    with tempfile.TemporaryDirectory() as temporary:
        states = Path(temporary)
        for number in range(1, options.kills + 1):
            # Saves come as often as can be, so that some kills land in the middle of one.
            with server(options.folder, states, "--save-seconds", 0.001, "--max-batch", 1) as (process, port):
                if counts(port) != saved:
                    sys.exit("The server did not go on from the states in its folder.")
                with cameras(port, files, options.cameras, 30):
                    # A new process is slow over its first images, and until then has nothing to save.
                    deadline = time.monotonic() + 20
                    while counts(port) == saved and time.monotonic() < deadline:
                        time.sleep(0.1)
                    time.sleep(draw.uniform(0, 3))
                    process.kill()
            during_writes += any(states.glob("streams/.*"))
            before, saved = saved, in_own_process(open_states, options.folder, states)
            if any(saved.get(name, -1) < images for name, images in before.items()):
                sys.exit("A stream has lost what it had saved.")
            print(f"kill {number}: all {len(saved)} states open, with {sum(saved.values()):,} images", flush=True)
    print(
        f"Every state opened after each of {options.kills} kills. {during_writes} came while a file was being written."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=["load", "kill"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cameras", type=int, default=50)
    parser.add_argument("--methods", default="auto,source")
    parser.add_argument("--seconds", type=float, default=60, help="of load on each method")
    parser.add_argument("--save-seconds", type=float, default=10)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    (load if options.test == "load" else kill)(options, feeds(options.folder))


if __name__ == "__main__":
    main()
