"""The outputs of a step's forward passes, so that the caller gets the boxes that belong to the logits it returns."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core.model.network import Network
from driftwise.errors import DriftwiseError
from driftwise.tasks import Task, nested


@contextmanager
def recorded_outputs(adapter: nn.Module) -> Iterator[list[Any]]:
    """A list that gets the output of each pass that the adapter's networks make within the block."""
    outputs: list[Any] = []

    def note(_: nn.Module, inputs: Any, output: Any) -> None:
        outputs.append(nested.map_tensors(Tensor.detach, output))

    with ExitStack() as hooks:
        for part in adapter.modules():
            if isinstance(part, Network):
                hooks.enter_context(part.model.register_forward_hook(note))
        yield outputs


def output_for(logits: Tensor, outputs: Sequence[Any], task: Task) -> Any:
    """For each image, the output whose logits are nearest to these."""
    made = [(task.logits(output).to(logits.dtype), output) for output in outputs]
    if not (alike := [(own, output) for own, output in made if own.shape[1:] == logits.shape[1:]]):
        raise DriftwiseError(f"For {task.name}, a step must return logits of the shape that its network gives.")
    for own, output in alike:
        if torch.equal(own, logits):
            return output
    rows = [(own, output, row) for own, output in alike for row in range(len(own))]
    chosen = []
    for index, wanted in enumerate(logits):
        gaps = [(float((own[row] - wanted).abs().mean()), row != index) for own, _, row in rows]
        own, output, row = rows[gaps.index(min(gaps))]
        chosen.append(task.take(output, [row], len(own)))
    return task.join(chosen)
