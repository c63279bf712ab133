"""Judging, without labels, whether a correction helps."""

import math
from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.health.source_features import SourceFeatures
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.constants import CONSTANTS, Bar, constants_for
from driftwise.methods.auto.window import Sample
from driftwise.tasks import Task

_ROUNDING = 1e-4
"""A lead this small may come from the arithmetic alone, however steady it is."""


class Candidate(IntEnum):
    """Each does what the one before does, and more."""

    FROZEN = 0
    FILTER = 1
    EARLY_LAYERS = 2
    ALL_LAYERS = 3


class Audit(nn.Module):
    """Keeps each correction's mean lead over the frozen model on the same images, in four scores.

    The first is the vote of the nearest source features or, without any, the relative margin. The second is the
    plain margin. Neither depends on the mix of classes, but a model that has collapsed into one class does well in
    both. The information that an image gives about its answer exposes that. It also falls under a correction that
    helps a stream of one class, so the features' likeness to the source's tells the two apart.
    """

    stored = Stored("source", "sample", "lead", "squared_lead", "usual", "moved", "choice")

    def __init__(self, size: tuple[int, ...], shapes: Shapes, dense: bool) -> None:
        super().__init__()
        self.dense, self.constants = dense, constants_for(dense)
        # Two logits have one gap and no spread to hold it against, so a correction can win just by distorting it.
        self.needs_vote = size == (2,) and not dense
        self.source, self.sample = SourceFeatures(shapes), Sample(shapes, self.constants.longest_audit)
        self.lead = nn.Buffer(shapes.zeros(len(Candidate), 4))
        self.squared_lead = nn.Buffer(shapes.zeros(len(Candidate), 4))
        # Each candidate's mean probabilities.
        self.usual = nn.Buffer(shapes.zeros(len(Candidate), math.prod(size)))
        # The share of probability that each candidate moves away from the frozen model's answers.
        self.moved = nn.Buffer(shapes.zeros(len(Candidate)))
        self.choice = nn.Buffer(shapes.zeros())

    def is_due(self, count: Tensor, window: Tensor, kept: Tensor) -> Tensor:
        """More is audited while the verdict is close and much depends on it."""
        is_close = self._surplus()[1:].amax(0).abs() < CONSTANTS.close_verdict
        more = torch.where(is_close & (self.moved.amax(0) > CONSTANTS.much_moved), CONSTANTS.more_if_close, 1.0)
        return self.sample.is_due(count, self.constants.audited_images * more, window, kept)

    def observe(self, task: Task, outputs: Sequence[tuple[Tensor, Tensor]], count: Tensor, used: Tensor) -> Tensor:
        """Take in each candidate's logits and features, choose anew, and return the batch's share of the verdict.

        Only the `used` images are scored, and together they are worth `count` independent ones.
        """
        scores = torch.stack([self._scores(task, *output) for output in outputs])
        leads = (scores - scores[0]).nan_to_num(-1e3, -1e3, -1e3)
        if task.trivial_lead:
            leads = torch.cat([leads[:1], leads[1:] - task.trivial_lead])
        count, shares = count.clamp(min=1), used / used.sum().to(leads.dtype)
        moved = torch.stack([task.disagreement(logits, outputs[0][0]) for logits, _ in outputs]).nan_to_num(1.0)
        self._void_if_reversed(shares @ leads[..., :2], count, task.trivial_lead)

        rate = self.sample.add(count)
        information = leads[..., 0]
        if not self.dense:
            each = self._information(torch.stack([logits for logits, _ in outputs]), shares, rate)
            information = each - each[0]
        leads = torch.cat([leads[..., :2], information[..., None], leads[..., 2:]], 2)
        self.lead.lerp_(shares @ leads, rate)
        self.squared_lead.lerp_(shares @ leads.square(), rate)
        self.moved.lerp_(moved @ shares, rate)
        self.choice.copy_(self._best(rate))
        return rate

    def _scores(self, task: Task, logits: Tensor, features: Tensor) -> Tensor:
        """(images, 3): all but the information. Higher is better."""
        margin, relative = task.margins(logits)
        if not self.source.size:
            return torch.stack([relative, margin, torch.zeros_like(margin)], 1)
        return torch.stack([self.source.vote(features, logits.argmax(1)), margin, self.source.likeness(features)], 1)

    def _information(self, logits: Tensor, shares: Tensor, rate: Tensor) -> Tensor:
        """(candidates, images): the Kullback-Leibler divergence of each answer from the candidate's usual one."""
        probabilities = logits.softmax(-1).flatten(2).nan_to_num(0, 0, 0)
        self.usual.lerp_(shares @ probabilities, rate)
        return (probabilities * ((probabilities + 1e-6) / (self.usual[:, None] + 1e-6)).log()).sum(2)

    def _void_if_reversed(self, lead: Tensor, count: Tensor, trivial_lead: float) -> None:
        """A batch that the followed candidate loses, and by far more than it usually does, voids the verdict."""
        usual = self.lead[:, :2]
        error = ((self.squared_lead[:, :2] - usual.square()).clamp(min=0) / count).sqrt()
        is_reversed = ((lead < 0) & (lead < usual - CONSTANTS.reversal * error)).all(1)
        is_void = (is_reversed & self._is_followed()).any()
        if trivial_lead:
            # With a scale for what matters, so does one that the frozen model loses by far while it is followed.
            is_ahead = ((lead > trivial_lead) & (lead > usual + CONSTANTS.reversal * error)).all(1)
            is_void = is_void | (is_ahead.any() & (self.choice == 0) & (self.lead[:, 0].amax(0) <= 0))
        self.sample.length.mul_(~is_void)

    def _is_followed(self) -> Tensor:
        return torch.arange(len(Candidate), device=self.choice.device) == self.choice

    def _merit(self) -> Tensor:
        """For each candidate, its leads in standard deviations of one image's, as one number."""
        # The spread is about zero and not about the mean, so that a few images that happen to agree prove nothing.
        first, margin, information, likeness = (self.lead / (self.squared_lead + _ROUNDING**2).sqrt()).unbind(1)
        if_mixed = _weighted(first, margin, information) - CONSTANTS.least_stake / (self.moved + 1e-6)
        # Where one class fills the stream, a correction that helps lowers the information.
        in_any_mix = first.minimum(margin) + self._bar().lost_information * information.clamp(max=0.0)
        merit = if_mixed.maximum(in_any_mix)
        # What raises neither of these only pushes the images towards one class.
        return merit.minimum(information.maximum(likeness)) if self.source.size else merit

    def _bar(self) -> Bar:
        return self.constants.bar_with_vote if self.source.size else self.constants.bar_without_vote

    def _surplus(self) -> Tensor:
        """For each candidate, the standard errors by which it leads more than it has to."""
        surplus = (self._merit() - self._bar().merit) * (self.sample.chance + 1e-12).rsqrt() - self._bar().errors
        if self.needs_vote and not self.source.size:
            # No correction is taken up. One that an earlier release followed stays, as long as it leads.
            return surplus.where(self._is_followed() & (self.choice > 0), -torch.inf)
        return surplus

    def _best(self, rate: Tensor) -> Tensor:
        """The candidate with the largest lead among those that pass, or else the frozen model."""
        bar = self._bar()
        passes = self._surplus() + bar.spared * bar.errors * (1 - rate) * self._is_followed() > 0
        # On one scale for all candidates, so that a large correction ranks above a slight one that is as sure.
        leads = _weighted(*(self.lead / (self.squared_lead.amax(0) + _ROUNDING**2).sqrt()).unbind(1)[:3])
        # Of candidates that do the same, the simplest is followed, however the processor rounds.
        leads = leads - _ROUNDING * torch.arange(len(Candidate), device=leads.device)
        return F.pad(torch.where(passes, leads, -3.0)[1:], (1, 0), value=-2.0).argmax()


def _weighted(first: Tensor, margin: Tensor, information: Tensor) -> Tensor:
    """The weights are those of a regression of the true gain on the three leads."""
    return (first + margin + 2 * information) / 4
