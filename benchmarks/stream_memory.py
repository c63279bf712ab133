"""The resident memory that each further stream of `auto` takes, on a ResNet-18 with source data and the guard.

    python benchmarks/stream_memory.py --streams 200 --classes 100 --size 32

The weights and images are random: the size of a stream's state depends on the model's channels and classes, and not on
their values. Each class has enough source images for its mean to be followed, which is the largest part of the state.
"""

import argparse
import sys
import warnings

import psutil
import torch
from torch.nn import functional as F
from torchvision.models import resnet18

import driftwise
from driftwise.core.health.source_features import IMAGES_A_CLASS

MOST_MB = 1


def pictures(count: int, size: int) -> torch.Tensor:
    return F.interpolate(torch.rand(count, 3, 8, 8), size, mode="bilinear")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2, help="in each of which every stream gets two dark images")
    options = parser.parse_args()
    warnings.simplefilter("ignore", driftwise.DriftwiseWarning)
    torch.manual_seed(0)
    labels = torch.arange(options.classes).repeat(IMAGES_A_CLASS)
    source = pictures(len(labels), options.size), labels
    adapter = driftwise.adapt(resnet18(num_classes=options.classes).eval(), source=source, guard=True)
    # What the first steps allocate once, such as the kernels' work space, is no stream's.
    for _ in range(10):
        adapter(0.3 * pictures(2, options.size), stream="first")

    process = psutil.Process()
    before = process.memory_info().rss
    for _ in range(options.rounds):
        for number in range(options.streams):
            adapter(0.3 * pictures(2, options.size), stream=f"camera{number}")
    each = (process.memory_info().rss - before) / options.streams / 1e6
    # Memory that was freed before the start can be used again, so the tensors are counted too.
    state = adapter.stream_states["camera0"]
    tensors = sum(tensor.nbytes for part in (state.current, state.healthy) for tensor in part.values()) / 1e6
    print(f"{options.streams} streams add {each:.2f} MB of resident memory each. One's tensors take {tensors:.2f} MB.")
    if max(each, tensors) > MOST_MB:
        sys.exit(f"That is more than {MOST_MB} MB.")


if __name__ == "__main__":
    main()
