"""Seeing, without labels, that a method's answers are worse than the frozen model's, whatever the cause."""

import torch
from torch import Tensor, nn

from driftwise.core.state import Stored
from driftwise.tasks import Task

# Short, since harm that sets in costs on every image until it is seen.
_WINDOW = 100
# Standard errors by which the method must trail for harm to be found.
_TRAILS_BY = 2.5
# Of the probability. A method that moves less than this cannot cost much, however unsure its answers.
_LEAST_MOVED = 0.15


class Harm(nn.Module):
    """The running lead of the method's relative margins over the frozen model's, on the same images.

    Batch statistics on a run of one class, or statistics learnt in a blackout, blur the answers and so lose that lead.
    A healthy method keeps it whatever the mix of classes.
    """

    stored = Stored("averages", "chance", "found")

    def __init__(self) -> None:
        super().__init__()
        self.averages = nn.Buffer(torch.zeros(4))  # lead, squared lead, moved probability, filled share
        self.chance = nn.Buffer(torch.zeros(()))
        self.found = nn.Buffer(torch.tensor(False))

    def observe(self, task: Task, logits: Tensor, frozen: Tensor) -> None:
        lead = (task.margins(logits)[1] - task.margins(frozen)[1]).nan_to_num(-1.0)
        moved = task.disagreement(logits, frozen).nan_to_num(1.0)
        rate = 1 - (1 - 2 / _WINDOW) ** len(lead)
        now = torch.stack([lead, lead.square(), moved, torch.ones_like(lead)]).mean(1)
        self.averages.lerp_(now.to(self.averages.dtype), rate)
        self.chance.mul_((1 - rate) ** 2).add_(rate**2 / len(lead))
        lead, squared, moved, filled = self.averages
        error = (squared / filled * self.chance).sqrt()
        sets_in = (lead < -_TRAILS_BY * error) & (moved > _LEAST_MOVED * filled)
        # Once found, it stands until the method has stopped trailing.
        self.found.copy_(sets_in | (self.found & (lead < 0)))
