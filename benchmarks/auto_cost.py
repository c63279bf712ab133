"""What `auto` with health costs, uncompiled, in plain forward passes of the same model on the same shifted images.

    python benchmarks/auto_cost.py FOLDER resnet20 --batch-size 1
    python benchmarks/auto_cost.py FOLDER resnet18 --domains 1 --then-singly 200

FOLDER is as for gauntlet.py. A domain is 1,500 images under one corruption. The adapter and the plain model run on one
thread, in turns, and are timed by the CPU time that they take. A ratio is of mean times, so that the audits count.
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

DOMAIN_IMAGES = 1500
# The plain model does the same work on every batch, so it need not see them all.
PLAIN_EVERY = 3


def photographs(root: Path) -> Stream:
    """ResNet-18 at 224 px. Half of the photographs are the source, and the rest come in shuffled laps."""
    source, parts = images(root, "photos/labels.csv", None, 224).take(slice(200)), []
    for name in ("gaussian_noise", "contrast"):
        shown = images(root, "photos/labels.csv", None, 224, name).take(slice(200, None))
        parts.append(Part(name, joined(shown.shuffled(lap) for lap in range(8)).take(slice(DOMAIN_IMAGES))))
    return Stream(trained(root, "timm:resnet18.a1_in1k"), source, parts)


CASES = {"resnet20": lambda root: STREAMS["corrupted_shuffled"](root, 0), "resnet18": photographs}


def seconds(runner, x) -> float:
    began = time.thread_time()
    runner(x)
    return time.thread_time() - began


def in_turns(adapter, plain, batches) -> np.ndarray:
    """For each batch, the seconds of the adapter and of the plain model, or NaN where that did not run."""
    steps = []
    for number, x in enumerate(map(normalized, batches)):
        plain_seconds = np.nan if number % PLAIN_EVERY else seconds(plain, x)
        steps.append((seconds(adapter, x), plain_seconds))
    return np.array(steps)


def report(name: str, steps: np.ndarray) -> None:
    """`steps` is (domains, batches, 2)."""
    means = [np.nanmean(part, (0, 1)) for part in (*np.array_split(steps, 3, 1), steps)]
    ratios = [own / plain for own, plain in (*means, np.nanmedian(steps, (0, 1)))]
    print(f"{name:20}" + "".join(f"{each:10.2f}" for each in (*ratios, 1000 * means[-1][1])), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("--batch-size", type=int, default=10)
    parser.add_argument("--domains", type=int, help="only this many of the first")
    parser.add_argument("--then-singly", type=int, help="at the end, time this many more images at batch 1")
    options = parser.parse_args()
    warnings.simplefilter("ignore", driftwise.DriftwiseWarning)
    torch.set_num_threads(1)
    stream = CASES[options.model](options.folder)
    source = normalized(stream.source.pixels), stream.source.labels
    adapter = driftwise.adapt(stream.model, source=source, normalization=NORMALIZATION, monitor=True)
    plain, steps = torch.no_grad()(stream.model), []
    plain(source[0][: options.batch_size])

    print(
        f"{'':20}"
        + "".join(f"{title:>10}" for title in ("to 500", "to 1,000", "to 1,500", "all", "median", "plain ms"))
    )
    for part in stream.parts[: options.domains]:
        steps.append(in_turns(adapter, plain, part.images.pixels.split(options.batch_size)))
        report(part.name, steps[-1][None])
    report("all", np.stack(steps))
    if options.then_singly:
        # Audits that were due to the last large batches come first, and are left out.
        singly = in_turns(adapter, plain, part.images.pixels[: options.batch_size + options.then_singly].split(1))
        own, frozen = np.nanmean(singly[options.batch_size :], 0)
        print(f"Then at batch 1: {own / frozen:.2f} plain passes of {1000 * frozen:.1f} ms.")


if __name__ == "__main__":
    main()
