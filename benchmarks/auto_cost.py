"""What `auto` with source data and the monitor costs, in plain eager passes of the same model on the same images.

    python benchmarks/auto_cost.py FOLDER resnet20 --batch-size 1

FOLDER is as for gauntlet.py. Each run is 1,500 frames under Gaussian noise, from a reset. The adapter and the plain
model run on one thread, in turns, and are timed by the CPU time that they take.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from gauntlet_models import NORMALIZATION, images, joined, normalized, trained
from gauntlet_streams import STREAMS, Part, Stream

import driftwise

FRAMES, LAST_FRAMES = 1500, 500
# The plain model does the same work on every batch, so it need not see them all.
PLAIN_EVERY = 3


def photographs(root: Path) -> Stream:
    """ResNet-18 at 224 px. Half of the photographs are the source, and the rest come in shuffled laps."""
    source = images(root, "photos/labels.csv", None, 224).take(slice(200))
    shown = images(root, "photos/labels.csv", None, 224, "gaussian_noise").take(slice(200, None))
    part = Part("gaussian_noise", joined(shown.shuffled(lap) for lap in range(8)))
    return Stream(trained(root, "timm:resnet18.a1_in1k"), source, [part])


CASES = {"resnet20": lambda root: STREAMS["corrupted_shuffled"](root, 0), "resnet18": photographs}


def seconds(runner, x) -> float:
    began = time.thread_time()
    runner(x)
    return time.thread_time() - began


def in_turns(adapter, plain, batches) -> np.ndarray:
    """The seconds of the adapter and of the plain model for each batch, or NaN where that did not run."""
    steps = []
    for number, x in enumerate(map(normalized, batches)):
        plain_seconds = np.nan if number % PLAIN_EVERY else seconds(plain, x)
        steps.append((seconds(adapter, x), plain_seconds))
    return np.array(steps).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", driftwise.DriftwiseWarning)
    torch.set_num_threads(1)
    stream = CASES[options.model](options.folder)
    source = normalized(stream.source.pixels), stream.source.labels
    adapter = driftwise.adapt(stream.model, source=source, normalization=NORMALIZATION, monitor=True)
    plain = torch.no_grad()(stream.model)
    plain(source[0][: options.batch_size])
    (part,) = (part for part in stream.parts if part.name == "gaussian_noise")

    print("".join(f"{title:>12}" for title in ("all", "last 500", "99th", "median", "plain ms")))
    for _ in range(options.runs):
        adapter.reset()
        own, frozen = in_turns(adapter, plain, part.images.pixels[:FRAMES].split(options.batch_size))
        last, usual = slice(-LAST_FRAMES // options.batch_size, None), np.nanmean(frozen)
        ratios = own.mean() / usual, own[last].mean() / np.nanmean(frozen[last]), *np.percentile(own, [99, 50]) / usual
        print("".join(f"{each:12.2f}" for each in (*ratios, 1000 * usual)), flush=True)


if __name__ == "__main__":
    main()
