"""The accuracy with and without fast=True, of a ResNet-20 on corrupted CIFAR-10 images.

    python benchmarks/fast.py FOLDER CASE [CASE ...]

FOLDER holds resnet20.safetensors, train.npz, orders.npz and corrupted/. Without a case, they are listed.
"""

import sys
from pathlib import Path

import torch

import driftwise
from driftwise.data import read
from driftwise.models import load_model

CASES = {
    f"{method}-{mode}-{seed}": ("corrupted_shuffled", method, {"fast": mode == "fast", "seed": seed})
    for method in ("auto", "tent", "artta")
    for mode in ("exact", "fast")
    for seed in range(3)
}


def measure(folder: Path, case: str) -> str:
    order, method, options = CASES[case]
    model = load_model("builtin:resnet20", folder / "resnet20.safetensors")
    prepare = model.preprocessing
    source = read(folder / "train.npz").joined().dataset(prepare)
    data = read(folder / "corrupted")
    adapter = driftwise.adapt(model.module, method, source=source, normalization=(prepare.mean, prepare.std), **options)
    batches = data.stream(f"{folder / 'orders.npz'}:{order}").batches(10, prepare)
    right = torch.cat([adapter(prepare.normalize(batch.images)).argmax(1) == batch.labels for batch in batches])
    return f"{case} on {order}: {100 * right.float().mean():.2f}% of {len(right):,} images"


if __name__ == "__main__":
    if len(sys.argv) < 3 or not set(sys.argv[2:]) <= CASES.keys():
        sys.exit(f"{__doc__}\nCases: {', '.join(CASES)}")
    for name in sys.argv[2:]:
        print(measure(Path(sys.argv[1]), name), flush=True)
