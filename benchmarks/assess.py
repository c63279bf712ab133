"""How well `driftwise.assess` estimates accuracy and judges adapting.

    python benchmarks/assess.py FOLDER
    python benchmarks/assess.py FOLDER --streams espnet,unet,detr-dark

The streams are those of gauntlet_streams.py, and the start of those of dense.py. One adapter runs through a stream,
and each domain is judged on its own images, as one case. The answers are kept in FOLDER/cache/assess: delete
that after a change to `auto` or to the estimator.
"""

import argparse
import json
import warnings
from collections import defaultdict
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import dense
import numpy as np
import torch
from gauntlet_models import NORMALIZATION, normalized
from gauntlet_streams import FIRST, SET_ASIDE, STREAMS, WIDE
from torch import Tensor

from driftwise.deploy.assess import conclusion
from driftwise.deploy.assess.calibration import SourceFacts
from driftwise.deploy.assess.comparison import Comparison, Rows
from driftwise.deploy.assess.conclusion import judge
from driftwise.deploy.assess.result import Assessment

GROUPS = {"first": FIRST, "wide": WIDE, "set_aside": SET_ASIDE}
SIDES = ("frozen", "adapted")
BACKBONES = ("dino", "resnet50", "mobilenet", "vit", "efficientnet", "convnext")
DENSE_IMAGES = 12


class Case(NamedTuple):
    stream: str
    domain: str
    result: Assessment
    truth: list[float]
    """The frozen and the adapted model's accuracy, mIoU or mAP."""

    @property
    def gain(self) -> float:
        return self.truth[1] - self.truth[0]


def listed(rows: Rows) -> dict[str, list[float]]:
    return {name: values.tolist() for name, values in asdict(rows).items()}


@torch.no_grad()
def run_classifier(root: Path, name: str) -> list[dict]:
    stream = STREAMS[name](root, 0)
    source = normalized(stream.source.pixels), stream.source.labels
    comparison = Comparison(stream.model, source=source, normalization=NORMALIZATION, seed=0)
    members, labels = defaultdict(list), []
    for part in stream.parts:
        if part.restart:
            comparison.adapter.reset()
        for start in range(0, len(part.images.labels), 10):
            batch = part.images.take(slice(start, start + 10))
            positions = range(len(labels), len(labels) + len(batch.labels))
            comparison.add(normalized(batch.pixels), positions)
            members[part.name] += positions
            labels += batch.labels.tolist()

    rows, truth = comparison.rows, np.array(labels)
    return [
        {
            "domain": domain,
            "rows": listed(rows[own]),
            "facts": asdict(comparison.calibration.facts),
            "task": comparison.task.name,
            "classes": comparison.adapter.shapes.classes,
            "truth": [100 * np.mean(answers[own] == truth[own]) for answers in (rows.frozen_class, rows.adapted_class)],
        }
        for domain, own in members.items()
    ]


def run_dense(root: Path, name: str) -> list[dict]:
    stream = dense.load(root, name, DENSE_IMAGES)
    source = None if stream.source is None else stream.source[:DENSE_IMAGES]
    comparison, outputs, cases = Comparison(stream.model, source=source, normalization=stream.normalization), {}, []
    comparison.frozen.register_forward_hook(lambda _, __, output: outputs.update(frozen=output))
    step = comparison.adapter.forward_with_step

    def noting(x: Tensor) -> tuple:
        outputs["adapted"], _ = both = step(x)
        return both

    comparison.adapter.forward_with_step = noting
    for domain, images in stream.parts.items():
        start, kept = len(comparison.rows), []
        for position, (x, truth) in enumerate(images(), start):
            comparison.add(x, [position])
            kept.append([stream.keep(outputs[side], truth) for side in SIDES])
        scores = [stream.score(list(own)) for own in zip(*kept, strict=True)]
        rows, task = listed(comparison.rows[start:]), comparison.task.name
        cases.append({"domain": domain, "rows": rows, "facts": None, "task": task, "truth": scores, "classes": 0})
    return cases


@cache
def answers_of(root: Path, name: str) -> list[dict]:
    path = root / "cache/assess" / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps((run_classifier if name in STREAMS else run_dense)(root, name)), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def cases_of(root: Path, name: str) -> list[Case]:
    cases = []
    for each in answers_of(root, name):
        rows = Rows(**{column: np.array(values, np.float32) for column, values in each["rows"].items()})
        result = judge(rows, each["facts"] and SourceFacts(**each["facts"]), "auto", each["task"], each["classes"])
        cases.append(Case(name, each["domain"], result, each["truth"]))
    return cases


def show_case(case: Case) -> None:
    result, line = case.result, f"{case.stream:25}{case.domain:18} true {case.truth[0]:5.1f} {case.truth[1]:5.1f}"
    if result.gain is not None:
        line += f"  estimated {result.frozen_accuracy:5.1f} {result.adapted_accuracy:5.1f}"
        line += "  gain {:+5.1f} to {:+5.1f}".format(*result.gain_interval)
    print(f"{line}  differ {result.disagreement:4.1f}  {result.verdict}", flush=True)


def show_summary(title: str, cases: list[Case]) -> None:
    if not cases:
        return
    print(f"\n{title}: {len(cases)} cases")
    verdicts = np.array([case.result.verdict for case in cases])
    gains = np.array([case.gain for case in cases]).round(6)
    print("  " + ", ".join(f"{word} {np.sum(verdicts == word)}" for word in ("adapt", "leave", "unsure")))
    print(f"  adapt in {np.sum(verdicts[gains < -1] == 'adapt')} of {np.sum(gains < -1)} that lose more than 1 point")
    print(f"  adapt in {np.sum(verdicts[gains > 10] == 'adapt')} of {np.sum(gains > 10)} that gain more than 10")
    print(f"  leave in {np.sum(verdicts[gains > 1] == 'leave')} of {np.sum(gains > 1)} that gain more than 1")
    if not (cases := [case for case in cases if case.result.gain is not None]):
        return
    truth = np.array([case.truth for case in cases])
    estimates = [[getattr(case.result, f"{side}_accuracy") for side in SIDES] for case in cases]
    print("  mean absolute error: frozen {:.1f}, adapted {:.1f}".format(*abs(estimates - truth).mean(0)))
    for name, true in zip((*SIDES, "gain"), (*truth.T, truth[:, 1] - truth[:, 0]), strict=True):
        low, high = np.array([getattr(case.result, f"{name}_interval") for case in cases]).T
        holds = np.mean((low - 1e-6 <= true) & (true <= high + 1e-6))
        print(f"  the {name} interval holds in {holds:.0%}, and is {np.median(high - low):.1f} wide at the median")


def backbone_of(stream: str) -> str:
    on_cifar = not stream.startswith(("camvid", "pacs", "office", "solar", "classes", "cartoon", "imagenet"))
    return next((name for name in BACKBONES if name in stream), "resnet20" if on_cifar else "resnet18")


def holds(case: Case, name: str) -> bool:
    (low, high), true = getattr(case.result, f"{name}_interval"), (*case.truth, case.gain)[(*SIDES, "gain").index(name)]
    return low - 1e-6 <= true <= high + 1e-6


def least_wide(tables) -> int:
    return int(np.argmax(np.concatenate([*tables], 1).mean(1) >= 0.95))


def show_left_out(root: Path, streams: list[str]) -> None:
    """With each backbone left out in turn, the width is the least at which 95% of the others' cases hold."""
    widths = np.arange(0.8, 4, 0.1).round(1)
    for constant, names in (("ACCURACY_WIDTH", SIDES), ("GAIN_WIDTH", ("gain",))):
        held = defaultdict(lambda: [[] for _ in widths])
        for place, width in enumerate(widths):
            with mock.patch.object(conclusion, constant, width):
                for case in (case for stream in streams for case in cases_of(root, stream)):
                    held[backbone_of(case.stream)][place] += [holds(case, name) for name in names]
        tests = {}
        print(f"\n{constant}, on all backbones: {widths[least_wide(held.values())]}")
        for backbone, own in held.items():
            place = least_wide([each for each in held.values() if each is not own] or [own])
            tests[backbone] = own[place]
            print(
                f"  without {backbone}: {widths[place]}, which holds in {np.mean(own[place]):.0%} of {len(own[place])}"
            )
        pooled, mean = np.concatenate([*tests.values()]).mean(), np.mean([*map(np.mean, tests.values())])
        print(f"  on the left-out cases {pooled:.0%}, and on the average backbone {mean:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", default=",".join(GROUPS), help=f"names, or any of {', '.join(GROUPS)}")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = []
    for name in (name for word in options.streams.split(",") for name in GROUPS.get(word, [word])):
        for case in cases_of(options.folder, name):
            show_case(case)
            cases.append(case)
    show_summary("All", cases)
    show_left_out(options.folder, list(dict.fromkeys(case.stream for case in cases if case.result.gain is not None)))


if __name__ == "__main__":
    main()
