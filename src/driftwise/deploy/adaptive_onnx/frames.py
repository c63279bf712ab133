"""Frames that are not finite. In torch, `Intake` finds them before the step, with reads that no graph has."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto
from torch import Tensor

from driftwise.deploy.adaptive_onnx.graph import Graph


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


def with_nan_rows(graph: Graph, logits: str, finite: str, any_finite: str, like: Tensor) -> str:
    """An output for the finite images, back in their rows. The others get NaN, or 0 in whole numbers."""
    missing = np.array(np.nan if like.is_floating_point() else 0, like.numpy().dtype)

    def spread(branch: Graph) -> list[str]:
        counts = branch.op("CumSum", branch.op("Cast", finite, to=TensorProto.INT64), 0)
        rows = branch.op("Gather", logits, branch.op("Sub", counts, 1))
        return [branch.op("Where", branch.op("Unsqueeze", finite, np.arange(1, like.ndim)), rows, missing)]

    has_all = graph.op("Equal", graph.op("Gather", graph.op("Shape", logits), 0), graph.op("Size", finite))
    return graph.either(graph.op("And", any_finite, has_all), lambda _: [logits], spread)[0]
