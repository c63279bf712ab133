"""What a few labels add to `auto`, in points, beside refitting the head on the same labels.

    python benchmarks/labels.py FOLDER [--modes random,five,mistakes,wrong]

The streams are the gauntlet's natural ones. One image in twenty gets its label after its batch has been answered. Or
only the first five of those do; or a tenth of the labels are wrong; or one mistake in five is labelled, alone.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from gauntlet_models import NORMALIZATION, normalized, seeded
from gauntlet_streams import STREAMS, Stream
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import driftwise
from driftwise.core.model.features import logits_and_features

NATURAL = [
    name for name in STREAMS if name.startswith(("camvid", "pacs", "office", "solar")) and "one_class" not in name
]
MODES = ("random", "five", "wrong", "mistakes")
BATCH = 10


def lessons(labels: Tensor, classes: int, mode: str) -> tuple[Tensor, Tensor]:
    """Which images are labelled, and as what."""
    draws = seeded(1)
    asked = torch.rand(len(labels), generator=draws) < {"none": 0, "mistakes": 0.2}.get(mode, 0.05)
    is_wrong = (torch.rand(len(labels), generator=draws) < 0.1) & (mode == "wrong")
    given = torch.where(is_wrong, (labels + torch.randint(1, classes, labels.shape, generator=draws)) % classes, labels)
    return asked & (labels < classes) & (asked.cumsum(0) <= (5 if mode == "five" else len(labels))), given


def taught(adapter: driftwise.Adapter, batches: list[Tensor], labels: Tensor, mode: str) -> Tensor:
    adapter.reset()
    asked, given = lessons(labels, adapter.shapes.classes, mode)
    answers, start = [], 0
    for pixels in batches:
        rows, start = slice(start, start + len(pixels)), start + len(pixels)
        answers.append(adapter(x := normalized(pixels)).argmax(1))
        chosen = asked[rows] & (answers[-1] != labels[rows]) if mode == "mistakes" else asked[rows]
        adapter.teach(x[chosen], given[rows][chosen])
    return torch.cat(answers)


@torch.no_grad()
def refitted(adapter: driftwise.Adapter, stream: Stream, batches: list[Tensor], labels: Tensor) -> Tensor:
    """A logistic head on the frozen features of the source, and of the labelled images, counted ten times."""

    def frozen(some: list[Tensor]) -> tuple[Tensor, ...]:
        passes = (logits_and_features(adapter.network, adapter.head, normalized(x), "stored") for x in some)
        return tuple(map(torch.cat, zip(*passes, strict=True)))

    (logits, features), source = frozen(batches), frozen(stream.source.pixels[:600].split(BATCH))[1]
    answers, asked = logits.argmax(1), lessons(labels, logits.shape[1], "random")[0].nonzero()[:, 0]
    head = LogisticRegression(max_iter=200, warm_start=True)
    for end in (asked // BATCH + 1).unique() * BATCH:
        known = asked[asked < end]
        if end < len(labels):
            weights = [1] * len(source) + [10] * len(known)
            head.fit(
                torch.cat([source, features[known]]), torch.cat([stream.source.labels[:600], labels[known]]), weights
            )
            answers[end:] = torch.from_numpy(head.predict(features[end:]))
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", default=",".join(NATURAL))
    parser.add_argument("--modes", default=",".join(MODES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    modes, table = options.modes.split(","), []
    print(f"{'':36}    auto   refit" + "".join(f"{mode:>9}" for mode in modes))
    for name in options.streams.split(","):
        stream = STREAMS[name](options.folder, 0)
        source = normalized(stream.source.pixels), stream.source.labels
        adapter = driftwise.adapt(stream.model, source=source, normalization=NORMALIZATION)
        batches = [x for part in stream.parts for x in part.images.pixels.split(BATCH)]
        labels = torch.cat([part.images.labels for part in stream.parts])
        found = [taught(adapter, batches, labels, mode) for mode in ("none", *modes)]
        found.insert(1, refitted(adapter, stream, batches, labels))
        alone, *others = (100 * float((answers == labels).float().mean()) for answers in found)
        table.append(gains := np.array(others) - alone)
        print(f"{name:36}{alone:8.1f}" + "".join(f"{gain:+8.1f} " for gain in gains), flush=True)
    for title, row in (("mean", np.mean(table, 0)), ("worst", np.min(table, 0))):
        print(f"{title:44}" + "".join(f"{gain:+8.1f} " for gain in row))


if __name__ == "__main__":
    main()
