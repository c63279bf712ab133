"""Estimating a classifier's accuracy without labels.

This is ATC (Garg et al., 2022): the share of images whose score passes a threshold, which is set so that this share
equals the accuracy on images with known labels. Here those are corrupted copies of the source images, since the model
has often been trained on the originals, and the score is a margin that does not grow with the size of the features.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from driftwise.core.health.corrupted_copies import CORRUPTIONS, corrupted
from driftwise.core.input.source import Source
from driftwise.core.learning.random import Random
from driftwise.core.model.features import logits_and_features
from driftwise.core.model.network import Network
from driftwise.core.state import Stored

_BATCH = 16
# In standard deviations of the score. A soft threshold gives steadier shares over few images.
_SOFTNESS = 0.1


class Answers(NamedTuple):
    """The frozen model's, on source images or on copies of them."""

    logits: Tensor
    features: Tensor
    right: Tensor


@torch.no_grad()
def answer_source(
    network: Network, head: str | None, source: Source, count: int, progress: Callable[[int, int], None] | None = None
) -> tuple[Answers, Answers]:
    """The answers on up to `count` source images, and on about that many corrupted copies of them.

    Without labels, the answer on the original counts as right. None of the adapter's random numbers are used.
    """
    random, kinds = Random(0), len(CORRUPTIONS)
    rows = torch.linspace(0, len(source) - 1, min(len(source), count)).long()
    parts = rows[random.permutation(len(rows))].tensor_split(-(-len(rows) // _BATCH))
    # Every corruption gets as many turns, so the images of a small source have several copies each.
    turns = kinds * -(-min(count // _BATCH, kinds * len(parts)) // kinds)
    originals, copies = [], []
    for index, part in enumerate(parts):
        x, labels = source.load(part)
        logits, features = logits_and_features(network, head, x, "stored")
        labels = logits.argmax(1) if labels is None else labels
        originals.append((logits, features, logits.argmax(1) == labels))
        for turn in range(index * turns // len(parts), (index + 1) * turns // len(parts)):
            logits, features = logits_and_features(network, head, corrupted(x, turn, random.to(x.device)), "stored")
            copies.append((logits, features, logits.argmax(1) == labels))
        if progress:
            progress(sum(map(len, parts[: index + 1])), len(rows))
    first, second = (Answers(*map(torch.cat, zip(*batches, strict=True))) for batches in (originals, copies))
    return first, second


class AccuracyEstimator(nn.Module):
    """Gives each answer a value from 0 to 1, whose mean over many images estimates the accuracy."""

    stored = Stored(constant=("centre", "threshold", "softness"))

    def __init__(self) -> None:
        super().__init__()
        self.centre: Tensor = nn.Buffer(torch.zeros(0))
        """The source's mean features. Empty for a model whose features cannot be read."""
        self.threshold: Tensor = nn.Buffer(torch.zeros(()))
        self.softness: Tensor = nn.Buffer(torch.zeros(()))
        """0 until it is fitted."""

    def fit(self, originals: Answers, copies: Answers, has_features: bool) -> None:
        self.centre = originals.features.mean(0) if has_features else originals.features.new_zeros(0)
        scores, accuracy = self.scores(copies.logits, copies.features), copies.right.float().mean()
        self.softness = _SOFTNESS * scores.std(correction=0) + 1e-9
        low, high = scores.min() - 5 * self.softness, scores.max() + 5 * self.softness
        for _ in range(30):
            self.threshold = (low + high) / 2
            too_low = ((scores - self.threshold) / self.softness).sigmoid().mean() > accuracy
            low, high = (self.threshold, high) if too_low else (low, self.threshold)

    def scores(self, logits: Tensor, features: Tensor) -> Tensor:
        """The gap between the two highest logits, over the features' distance from the source's mean."""
        top = logits.topk(2).values
        gap = top[:, 0] - top[:, 1]
        if self.centre.shape[0] > 1:
            gap = gap / (features - self.centre).norm(dim=1)
        return gap.nan_to_num(0.0, 0.0)

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        return ((self.scores(logits, features) - self.threshold) / self.softness).sigmoid()
