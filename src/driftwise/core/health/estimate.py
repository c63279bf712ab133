"""Estimating a classifier's accuracy without labels.

This is ATC (Garg et al., 2022): the share of images whose score passes a threshold, which is set so that this share
equals the accuracy on images with known labels. Here those are corrupted copies of the source images, since the model
has often been trained on the originals. And the score is not confidence, which stays high on a broken model.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from driftwise.core.health.corrupted_copies import CORRUPTIONS, corrupted
from driftwise.core.health.source_features import SourceFeatures, can_vote
from driftwise.core.input.source import Source
from driftwise.core.learning.random import Random
from driftwise.core.model.features import logits_and_features
from driftwise.core.model.network import Network
from driftwise.core.state import Constant, Stored

_BATCH = 16
_FEWEST_COPIES, _COPIES_AN_IMAGE = 160, 2
# These were set on the development streams of benchmarks/assess.py.
_SHARES = (0.5, 0.3, 0.2)
"""Of the score's three parts, if all tell right answers from wrong ones equally well."""
_MEMORISED = 0.6
"""How much of the model's lead over the vote on the copies is put down to its having learnt their originals."""
_SOFTNESS = 0.15
"""In standard deviations of the score. A soft threshold gives steadier shares over few images."""
_LENIENCE = 0.05
"""The threshold is lowered by this many of them, since one that fits the copies underrates accuracy in the field."""


class Answers(NamedTuple):
    """The frozen model's, on source images or on copies of them."""

    logits: Tensor
    features: Tensor
    labels: Tensor

    @classmethod
    def of(cls, logits: Tensor, features: Tensor, labels: Tensor | None) -> "Answers":
        """Without labels, the answer on a source image counts as right."""
        return cls(logits, features, logits.argmax(1) if labels is None else labels)

    @classmethod
    def joined(cls, batches: Sequence["Answers"]) -> "Answers":
        return cls(*map(torch.cat, zip(*batches, strict=True)))

    @property
    def right(self) -> Tensor:
        return self.logits.argmax(1) == self.labels


class Copies(NamedTuple):
    answers: Answers
    originals: Tensor
    """Which of the source images each is a copy of."""


@torch.no_grad()
def answer_copies(
    network: Network,
    head: str | None,
    source: Source,
    rows: Tensor,
    labels: Tensor,
    most: int,
    progress: Callable[[int, int], None] | None = None,
) -> Copies:
    """About `most` corrupted copies of the source's `rows`, or fewer. None of the adapter's random numbers are used."""
    random, kinds = Random(0), len(CORRUPTIONS)
    turns = kinds * (min(max(_COPIES_AN_IMAGE * len(rows), _FEWEST_COPIES), most) // (kinds * _BATCH))
    originals = random.permutation(len(rows))[torch.arange(turns * _BATCH) % len(rows)]
    random, batches = random.to(labels.device), []
    for turn, part in enumerate(originals.split(_BATCH)):
        x = corrupted(source.images(rows[part]), turn, random)
        batches.append(Answers(*logits_and_features(network, head, x, "stored"), labels[part]))
        if progress:
            progress((turn + 1) * _BATCH, len(originals))
    return Copies(Answers.joined(batches), originals.to(labels.device))


class AccuracyEstimator(Constant):
    """Gives each answer a value from 0 to 1, whose mean over many images estimates the accuracy.

    The score has three parts, and none depends on the mix of classes: how far the answer's logit stands out, the same
    for the features' distance from the source's mean, and the vote of the nearest source images.
    """

    stored = Stored("source", "weights", "threshold", "softness", "at_source")

    def __init__(self) -> None:
        super().__init__()
        self.source = SourceFeatures()
        """Empty for a model whose features cannot be read."""
        self.weights = nn.Buffer(torch.zeros(len(_SHARES)))
        self.threshold = nn.Buffer(torch.zeros(()))
        self.softness = nn.Buffer(torch.zeros(()))
        self.at_source = nn.Buffer(torch.zeros(()))
        """The estimate for the source images themselves. It is 0 in the states of earlier releases."""

    @property
    def is_fitted(self) -> bool:
        return bool(self.softness > 0)

    def fit(self, originals: Answers, copies: Copies, has_features: bool) -> None:
        """Each copy is scored without its own original, as a field image would be."""
        if has_features and len(originals.labels) > 1:
            self.source.fill(originals.features, originals.labels)
        logits, features, labels = copies.answers
        parts = self._parts(logits, features, logits.argmax(1), copies.originals)
        right = copies.answers.right.to(parts)
        # A part counts as far as it tells right answers from wrong ones. In some models a logit grows with any damage.
        correlations = torch.cat([parts, right[:, None]], 1).T.corrcoef()[-1, :-1].nan_to_num(1.0)
        shares, accuracy = parts.new_tensor(_SHARES) * correlations.clamp(min=0.01), right.mean()
        if can_vote(self.source.labels):
            by_vote = (self.source.elect(features, without=copies.originals) == labels).float().mean()
            accuracy = accuracy.lerp(by_vote.minimum(accuracy), _MEMORISED)
        else:
            shares[-1] = 0
        self.weights.copy_(shares / (parts.std(0) + 1e-9))
        scores = parts @ self.weights.to(parts)
        self.softness.copy_(_SOFTNESS * scores.std() + 1e-6)
        low, high = scores.min() - 5 * self.softness, scores.max() + 5 * self.softness
        for _ in range(20):
            middle = (low + high) / 2
            too_low = ((scores - middle) / self.softness).sigmoid().mean() > accuracy
            low, high = (middle, high) if too_low else (low, middle)
        self.threshold.copy_(low - _LENIENCE * scores.std())
        rows = torch.arange(len(originals.labels), device=logits.device)
        own = self._parts(*originals[:2], originals.logits.argmax(1), rows) @ self.weights.to(parts)
        self.at_source.copy_(((own - self.threshold) / self.softness).sigmoid().mean())

    def forward(self, logits: Tensor, features: Tensor, answers: Tensor, context: Tensor | float = 0.0) -> Tensor:
        # The vote sees one image alone, so the logits carry its share of the context too.
        scores = self._parts(logits + context / (1 - _SHARES[-1]), features, answers) @ self.weights.to(logits)
        return ((scores - self.threshold) / self.softness).sigmoid()

    def _parts(self, logits: Tensor, features: Tensor, answers: Tensor, originals: Tensor | None = None) -> Tensor:
        # A model may rule a class out with a logit of minus infinity.
        height = logits.gather(1, answers[:, None])[:, 0] - logits.where(logits.isfinite(), torch.nan).nanmean(1)
        relative, vote = height, torch.zeros_like(height)
        if self.source.size:
            relative = height / (features - self.source.centre).norm(dim=1)
            vote = self.source.vote(features, answers, without=originals)
        return torch.stack([height, relative, vote], 1).nan_to_num(0.0, 0.0, 0.0)
