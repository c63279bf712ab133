"""Using runs of one class as evidence, where the stream has shown that it has them."""

import torch
from torch import Tensor, nn

from driftwise.core.probing import Shapes

_STICKINESS = (0.3, 0.6, 0.85, 0.96, 0.99)
_TEMPERATURES = (0.25, 0.5, 1.0, 2.0, 4.0)
_SCORED_IMAGES = 200
# In nats: how much better than "no runs" a chain must have predicted before it is listened to.
_DOUBT = 5.0
_SMOOTHING = 0.1


class LabelMemory(nn.Module):
    """A set of Markov chains over the class, each scored by how well it has predicted the model's next output.

    In a chain the class stays with some probability, or else is drawn anew from the model's recent outputs; so a
    model's bias towards a class is not mistaken for a run. The chains also differ in the temperature at which they
    read the logits, so the model need not be calibrated. Each label of a multi-label head has its own chains.
    """

    def __init__(self, size: tuple[int, ...], shapes: Shapes) -> None:
        super().__init__()
        self.stickiness = nn.Buffer(
            shapes.zeros().new_tensor(_STICKINESS).view(-1, 1, *[1] * len(size)), persistent=False
        )
        self.temperatures = nn.Buffer(
            shapes.zeros().new_tensor(_TEMPERATURES).view(-1, *[1] * len(size)), persistent=False
        )
        chains = (len(_STICKINESS), len(_TEMPERATURES))
        self.belief = nn.Buffer(shapes.zeros(*chains, *size) + 1 / shapes.classes)
        self.usual = nn.Buffer(shapes.zeros(chains[1], *size) + 1 / shapes.classes)
        self.scores = nn.Buffer(shapes.zeros(*chains, *size[:-1], 1))
        self.seen = nn.Buffer(shapes.zeros() + max(shapes.classes, 20))
        self.longest = max(500, 10 * shapes.classes)

    def forward(self, logits: Tensor) -> Tensor:
        """The logits, each row moved by what the rows before it say; exactly as they came if there are no runs."""
        count = len(logits)
        probabilities = (logits[:, None] / self.temperatures).softmax(-1)
        # What is usual for each row counts the rows before it, so the batch size hardly matters.
        before = torch.arange(count, dtype=logits.dtype, device=logits.device).view(-1, *[1] * logits.ndim)
        usual = (self.seen * self.usual + probabilities.cumsum(0) - probabilities) / (self.seen + before)
        usual = (1 - _SMOOTHING) * usual + _SMOOTHING / logits.shape[-1]
        stays = self.stickiness / usual[:, None]
        leaves = 1 - self.stickiness

        belief, odds, fits = self.belief, [], []
        for row_stays, row in zip(stays, probabilities, strict=True):
            odds.append(torch.addcmul(leaves, row_stays, belief))
            joint = odds[-1] * row
            fits.append(joint.sum(-1, keepdim=True))
            belief = joint / fits[-1]
        log_fits = torch.stack(fits).log()
        scores = (self.scores + log_fits.cumsum(0) - log_fits).flatten(1, 2)
        moves = (self.temperatures * torch.stack(odds).log()).flatten(1, 2)
        trust = (scores.amax(1) / _DOUBT - 1).clamp(0, 1)

        self.belief.copy_(belief)
        self.scores.add_(log_fits.sum(0)).mul_((1 - 1 / _SCORED_IMAGES) ** count)
        self.usual.lerp_(probabilities.mean(0), count / (self.seen + count))
        self.seen.add_(count).clamp_(max=self.longest)
        return logits + trust * (scores.softmax(1) * moves).sum(1)
