"""Running a model once, to see its task and how many classes it has."""

from contextlib import suppress

import torch
from torch import nn

from driftwise.data.preprocessing import Preprocessing
from driftwise.errors import DriftwiseError
from driftwise.tasks import Detection, SingleLabel, Task
from driftwise.tasks.outputs import FOR_A_DETECTOR
from driftwise.tasks.recognition import Expectation

_AS_TORCHVISION = (
    "A detector's output must be a YOLO's, DETR's or torchvision's. Wrap any other in a file.py:function that returns, "
    "for each image, a dict of boxes, labels and scores."
)


@torch.no_grad()
def examine(module: nn.Module, preprocessing: Preprocessing) -> tuple[type[Task], int]:
    """The task and the number of outputs, which for a detector leaves out "no object"."""
    like = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.zeros(()))
    expected = Expectation.of(module, None, False, None, False)

    def run(size: tuple[int, int]) -> tuple[type[Task], int]:
        blank = torch.zeros(1, preprocessing.channels, *size, dtype=like.dtype, device=like.device)
        output = module.eval()(blank)
        try:
            task = expected.task(module, blank, output)
        except DriftwiseError as error:
            raise DriftwiseError(str(error).replace(FOR_A_DETECTOR, _AS_TORCHVISION)) from error
        count = task.logits(output).shape[-1] - 1 if isinstance(task, Detection) else task.scores(output).shape[-1]
        return type(task), count

    failures = (RuntimeError, ValueError, AssertionError, IndexError, TypeError)
    if (size := preprocessing.input_size) is not None:
        try:
            return run(size)
        except DriftwiseError:
            raise
        except failures as error:
            raise DriftwiseError(
                f"The model fails on images of {'×'.join(map(str, (preprocessing.channels, *size)))} "
                f"({next(iter(str(error).splitlines()), '')}). Give the --size and --channels that it was trained on."
            ) from error
    unknown = DriftwiseError("Cannot tell how many classes the model has. Give its input size with --size.")
    for side in (64, 256) if expected.kind else (64,):
        with suppress(*failures):
            try:
                return run((side, side))
            except DriftwiseError as error:
                unknown = error
    # It takes one size only, which the data will show.
    heads = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    if expected.kind or not heads:
        raise unknown
    return SingleLabel, heads[-1].out_features
