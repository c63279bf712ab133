"""The gauntlet: `auto`'s gain over the frozen model on each stream, with and without source data.

    python benchmarks/gauntlet.py FOLDER --streams first,wide,set_aside --variants auto,no_source --seeds 0,1,2

FOLDER holds cifar10/, camvid/, pacs/, office/, solar/ and photos/, and in models/ the two fine-tuned ResNets that
docs/evidence.md describes. Decoded images, probes and the frozen model's answers are kept in FOLDER/cache.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from gauntlet_models import NORMALIZATION, cached, normalized
from gauntlet_streams import FIRST, OVERLAYS, SET_ASIDE, STREAMS, WIDE, Stream

import driftwise
from driftwise.methods.auto.audit import Audit
from driftwise.methods.auto.stages import STAGES
from driftwise.methods.auto.stream_screen import StreamScreen
from driftwise.methods.auto.window import Window

GROUPS = {"first": FIRST, "wide": WIDE, "overlays": OVERLAYS, "set_aside": SET_ASIDE}
# The ablation: what to put in place of which part.
WITHOUT = {f"no_{stage.name}": (stage, "suits", lambda _: False) for stage in STAGES} | {
    "no_audit": (Audit, "choose", lambda audit, _: audit.choice.copy_(audit.numbers[-1])),
    "no_change_detection": (Window, "_shrink_at_change", lambda *_: None),
    "no_novelty": (StreamScreen, "_novelty", lambda _, layouts, usable: usable.float()),
}


@contextmanager
def adapter_for(stream: Stream, variant: str, seed: int) -> Iterator[driftwise.Adapter]:
    """A variant is auto, no_source, one of `WITHOUT`, or another method's name. `+guard` may follow."""
    variant, _, guard = variant.partition("+")
    method = "auto" if variant.startswith("no_") else variant
    source = None if variant == "no_source" else (normalized(stream.source.pixels), stream.source.labels)
    with ExitStack() as patches:
        if patch := WITHOUT.get(variant):
            patches.enter_context(mock.patch.object(*patch))
        yield driftwise.adapt(
            stream.model, method, source=source, normalization=NORMALIZATION, seed=seed, guard=bool(guard)
        )


def answers(stream: Stream, predict: Callable, batch_size: int) -> dict[str, torch.Tensor]:
    found = {}
    for number, part in enumerate(stream.parts):
        if part.restart and hasattr(predict, "reset"):
            predict.reset()
        found[str(number)] = torch.cat([predict(normalized(x)).argmax(1) for x in part.images.pixels.split(batch_size)])
    return found


def accuracies(stream: Stream, found: dict[str, torch.Tensor]) -> dict[str, float]:
    """In %, over the whole stream and then over each domain."""
    right: dict[str, list[torch.Tensor]] = {"all": []}
    for number, part in enumerate(stream.parts):
        scored = (found[str(number)] == part.images.labels)[part.scored].flatten()
        for name in ("all", part.name):
            right.setdefault(name, []).append(scored)
    return {name: 100 * float(torch.cat(each).float().mean()) for name, each in right.items()}


def measure(root: Path, name: str, variant: str, seed: int, batch_size: int) -> np.ndarray:
    """(2, 1 + domains): the frozen and the adapted model's `accuracies`."""
    stream = STREAMS[name](root, seed)
    frozen = cached(root, f"frozen-{name}-{seed}", lambda: answers(stream, stream.model, 20))
    with adapter_for(stream, variant, seed) as adapter:
        adapted = answers(stream, adapter, batch_size)
    return np.array([list(accuracies(stream, found).values()) for found in (frozen, adapted)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", default=",".join(GROUPS), help=f"groups, or some of: {', '.join(STREAMS)}")
    parser.add_argument("--variants", default="auto,no_source", help=f"also a method, or: {', '.join(WITHOUT)}")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--batch-size", type=int, default=10)
    options = parser.parse_args()
    warnings.simplefilter("ignore", driftwise.DriftwiseWarning)
    print(f"{'stream':26}{'variant':20}frozen adapted    gain  worst domain  each seed", flush=True)
    for name in (name for word in options.streams.split(",") for name in GROUPS.get(word, [word])):
        for variant in options.variants.split(","):
            seeds = map(int, options.seeds.split(","))
            runs = np.stack([measure(options.folder, name, variant, seed, options.batch_size) for seed in seeds])
            frozen, adapted = runs.mean(0)
            gains, each = adapted - frozen, " ".join(f"{run[1, 0] - run[0, 0]:+.1f}" for run in runs)
            figures = f"{frozen[0]:6.2f}{adapted[0]:8.2f}{gains[0]:+8.2f}{gains[1:].min():+14.2f}"
            print(f"{name:26}{variant:20}{figures}  {each}", flush=True)


if __name__ == "__main__":
    main()
