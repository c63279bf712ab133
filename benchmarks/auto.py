"""Accuracy of `auto`, whole or with a part taken out, on the streams of auto_streams.py.

    python benchmarks/auto.py FOLDER --streams camvid,pacs --variants frozen,auto,no_source --seeds 0,1,2

FOLDER holds cifar10/, camvid/, pacs/, photos/ and models/, as docs/evidence.md describes.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch
from auto_streams import STREAMS, open_case

import driftwise
from driftwise.methods import Auto


class NoFilter(Auto):
    def allocate(self, shapes):
        super().allocate(shapes)
        self.filter = None


class NoAlignment(Auto):
    def _for_layers(self, evidence):
        return evidence._replace(allowance=evidence.allowance + 1e30)


class NoGate(Auto):
    """The layers undo the whole difference from the source."""

    def _for_layers(self, evidence):
        return evidence._replace(allowance=0 * evidence.allowance, lean=0 * evidence.lean)


class NoChangeDetection(Auto):
    def allocate(self, shapes):
        super().allocate(shapes)
        self.window._shrink_at_change = lambda *arguments: None


class NoNovelty(Auto):
    def allocate(self, shapes):
        super().allocate(shapes)
        self.novelty = None


VARIANTS = {
    "frozen": {"method": "source", "source": None},
    "bn1": {"method": "bn1", "source": None},
    "auto": {},
    "batch_1": {"batch_size": 1},
    "no_source": {"source": None},
    "no_memory": {"label_memory": False},
    "neither": {"source": None, "label_memory": False},
    "no_filter": {"method": NoFilter, "label_memory": False},
    "no_alignment": {"method": NoAlignment, "label_memory": False},
    "no_gate": {"method": NoGate, "label_memory": False},
    "no_novelty": {"method": NoNovelty, "label_memory": False},
    "no_change_detection": {"method": NoChangeDetection, "label_memory": False},
}


def measure(model, source, stream, batch_size=10, **options):
    """Whether each answer was right: by domain, or by lap if there are many."""
    prepare = model.preprocessing
    source = source and source.dataset(prepare)
    adapter = driftwise.adapt(model.module, source=source, normalization=(prepare.mean, prepare.std), **options)
    by_domain, by_lap = defaultdict(list), defaultdict(list)
    for batch in stream.batches(batch_size, prepare):
        right = (adapter(prepare.normalize(batch.images)).argmax(1) == batch.labels).tolist()
        by_domain[batch.domain] += right
        by_lap[f"lap {batch.lap + 1}"] += right
    return by_lap if len(by_lap) > 3 else by_domain


def names_among(known):
    def parse(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)}: choose among {', '.join(known)}")
        return text.split(",")

    return parse


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", type=names_among(STREAMS), required=True)
    parser.add_argument("--variants", type=names_among(VARIANTS), default="frozen,auto")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--limit", type=int, help="images of each domain")
    parser.add_argument("--fast", action="store_true")
    options = parser.parse_args()
    for name in options.streams:
        for seed in map(int, options.seeds.split(",")):
            model, source, stream = open_case(options.folder, name, seed, options.limit)
            for variant in options.variants:
                given = {"source": source, "seed": seed, "fast": options.fast} | VARIANTS[variant]
                parts = measure(model, stream=stream, **given)
                right = torch.tensor([answer for part in parts.values() for answer in part]).float()
                each = ", ".join(f"{part} {100 * fmean(answers):.2f}" for part, answers in parts.items())
                print(f"{name} {variant} seed {seed}: {100 * right.mean():.2f}% of {len(right):,} ({each})", flush=True)


if __name__ == "__main__":
    main()
