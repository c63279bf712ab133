"""Judging, without labels, whether a correction helps."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.health.source_features import SourceFeatures
from driftwise.core.state import Stored
from driftwise.methods.auto.block import BLOCK
from driftwise.methods.auto.stage import Setting
from driftwise.tasks import Task

_PROOF, _SOONEST_IMAGES = 1.4, 2.0
"""Nats of evidence that prove a candidate, and the number of images around which the test is most sensitive."""
_RIVAL_ERRORS = 0.5
"""Standard errors of merit with which a candidate competes with a correction that is followed."""
_LEAST_STAKE = 0.01
"""The merit times the share of probability moved. A slight correction can shift every score and no answer."""
_LEAST_MERIT = 0.1
"""Without a vote, since margins alone prove less."""
_LOSS_WEIGHT, _LOSS_WEIGHT_WITHOUT_VOTE = 0.5, 2.0
"""How much a loss of information or of likeness counts against the other scores. A good correction can cause one."""
_MUCH_MOVED = 0.1
"""With this share of probability at stake, a candidate that leads without proof is audited more often."""
_DENSE_SIMPLICITY = 0.1
"""By how much a dense task's candidate must outrank the next simpler one, since so few frames are audited."""
_ROUNDING = 1e-4
"""A lead this small may come from the arithmetic alone, however steady it is."""


class Audit(nn.Module):
    """For each pair of candidates, keeps the mean lead of one over the other on the images that both have seen.

    The first score is the vote of the nearest source features or, without any, the relative margin. The second is
    the plain margin. Neither depends on the mix of classes, but a model that has collapsed into one class does well in
    both. The information that an image gives about its answer exposes that. It also falls under a correction that
    helps a stream of one class, so the features' likeness to the source's tells the two apart. The last column is the
    share of probability on which the two differ.
    """

    stored = Stored("source", "counts", "leads", "squares", "usual", "choice", "undecided")

    def __init__(self, candidates: int, setting: Setting) -> None:
        super().__init__()
        shapes, self.dense = setting.shapes, setting.dense
        self.source = SourceFeatures(shapes)
        self.counts = nn.Buffer(shapes.zeros(candidates, candidates))
        self.leads = nn.Buffer(shapes.zeros(candidates, candidates, 5))
        self.squares = nn.Buffer(shapes.zeros(candidates, candidates, 5))
        # The first one's mean probabilities.
        self.usual = nn.Buffer(shapes.zeros(candidates, candidates, math.prod(setting.answer)))
        self.choice = nn.Buffer(shapes.zeros(dtype=torch.long))
        self.undecided = nn.Buffer(shapes.zeros(candidates))
        self.numbers = nn.Buffer(torch.arange(candidates, device=shapes.device), persistent=False)
        # Two logits have one gap and no spread to hold it against, so a correction can win just by distorting it.
        self.needs_vote = setting.answer == (2,) and not self.dense

    def forget(self, kept: Tensor) -> None:
        self.counts.mul_(kept)
        self.choice.mul_(kept > 0)

    def observe(self, task: Task, outputs: tuple[Tensor, ...], used: Tensor, count: Tensor) -> Tensor:
        """Take in whether each candidate ran, and its logits and features. Returns each pair's new share.

        Only the `used` images are scored, and together they are worth `count` independent ones.
        """
        ran, logits, features = outputs
        shares, added = used / used.sum().clamp(min=1), (ran[:, None] & ran) * count
        self.counts.add_(added)
        # Later images weigh more, since the first ones were seen before the correction had settled.
        rates = 2 * added / (self.counts + added).clamp(min=1e-6)
        scores = self._scores(task, logits.flatten(0, 1), features.flatten(0, 1)).view(len(ran), -1, 3)
        first, margin, likeness = (scores[:, None] - scores).unbind(3)
        information = first if self.dense else self._information(logits, shares, rates)
        ours = logits.expand(len(ran), *logits.shape)
        moved = task.disagreement(ours.flatten(0, 2), ours.transpose(0, 1).flatten(0, 2)).view(first.shape)
        leads = torch.stack([first, margin, information, likeness, moved], 3)
        self.leads.lerp_(shares @ leads, rates[..., None])
        self.squares.lerp_(shares @ leads.square(), rates[..., None])
        return rates

    def _scores(self, task: Task, logits: Tensor, features: Tensor) -> Tensor:
        margin, relative = task.margins(logits)
        if not self.source.size:
            return torch.stack([relative, margin, torch.zeros_like(margin)], 1)
        return torch.stack([self.source.vote(features, logits.argmax(1)), margin, self.source.likeness(features)], 1)

    def _information(self, logits: Tensor, shares: Tensor, rates: Tensor) -> Tensor:
        """The lead in the Kullback-Leibler divergence of each answer from the candidate's usual one."""
        probabilities = logits.softmax(-1).flatten(2)[:, None]
        self.usual.lerp_((shares @ probabilities).expand_as(self.usual), rates[..., None])
        each = (probabilities * ((probabilities + 1e-6) / (self.usual[:, :, None] + 1e-6)).log()).sum(3)
        return each - each.transpose(0, 1)

    def choose(self, presumed: Tensor) -> None:
        """Follow the best of the candidates that are proven. One that is followed or `presumed` need only lead."""
        is_followed = self.numbers == self.choice
        counts, leads, squares = (part.index_select(1, self.choice[None])[:, 0] for part in self._tables())
        count, lead, square = self._over_frozen(counts, leads, squares)
        merit = self._merit(lead, square)
        is_proven = _evidence(merit, count) > _PROOF
        if self.needs_vote and not self.source.size:
            is_proven = torch.zeros_like(is_proven)
        errors = merit * count.sqrt()
        passes = is_proven | (is_followed & (errors >= 0)) | (presumed & (errors >= -1))
        if self.source.size:
            # It takes proof to leave the frozen model. The first correction to get that must not shut out a better one.
            passes = passes | (self.choice > 0) & (errors > _RIVAL_ERRORS) & (count >= BLOCK)
        # On one scale for all candidates, so that a large correction ranks above a slight one that is as sure.
        ranks = _weighted(*(leads * counts.sign()[:, None] / (squares.amax(0) + _ROUNDING**2).sqrt()).unbind(1)[:3])
        # Of candidates that do the same, the simplest is followed, however the processor rounds.
        ranks = torch.where(passes, ranks - (_DENSE_SIMPLICITY if self.dense else _ROUNDING) * self.numbers, -3.0)
        self.choice.copy_(F.pad(ranks[1:], (1, 0), value=-2.0).argmax())
        undecided = ~is_proven & (merit > 0) & (lead[:, -1] > _MUCH_MOVED)
        self.undecided.copy_(undecided | (self.numbers == 0) & (undecided & is_followed).any())

    def _tables(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.counts, self.leads, self.squares

    def _over_frozen(self, counts: Tensor, leads: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Single frames compare each candidate with the followed one alone, whose own lead is then added."""
        count, lead, square = (part.index_select(0, self.choice[None])[:, 0] for part in self._tables())
        count = counts.minimum(count)
        is_chained = (count > self.counts[:, 0])[:, None]
        return (
            count.maximum(self.counts[:, 0]),
            torch.where(is_chained, leads + lead, self.leads[:, 0]),
            torch.where(is_chained, squares + square + 2 * leads * lead, self.squares[:, 0]).clamp(min=0),
        )

    def _merit(self, lead: Tensor, square: Tensor) -> Tensor:
        """For each candidate, its leads in standard deviations of one image's, as one number."""
        # The spread is about zero and not about the mean, so that a few images that happen to agree prove nothing.
        first, margin, information, likeness, _ = (lead / (square + _ROUNDING**2).sqrt()).unbind(1)
        slight = _LEAST_STAKE / (lead[:, -1] + 1e-6)
        if self.dense:
            return first - slight - _LEAST_MERIT
        # Where one class fills the stream, a correction that helps lowers the information.
        lost = (_LOSS_WEIGHT if self.source.size else _LOSS_WEIGHT_WITHOUT_VOTE) * information.clamp(max=0.0)
        merit = (_weighted(first, margin, information) - slight).maximum(first.minimum(margin) + lost)
        if not self.source.size:
            return merit - _LEAST_MERIT
        # Without a gain in likeness, only information tells a correction from a mere distortion of the features.
        return merit.minimum((information + _LOSS_WEIGHT * likeness.clamp(max=0.0)).maximum(likeness))


def _evidence(merit: Tensor, count: Tensor) -> Tensor:
    """The logarithm of Robbins's normal mixture martingale, for one side. It may be looked at after every image.

    It takes the variance of one image's merit, which is a mean of several scores or boxes, to be a half.
    """
    width = count + _SOONEST_IMAGES
    return (count * merit.clamp(min=0)).square() / width - (width / (4 * _SOONEST_IMAGES)).log() / 2


def _weighted(first: Tensor, margin: Tensor, information: Tensor) -> Tensor:
    """The weights are those of a regression of the true gain on the three leads."""
    return (first + margin + 2 * information) / 4
