"""Using runs of one class as evidence, where the stream has shown that it has them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core.state import Stored
from driftwise.methods.auto.stage import AnswerStage, Setting, SourceSummary

_CHAINS = (0.3, 1), (0.6, 1), (0.85, 1), (0.96, 1), (0.99, 1), (0.9, 0.1)
"""The chance that the class stays, and the weight of the latest image. The last is the rival of the others:
independent images whose mix of classes drifts, which is also what a model's changing bias looks like."""
_TEMPERATURES = 0.25, 0.5, 1.0, 2.0, 4.0
_BELIEVED = 0.6
"""Whether there are runs is judged on top answers, each believed this far. In soft outputs, a faint but lasting bias
would add up to an endless run."""
_HORIZON = 400
"""Images over which the chains are compared, and the model's usual outputs and margin are averaged."""
_EVIDENCE = 5.0
"""Nats by which a chain must have predicted better than "no runs" before it is used."""
_SMOOTHING = 0.1
"""Of the usual outputs, so that no class is ruled out."""
_CLEAR = 0.55
"""An answer stays if its margin passes this share of the mean one: on the source, or else on the stream."""


def _margins(logits: Tensor) -> Tensor:
    top = logits.topk(2).values
    return top[..., :1] - top[..., 1:]


class LabelMemory(AnswerStage):
    """A set of Markov chains over the class, each scored by how well it has predicted the model's next output.

    In a chain the class stays, or else is drawn anew from the model's usual outputs. The chains also differ in the
    temperature at which they read the logits, so the model need not be calibrated. The best one moves the answers.
    Each label of a multi-label head has its own chains.
    """

    name, title, gives_context = "memory", "label memory", True
    export_note = "auto's label memory is in use, and an exported model predicts each image on its own."
    stored = Stored(
        *("acts", "belief", "scores", "trust", "usual", "seen", "margin", "best", "best_belief"),
        constant=("source_margin",),
    )

    @staticmethod
    def suits(setting: Setting) -> bool:
        return setting.label_memory and not setting.dense

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        shapes, size = setting.shapes, setting.answer
        chains, temperatures = (shapes.zeros().new_tensor(table) for table in (_CHAINS, _TEMPERATURES))
        readings, per_class = len(temperatures) + 1, [1] * len(size)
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
        # The best chain's odds of leaving and of staying in each class, its temperature, and the largest move.
        self.best = nn.Buffer(shapes.zeros(4, *size) + 1)
        self.best_belief = nn.Buffer(self.belief[0, 0].clone())

    def calibrate(self, source: SourceSummary) -> None:
        self.source_margin.copy_(_margins(source.logits).mean(0))

    def learn(self, logits: Tensor, features: Tensor, novelty: Tensor, usable: Tensor) -> None:
        """A row that is not `usable`, such as a frame of a blackout, neither starts a run nor ends one."""
        count = usable.sum()
        top = torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), _BELIEVED)
        answers = top + (1 - _BELIEVED) / logits.shape[-1]
        probabilities = torch.cat([(logits[:, None] / self.temperatures).softmax(-1), answers[:, None]], 1)
        used = usable.view(-1, *[1] * self.usual.ndim)
        counted = probabilities * used
        usual = (self.seen * self.usual + counted.cumsum(0) - counted) / (self.seen + used.cumsum(0) - used)
        self.usual.copy_((self.seen * self.usual + counted.sum(0)) / (self.seen + count))
        self.seen.add_(count).clamp_(max=_HORIZON)
        stays, used = self.stickiness / _smoothed(usual)[:, None], used[:, None]
        belief, _, fits = _run_chains(self.belief, 1 - self.stickiness, stays, probabilities, used * self.uptake)
        self.belief.copy_(belief)
        self.scores.add_((used * fits.log()).sum(0)).mul_((-count / _HORIZON).exp())
        rate = torch.where(self.margin > 0, count / (count + _HORIZON / 2), 1)
        self.margin.lerp_((used[:, 0, 0] * _margins(logits)).sum(0) / count, rate)
        self.derive()

    def derive(self) -> None:
        lead = self.scores[:-1, -1].amax(0) - self.scores[-1, -1].clamp(min=0)
        self.trust.copy_((lead / _EVIDENCE - 1).clamp(0, 1))
        self.acts.copy_((self.trust > 0).any())
        stickiness, temperature = self._of_best(self.stickiness[:-1]), self._of_best(self.temperatures)
        stays = stickiness / _smoothed(self._of_best(self.usual[:-1]))
        clear = _CLEAR * torch.where(self.source_margin > 0, self.source_margin, self.margin)
        self.best.copy_(torch.stack(torch.broadcast_tensors(1 - stickiness, stays, temperature, clear)))
        self.best_belief.copy_(self._of_best(self.belief[:-1, :-1]))

    def forward(self, logits: Tensor, features: Tensor, usable: Tensor, foreign: Tensor) -> Tensor:
        """Each row is moved by what the rows before it say. An answer with a clear margin stands."""
        leaves, stays, temperature, clear = self.best
        used, probabilities = usable.view(-1, *[1] * stays.ndim), (logits / temperature).softmax(-1)
        belief, odds, _ = _run_chains(self.best_belief, leaves, stays.expand_as(logits), probabilities, used)
        self.best_belief.copy_(belief)
        move = self.trust * temperature * odds.log()
        return logits + move.maximum(move.amax(-1, keepdim=True) - clear)

    def _of_best(self, values: Tensor) -> Tensor:
        scores = self.scores[:-1, :-1]
        return (scores.flatten(0, 1).softmax(0).view_as(scores) * values).sum((0, 1))


def _smoothed(usual: Tensor) -> Tensor:
    return (1 - _SMOOTHING) * usual + _SMOOTHING / usual.shape[-1]


def _run_chains(belief: Tensor, leaves: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The last belief, and for each row the odds that it gave each class against the usual, and how they paid."""

    def advance(belief: Tensor, row: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        stays, likelihood, uptake = row
        odds = torch.addcmul(leaves, stays, belief)
        joint = odds * likelihood
        fit = joint.sum(-1, keepdim=True)
        return torch.addcmul(belief, joint / fit - belief, uptake), (odds, fit)

    belief, (odds, fits) = _scan(advance, belief, rows)
    return belief, odds, fits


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
