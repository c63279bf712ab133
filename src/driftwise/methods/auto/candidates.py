"""The corrections that the audit chooses from."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored


class Candidates(nn.Module):
    """The frozen model; each input stage; and after the last of those, the early layers' statistics and then all."""

    stored = Stored("simplest", "followed", "parts")

    def __init__(self, input_stages: int, aligns: bool, shapes: Shapes) -> None:
        super().__init__()
        self.input_stages, self.count = input_stages, 1 + input_stages + 2 * aligns
        self.numbers = nn.Buffer(torch.arange(self.count, device=shapes.device), persistent=False)
        self.first, self.last = (nn.Buffer(self.numbers[place].clone(), persistent=False) for place in (0, -1))
        # For each candidate, the first that does the same. Only that one needs a pass.
        self.simplest = nn.Buffer(torch.zeros_like(self.numbers))
        self.followed = nn.Buffer(shapes.zeros(dtype=torch.long))
        # For each candidate: whether it uses each input stage, any layer's statistics, and those of all.
        self.parts = nn.Buffer(shapes.zeros(self.count, input_stages + 2, dtype=torch.bool))

    def derive(self, acts: list[Tensor]) -> None:
        """From the `acts` of the input stages and the layers."""
        adds = torch.cat([self.numbers[:1] > 0, *(each.reshape(-1) for each in acts)])
        # A running maximum, for which ONNX has no operator.
        self.simplest.copy_((adds * self.numbers).expand(self.count, -1).tril().amax(1))
        inputs = self.input_stages
        stage = self.simplest.minimum(self.simplest[inputs])[:, None] == self.numbers[1 : inputs + 1]
        layers = self.simplest[:, None] > F.pad(self.numbers[:1], (0, 1), value=1) + inputs
        self.parts.copy_(torch.cat([stage, layers], 1))

    def follow(self, choice: Tensor) -> None:
        self.followed.copy_(self.simplest.index_select(0, choice[None])[0])

    def passes_for(self, wanted: Tensor) -> Tensor:
        """Which passes give the outputs of the `wanted` candidates."""
        return ((self.simplest == self.numbers[:, None]) & wanted).any(1)
