"""What the monitor reports and what the guard saves, with a ResNet-20 on CIFAR-10 images in batches of 10.

    python benchmarks/health.py FOLDER

FOLDER is that of gauntlet.py. The estimate is read after every 200 images, and compared with the accuracy on those.
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from gauntlet_models import NORMALIZATION, joined, normalized
from gauntlet_streams import STREAMS

import driftwise

STRETCH, STRETCHES, SOURCE_IMAGES = 200, 5, 256
CASES = [
    ("corrupted_shuffled", "source", {}),
    ("corrupted_shuffled", "auto", {}),
    ("corrupted_shuffled", "tent", {"lr": 0.03}),
    ("corrupted_shuffled", "tent", {"lr": 0.03, "guard": True}),
    ("clean_bursty", "bn1", {}),
    ("clean_bursty", "bn1", {"guard": True}),
]


def measure(root: Path, name: str, method: str, options: dict) -> str:
    stream = STREAMS[name](root, 0)
    parts = stream.parts[:: max(len(stream.parts) // STRETCHES, 1)]
    shown = joined(part.images.take(slice(STRETCH * STRETCHES // len(parts))) for part in parts)
    known = stream.source.shuffled(0, SOURCE_IMAGES)
    source = normalized(known.pixels), known.labels
    adapter = driftwise.adapt(stream.model, method, source=source, normalization=NORMALIZATION, monitor=True, **options)
    right, health = [], []
    for pixels, labels in zip(shown.pixels.split(10), shown.labels.split(10), strict=True):
        right.append(adapter(normalized(pixels)).argmax(1) == labels)
        health.append(adapter.health)
    true = 100 * torch.cat(right).view(STRETCHES, -1).float().mean(1)
    estimated = torch.tensor([each.estimated_accuracy for each in health[STRETCH // 10 - 1 :: STRETCH // 10]])
    return (
        f"accuracy {true.mean():.1f}, estimated {estimated.mean():.1f}, mean absolute error "
        f"{(estimated - true).abs().mean():.1f}, {health[-1].rollbacks} rollbacks, "
        f"batches by status {dict(Counter(each.status for each in health))}"
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for case in CASES:
        print(*case, measure(Path(sys.argv[1]), *case), flush=True)
