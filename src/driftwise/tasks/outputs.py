"""Finding the logits in whatever a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from driftwise.errors import DriftwiseError

FOR_A_DETECTOR = "For a detector, pass scores=, a function that reads (images, boxes, classes) from its output."


def main_tensor(output: Any) -> Tensor:
    """The tensor that holds a model's class scores: its output, `.logits`, a dict's entry or a tuple's first item."""
    if isinstance(output, Tensor):
        if not output.is_floating_point():
            raise DriftwiseError(
                f"The model returns {output.dtype}, so its decisions. Adaptation needs its class scores: leave out "
                "the final argmax or threshold."
            )
        return output
    if hasattr(output, "logits"):
        return main_tensor(output.logits)
    if isinstance(output, Mapping):
        for key in ("logits", "out", "output", "probabilities", "probs"):
            if key in output:
                return main_tensor(output[key])
        if len(output) == 1:
            return main_tensor(next(iter(output.values())))
        raise DriftwiseError(
            f"The model returns the keys {list(output)}. Return its class scores under 'logits'. {FOR_A_DETECTOR}"
        )
    if isinstance(output, tuple | list) and output:
        return main_tensor(output[0])
    raise DriftwiseError(f"The model returns a {type(output).__name__}. Make it return a tensor of class scores.")


def logits_of(output: Any) -> Tensor:
    """The (images, classes) tensor in a classifier's output."""
    scores = main_tensor(output)
    if scores.ndim == 1:
        return scores[:, None]
    if scores.ndim >= 2 and all(size == 1 for size in scores.shape[2:]):
        return scores.flatten(1)
    raise DriftwiseError(
        f"The model returns shape {tuple(scores.shape)}, not (images, classes). Pass a classifier with its head. "
        + (FOR_A_DETECTOR if scores.ndim == 3 else "")
    )
