"""Using runs of one class as evidence, where the stream has shown that it has them."""

import torch
from torch import Tensor, nn

from driftwise.core.model.probing import Shapes

# (The chance that the class stays, the weight of the latest image in the belief.) The last is no chain but their
# rival: independent images whose mix of classes drifts, which is also what a model's changing bias looks like.
_CHAINS = ((0.3, 1), (0.6, 1), (0.85, 1), (0.96, 1), (0.99, 1), (0.9, 0.1))
_TEMPERATURES = (0.25, 0.5, 1.0, 2.0, 4.0)
# Whether there are runs at all is judged on the model's top answers alone, each believed this far. Soft outputs will
# not do: a faint but lasting lean towards one class adds up, and looks like an endless run.
_BELIEVED = 0.6
_SCORED_IMAGES = 400
# In nats: how much better than "no runs" a chain must have predicted before it is listened to.
_DOUBT = 5.0
_SMOOTHING = 0.1
_USUAL_IMAGES = 500


class LabelMemory(nn.Module):
    """A set of Markov chains over the class, each scored by how well it has predicted the model's next output.

    In a chain the class stays, or else is drawn anew from the model's usual outputs. The chains also differ in the
    temperature at which they read the logits, so the model need not be calibrated. Each label of a multi-label head
    has its own chains.
    """

    def __init__(self, size: tuple[int, ...], shapes: Shapes) -> None:
        super().__init__()
        chains, temperatures = (shapes.zeros().new_tensor(table) for table in (_CHAINS, _TEMPERATURES))
        readings = len(temperatures) + 1
        per_class = [1] * len(size)
        self.stickiness = nn.Buffer(chains[:, 0].clone().view(-1, 1, *per_class), persistent=False)
        self.uptake = nn.Buffer(chains[:, 1].clone().view(-1, 1, *per_class), persistent=False)
        self.temperatures = nn.Buffer(temperatures.view(-1, *per_class), persistent=False)
        self.belief: Tensor = nn.Buffer(shapes.zeros(len(chains), readings, *size) + 1 / shapes.classes)
        self.scores = nn.Buffer(shapes.zeros(len(chains), readings, *size[:-1], 1))
        self.trust = nn.Buffer(shapes.zeros(*size[:-1], 1))
        self.usual = nn.Buffer(shapes.zeros(readings, *size) + 1 / shapes.classes)
        self.seen = nn.Buffer(shapes.zeros() + 20)

    def forward(self, logits: Tensor) -> Tensor:
        """The logits, each row moved by what the rows before it say; exactly as they came if there are no runs."""
        top = torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), _BELIEVED)
        answers = top + (1 - _BELIEVED) / logits.shape[-1]
        probabilities = torch.cat([(logits[:, None] / self.temperatures).softmax(-1), answers[:, None]], 1)
        odds, log_fits = self._run_chains(probabilities, self._usual_before_each(probabilities))
        scores = self.scores + log_fits.cumsum(0) - log_fits
        self.scores.add_(log_fits.sum(0)).mul_((1 - 1 / _SCORED_IMAGES) ** len(logits))

        lead = scores[:, :-1, -1].amax(1) - scores[:, -1, -1].clamp(min=0)
        trust = (lead / _DOUBT - 1).clamp(0, 1)
        self.trust.copy_(trust[-1])
        weights = scores[:, :-1, :-1].flatten(1, 2).softmax(1)
        moves = (self.temperatures * odds[:, :-1, :-1].log()).flatten(1, 2)
        return logits + trust * (weights * moves).sum(1)

    def _usual_before_each(self, probabilities: Tensor) -> Tensor:
        count, classes = len(probabilities), probabilities.shape[-1]
        before = torch.arange(count, device=probabilities.device).view(-1, *[1] * self.usual.ndim)
        usual = (self.seen * self.usual + probabilities.cumsum(0) - probabilities) / (self.seen + before)
        self.usual.lerp_(probabilities.mean(0), count / (self.seen + count))
        self.seen.add_(count).clamp_(max=_USUAL_IMAGES)
        return (1 - _SMOOTHING) * usual + _SMOOTHING / classes

    def _run_chains(self, probabilities: Tensor, usual: Tensor) -> tuple[Tensor, Tensor]:
        """For each row and chain: the odds that it gave each class against the usual, and the log of how they paid."""
        leaves = 1 - self.stickiness
        belief, odds, fits = self.belief, [], []
        for stays, row in zip(self.stickiness / usual[:, None], probabilities, strict=True):
            odds.append(torch.addcmul(leaves, stays, belief))
            joint = odds[-1] * row
            fits.append(joint.sum(-1, keepdim=True))
            belief = belief.lerp(joint / fits[-1], self.uptake)
        self.belief.copy_(belief)
        return torch.stack(odds), torch.stack(fits).log()
