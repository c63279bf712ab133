"""The outputs of a step's forward passes, so that the caller gets the boxes that belong to the logits it returns."""

from typing import Any

import torch
from torch import Tensor

from driftwise.errors import DriftwiseError
from driftwise.tasks import Task, nested


class Passes:
    def __init__(self) -> None:
        self._made: list[tuple[Tensor, Any]] = []

    def note(self, logits: Tensor, output: Any) -> None:
        self._made.append((logits.detach(), nested.map_tensors(Tensor.detach, output)))

    def output_for(self, logits: Tensor, task: Task) -> Any:
        """For each image, the output of the pass whose logits are nearest to these."""
        alike = [(made, output) for made, output in self._made if made.shape[1:] == logits.shape[1:]]
        if not alike:
            raise DriftwiseError(f"For {task.name}, a step must return logits of the shape that its network gives.")
        for made, output in alike:
            if torch.equal(made, logits):
                return output
        rows = [(made, output, row) for made, output in alike for row in range(len(made))]
        chosen = []
        for index, wanted in enumerate(logits):
            gaps = [(float((made[row] - wanted).abs().mean()), row != index) for made, _, row in rows]
            made, output, row = rows[gaps.index(min(gaps))]
            chosen.append(task.take(output, [row], len(made)))
        return task.join(chosen)
