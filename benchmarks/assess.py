"""How well `driftwise.assess` estimates accuracy and judges adapting, beside ATC on softmax confidence.

    python benchmarks/assess.py FOLDER --streams first,wide
    python benchmarks/assess.py FOLDER --streams set_aside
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
from pathlib import Path
from typing import NamedTuple

import dense
import numpy as np
import torch
from gauntlet_models import NORMALIZATION, cifar, normalized
from gauntlet_streams import FIRST, SET_ASIDE, STREAMS, WIDE
from torch import Tensor

from driftwise.deploy.assess.calibration import SourceFacts
from driftwise.deploy.assess.comparison import Comparison, Rows
from driftwise.deploy.assess.conclusion import judge
from driftwise.deploy.assess.result import Assessment

GROUPS = {"first": FIRST, "wide": WIDE, "set_aside": SET_ASIDE}
SIDES = ("frozen", "adapted")
_ON_CIFAR = [name for name in FIRST if name not in ("camvid", "pacs")]
REPORTED = {
    "corrupted": ["corrupted_shuffled"],
    "corrupted, in runs": ["corrupted_bursty"],
    "clean": [name for name in FIRST if name.startswith("clean")],
    "wide": [*WIDE],
    "these four together": [*_ON_CIFAR, *WIDE],
    "camvid and pacs": ["camvid", "pacs"],
    "all but those set aside": [*FIRST, *WIDE],
    "set aside": [*SET_ASIDE],
    "segmenters and detectors": dense.STREAMS,
}
DENSE_IMAGES = 12


class Case(NamedTuple):
    stream: str
    domain: str
    result: Assessment
    truth: list[float]
    """The frozen and the adapted model's accuracy, mIoU or mAP."""
    atc: dict[str, list[float]]
    """The same two by ATC, for each choice of the images on which its threshold is set."""

    @property
    def gain(self) -> float:
        return self.truth[1] - self.truth[0]


def confidence(logits: Tensor) -> Tensor:
    return logits.double().softmax(1).amax(1)


def atc_threshold(logits: Tensor, right: Tensor) -> Tensor:
    return confidence(logits).quantile(1 - right.double().mean())


def listed(rows: Rows) -> dict[str, list[float]]:
    return {name: values.tolist() for name, values in asdict(rows).items()}


@torch.no_grad()
def run_classifier(root: Path, name: str) -> list[dict]:
    stream = STREAMS[name](root, 0)
    source = normalized(stream.source.pixels), stream.source.labels
    comparison = Comparison(stream.model, source=source, normalization=NORMALIZATION, seed=0)
    calibration = comparison.calibration
    known = {"source": calibration.originals, "copies": calibration.copies}
    thresholds = {key: atc_threshold(answers.logits, answers.right) for key, answers in known.items()}
    if stream.source.pixels.shape[-1] == 32:  # CIFAR-10, which has images to spare.
        unseen = cifar(root, "test").take(slice(-500, None))
        logits = torch.cat([stream.model(x) for x in normalized(unseen.pixels).split(50)])
        thresholds["held-out"] = atc_threshold(logits, logits.argmax(1) == unseen.labels)

    outputs = ([], [])
    for module, seen in zip((comparison.frozen.predictor, comparison.adapter), outputs, strict=True):
        module.register_forward_hook(lambda _, __, logits, seen=seen: seen.append(logits))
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

    def percent(hits: Tensor) -> float:
        return 100 * float(hits.double().mean())

    rows, both, truth = comparison.rows, [torch.cat(seen) for seen in outputs], torch.tensor(labels)
    return [
        {
            "domain": domain,
            "rows": listed(rows[own]),
            "facts": asdict(calibration.facts),
            "task": comparison.task.name,
            "truth": [percent(logits[own].argmax(1) == truth[own]) for logits in both],
            "atc": {
                key: [percent(confidence(logits[own]) >= threshold) for logits in both]
                for key, threshold in thresholds.items()
            },
        }
        for domain, own in members.items()
    ]


def run_dense(root: Path, name: str) -> list[dict]:
    stream = dense.load(root, name, DENSE_IMAGES)
    source = None if stream.source is None else stream.source[:DENSE_IMAGES]
    comparison, outputs, cases = Comparison(stream.model, source=source, normalization=stream.normalization), {}, []
    for side, module in zip(SIDES, (comparison.frozen, comparison.adapter), strict=True):
        module.register_forward_hook(lambda _, __, output, side=side: outputs.update({side: output}))
    for domain, images in stream.parts.items():
        start, kept = len(comparison.rows), []
        for position, (x, truth) in enumerate(images(), start):
            comparison.add(x, [position])
            kept.append([stream.keep(outputs[side], truth) for side in SIDES])
        scores = [stream.score(list(own)) for own in zip(*kept, strict=True)]
        rows, task = listed(comparison.rows[start:]), comparison.task.name
        cases.append({"domain": domain, "rows": rows, "facts": None, "task": task, "truth": scores, "atc": {}})
    return cases


def cases_of(root: Path, name: str) -> list[Case]:
    path = root / "cache/assess" / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps((run_classifier if name in STREAMS else run_dense)(root, name)), encoding="utf-8")
    cases = []
    for each in json.loads(path.read_text(encoding="utf-8")):
        rows = Rows(**{column: np.array(values, np.float32) for column, values in each["rows"].items()})
        result = judge(rows, each["facts"] and SourceFacts(**each["facts"]), "auto", each["task"], classes=0)
        cases.append(Case(name, each["domain"], result, each["truth"], each["atc"]))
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
    estimates = {"assess": [[getattr(case.result, f"{side}_accuracy") for side in SIDES] for case in cases]}
    for key in cases[0].atc:
        if all(key in case.atc for case in cases):
            estimates[f"ATC, {key}"] = [case.atc[key] for case in cases]
    for name, values in estimates.items():
        print("  mean absolute error, {:14} frozen {:4.1f}  adapted {:4.1f}".format(name, *abs(values - truth).mean(0)))
    for name, true in zip((*SIDES, "gain"), (*truth.T, truth[:, 1] - truth[:, 0]), strict=True):
        low, high = np.array([getattr(case.result, f"{name}_interval") for case in cases]).T
        holds = np.mean((low - 1e-6 <= true) & (true <= high + 1e-6))
        print(f"  the {name} interval holds in {holds:.0%}, and is {np.median(high - low):.1f} wide at the median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", default="first,wide", help=f"names, or any of {', '.join(GROUPS)}")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = []
    for name in (name for word in options.streams.split(",") for name in GROUPS.get(word, [word])):
        for case in cases_of(options.folder, name):
            show_case(case)
            cases.append(case)
    for title, names in REPORTED.items():
        show_summary(title, [case for case in cases if case.stream in names])


if __name__ == "__main__":
    main()
