"""Frames that must not be learnt from. In torch, `Intake` finds them before the step, with reads that no graph has."""

from collections.abc import Sequence

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from driftwise.core.input.intake import BLANK_SPAN
from driftwise.deploy.adaptive_onnx.graph import Graph

# The largest prime that a float32 can count to.
_PRIME = 2**24 - 3


def novel_frames(x: Tensor, last_frame: Tensor, std: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Whether a batch is neither all blank nor one frame over and over, and its last frame's checksum (never 0)."""
    spans = (x.amax((2, 3)) - x.amin((2, 3))) * x.new_tensor(std)
    # Whole numbers, so that a frame's sum does not depend on its place in a batch.
    rows = (x * 2**12 + x * torch.linspace(0, 2**12, x.shape[3])).long().sum(3).flatten(1)
    checksums = ((rows * torch.arange(1, rows.shape[1] + 1)).sum(1) % _PRIME + 1).to(x.dtype)
    is_alone = torch.ones_like(checksums).sum() == 1
    moves = (checksums.amax(0) != checksums.amin(0)) | (is_alone & (checksums[0] != last_frame))
    return moves & (spans.amax((0, 1)) > BLANK_SPAN), checksums[-1]


def is_finite(graph: Graph, values: str, axes: Sequence[int]) -> str:
    """Whether all `values` along these axes are."""
    # Times zero, an infinite value is NaN too.
    sums = graph.op("ReduceSum", graph.op("Mul", values, np.float32(0)), list(axes), keepdims=0)
    return str(graph.op("Not", graph.op("IsNaN", sums)))


def finite_images(graph: Graph, images: str) -> tuple[str, str, str]:
    """Whether each image is finite, whether any is, and those that are. If none is, one image of zeros."""
    finite = is_finite(graph, images, [1, 2, 3])
    rows = graph.op("Reshape", graph.op("NonZero", finite), [-1])
    any_finite = graph.op("Greater", graph.op("Size", rows), 0)

    def zeros(branch: Graph) -> list[str]:
        shape = branch.op("Concat", [1], branch.op("Shape", images, start=1), axis=0)
        return [branch.op("ConstantOfShape", shape)]

    (kept,) = graph.either(any_finite, lambda branch: [branch.op("Gather", images, rows)], zeros)
    return finite, any_finite, kept


def with_nan_rows(graph: Graph, logits: str, finite: str, any_finite: str, dimensions: int) -> str:
    """The logits of the finite images, back in their rows."""

    def spread(branch: Graph) -> list[str]:
        counts = branch.op("CumSum", branch.op("Cast", finite, to=TensorProto.INT64), 0)
        rows = branch.op("Gather", logits, branch.op("Sub", counts, 1))
        return [branch.op("Where", branch.op("Unsqueeze", finite, list(range(1, dimensions))), rows, np.float32("nan"))]

    has_all = graph.op("Equal", graph.op("Gather", graph.op("Shape", logits), 0), graph.op("Size", finite))
    return graph.either(graph.op("And", any_finite, has_all), lambda _: [logits], spread)[0]
