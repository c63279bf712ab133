"""Judging, without labels, whether a correction helps."""

from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.health.source_features import SourceFeatures
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.constants import CONSTANTS
from driftwise.methods.auto.window import Sample
from driftwise.tasks import Task


class Candidate(IntEnum):
    """Each does what the one before does, and more."""

    FROZEN = 0
    FILTER = 1
    EARLY_LAYERS = 2
    ALL_LAYERS = 3


class Audit(nn.Module):
    """Keeps each correction's mean lead over the frozen model on the same images, in two scores.

    The first score picks the candidate, and the second can veto it. Neither depends on the mix of classes.
    """

    stored = Stored("source", "sample", "lead", "squared_lead", "choice")

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.source, self.sample = SourceFeatures(shapes), Sample(shapes)
        self.lead = nn.Buffer(shapes.zeros(len(Candidate), 2))
        self.squared_lead = nn.Buffer(shapes.zeros(len(Candidate), 2))
        self.choice = nn.Buffer(shapes.zeros())

    def scores(self, task: Task, logits: Tensor, features: Tensor) -> Tensor:
        """(images, 2), in which higher is better."""
        margin, relative = task.margins(logits)
        first = self.source.vote(features, logits.argmax(1), CONSTANTS.neighbours) if self.source.size else relative
        return torch.stack([first, margin], 1)

    def observe(self, scores: Tensor, weights: Tensor) -> Tensor:
        """Take in the scores (candidates, images, 2) of one batch, choose anew, and return the batch's share."""
        leads = (scores - scores[0]).nan_to_num(-1e3, -1e3, -1e3)
        count = weights.sum().clamp(min=1)
        shares = weights / weights.sum()
        lead, squared_lead = shares @ leads, shares @ leads.square()

        # A batch that the followed candidate loses, and by far more than it ever has, voids the running verdict.
        followed = torch.arange(len(Candidate), device=lead.device) == self.choice
        error = ((self.squared_lead - self.lead.square()).clamp(min=0) / count).sqrt()
        reversed_ = (lead < 0) & (lead < self.lead - CONSTANTS.reversal * error)
        self.sample.length.mul_(~(reversed_.all(1) & followed).any())

        rate = self.sample.add(count, CONSTANTS.longest_audit)
        self.lead.lerp_(lead, rate)
        self.squared_lead.lerp_(squared_lead, rate)
        self.choice.copy_(self._best())
        return rate

    def _best(self) -> Tensor:
        # About zero and not about the mean, so that a few images that happen to agree prove nothing.
        error = (self.squared_lead * self.sample.chance).sqrt()
        needed = CONSTANTS.vote_lead if self.source.size else CONSTANTS.margin_lead
        assured = self.lead[:, 0] - needed * error[:, 0]
        passes = (assured > 0) & (self.lead[:, 1] >= 0)
        return F.pad(torch.where(passes, self.lead[:, 0], -1)[1:], (1, 0)).argmax()
