"""Trying other orders of the images, where theirs is not a camera's own."""

import copy
from dataclasses import replace

import numpy as np
import torch

from driftwise.deploy.assess.comparison import Comparison
from driftwise.deploy.assess.conclusion import comes_in_runs, conclude
from driftwise.deploy.assess.result import Assessment

_OTHER_ORDERS = 3
_STRETCH = 150
"""Images are shuffled within stretches of about this many, so that one condition still follows another."""
_FILMED_BELOW = 0.8
"""The mean novelty below which images repeat their neighbours, as a camera's frames do."""


def over_orders(result: Assessment, comparison: Comparison, batch_size: int) -> Assessment:
    """`result`, but unsure if another order gives another verdict."""
    rows = comparison.rows
    if (
        result.verdict == "unsure"
        or not comparison.replay
        or rows.novelty.mean() < _FILMED_BELOW
        or comes_in_runs(rows)
    ):
        return result
    images, draws = torch.cat(comparison.replay), np.random.default_rng(comparison.adapter.random.seed)
    results, again = [result], copy.copy(comparison)
    for _ in range(_OTHER_ORDERS):
        again.restart()
        stretches = np.array_split(np.arange(len(images)), max(len(images) // _STRETCH, 1))
        for part in torch.from_numpy(np.concatenate([draws.permutation(each) for each in stretches])).split(batch_size):
            again.add(images[part], part.tolist())
        results.append(conclude(again))
    if all(each.verdict == result.verdict for each in results):
        return result
    reason = (
        f"In {len(results)} orders of these images, the verdict was {', '.join(each.verdict for each in results)}, so "
        "chance decides. Give more images, or label a few."
    )
    ends = [end for each in results for end in each.gain_interval or ()]
    interval = (min(ends), max(ends)) if ends else None
    return replace(result, verdict="unsure", gain_interval=interval, reasons=(reason, *result.reasons))
