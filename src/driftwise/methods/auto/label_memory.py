"""Using runs of one class as evidence, where the stream has shown that it has them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.constants import CONSTANTS

_MARGIN_IMAGES = 200


def _mean_margin(logits: Tensor) -> Tensor:
    top = logits.topk(2).values
    return (top[..., :1] - top[..., 1:]).mean(0)


class LabelMemory(nn.Module):
    """A set of Markov chains over the class, each scored by how well it has predicted the model's next output.

    In a chain the class stays, or else is drawn anew from the model's usual outputs. The chains also differ in the
    temperature at which they read the logits, so the model need not be calibrated. Each label of a multi-label head
    has its own chains.
    """

    stored = Stored("belief", "scores", "trust", "usual", "seen", "margin", constant=("source_margin",))

    def __init__(self, size: tuple[int, ...], shapes: Shapes) -> None:
        super().__init__()
        chains, temperatures = (
            shapes.zeros().new_tensor(table) for table in (CONSTANTS.chains, CONSTANTS.temperatures)
        )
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
        # Mean top-two margins, of which that on the source is 0 if there is none.
        self.margin = nn.Buffer(shapes.zeros(*size[:-1], 1))
        self.source_margin = nn.Buffer(shapes.zeros(*size[:-1], 1))

    def calibrate(self, logits: Tensor) -> None:
        self.source_margin.copy_(_mean_margin(logits))

    def forward(self, logits: Tensor, usable: Tensor) -> Tensor:
        """The logits, each row moved by what the rows before it say; exactly as they came if there are no runs.

        A row that is not `usable`, such as a frame of a blackout, neither starts a run nor ends one.
        """
        count = logits.new_ones(logits.shape[0]).sum()
        top = torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), CONSTANTS.believed)
        answers = top + (1 - CONSTANTS.believed) / logits.shape[-1]
        probabilities = torch.cat([(logits[:, None] / self.temperatures).softmax(-1), answers[:, None]], 1)
        used = usable.to(logits.dtype).view(-1, *[1] * self.belief.ndim)
        odds, log_fits = self._run_chains(probabilities, self._usual_before_each(probabilities, count), used)
        scores = self.scores + log_fits.cumsum(0) - log_fits
        self.scores.add_(log_fits.sum(0)).mul_((1 - 1 / CONSTANTS.scored_images) ** count)

        lead = scores[:, :-1, -1].amax(1) - scores[:, -1, -1].clamp(min=0)
        trust = (lead / CONSTANTS.evidence_of_runs - 1).clamp(0, 1)
        self.trust.copy_(trust[-1])
        weights = scores[:, :-1, :-1].flatten(1, 2).softmax(1)
        moves = (self.temperatures * odds[:, :-1, :-1].log()).flatten(1, 2)
        move = trust * (weights * moves).sum(1)
        return logits + move.maximum(move.amax(-1, keepdim=True) - self._clear_margin(logits, count))

    def _clear_margin(self, logits: Tensor, count: Tensor) -> Tensor:
        """No class is lowered by more than this against another, so an answer with a larger margin stands."""
        rate = torch.where(self.margin > 0, count / (count + _MARGIN_IMAGES), 1)
        self.margin.lerp_(_mean_margin(logits), rate)
        usual = torch.where(self.source_margin > 0, self.source_margin, self.margin)
        return (CONSTANTS.clear_on_source * usual).minimum(CONSTANTS.clear_on_stream * self.margin)

    def _usual_before_each(self, probabilities: Tensor, count: Tensor) -> Tensor:
        rows, classes = probabilities.shape[0], probabilities.shape[-1]
        before = torch.arange(rows, device=probabilities.device).view(-1, *[1] * self.usual.ndim)
        usual = (self.seen * self.usual + probabilities.cumsum(0) - probabilities) / (self.seen + before)
        self.usual.lerp_(probabilities.mean(0), count / (self.seen + count))
        self.seen.add_(count).clamp_(max=CONSTANTS.usual_images)
        return (1 - CONSTANTS.smoothing) * usual + CONSTANTS.smoothing / classes

    def _run_chains(self, probabilities: Tensor, usual: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
        """For each row and chain: the odds that it gave each class against the usual, and the log of how they paid."""

        def advance(belief: Tensor, row: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            stays, likelihood, uptake = row
            odds = torch.addcmul(leaves, stays, belief)
            joint = odds * likelihood
            fit = joint.sum(-1, keepdim=True)
            return torch.addcmul(belief, joint / fit - belief, uptake), (odds, fit)

        leaves, rows = 1 - self.stickiness, (self.stickiness / usual[:, None], probabilities, used * self.uptake)
        belief, (odds, fits) = _scan(advance, self.belief, rows)
        self.belief.copy_(belief)
        return odds, used * fits.log()


def _scan(advance: Callable[..., Any], carried: Tensor, rows: tuple[Tensor, ...]) -> Any:
    if torch.compiler.is_exporting():
        # A loop in the graph, for any batch size. Run eagerly, this operator would start a compiler.
        from torch._higher_order_ops.scan import scan

        return scan(advance, carried.clone(), rows)
    outputs = []
    for row in zip(*rows, strict=True):
        carried, output = advance(carried, row)
        outputs.append(output)
    return carried, [torch.stack(column) for column in zip(*outputs, strict=True)]
