"""Finding the logits in whatever a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from driftwise.errors import DriftwiseError
from driftwise.tasks import nested

FOR_A_DETECTOR = "For a detector, pass scores=, a function that reads (images, boxes, classes) from its output."
SCORE_NAMES = ("logits", "out", "output", "probabilities", "probs")


def main_tensor(output: Any, place: int | None = None) -> Tensor:
    """The tensor that holds a model's class scores: that at `place`, or else the only, the named or the first one."""
    if place is not None and not isinstance(output, Tensor):
        return main_tensor(nested.tensors(output)[place])
    if isinstance(output, Tensor):
        if not output.is_floating_point():
            raise DriftwiseError(
                f"The model returns {output.dtype}, so its decisions. Adaptation needs its class scores: leave out "
                "the final argmax or threshold."
            )
        return output
    if hasattr(output, "logits"):
        return main_tensor(output.logits)
    if named := [key for key in SCORE_NAMES if key in getattr(output, "_fields", ())]:
        return main_tensor(getattr(output, named[0]))
    if isinstance(output, Mapping):
        for key in SCORE_NAMES:
            if key in output:
                return main_tensor(output[key])
        if len(output) == 1:
            return main_tensor(next(iter(output.values())))
        raise DriftwiseError(
            f"The model returns the keys {list(output)}. Return its class scores under 'logits'. {FOR_A_DETECTOR}"
        )
    if isinstance(output, tuple | list) and output:
        # Converters often put the decisions before the scores.
        scores = (part for part in output if not isinstance(part, Tensor) or part.is_floating_point())
        return main_tensor(next(scores, output[0]))
    raise DriftwiseError(f"The model returns a {type(output).__name__}. Make it return a tensor of class scores.")


def with_scores(output: Any, scores: Tensor, place: int | None = None) -> Any:
    """`output` with `scores` in place of its own. Without an output, the scores."""
    if output is None:
        return scores
    old = main_tensor(output, place)
    return nested.map_tensors(lambda part: scores.reshape(-1, *old.shape[1:]) if part is old else part, output)


def logits_of(output: Any, place: int | None = None) -> Tensor:
    """The (images, classes) tensor in a classifier's output."""
    scores = main_tensor(output, place)
    if scores.ndim == 1:
        return scores[:, None]
    if scores.ndim >= 2 and all(size == 1 for size in scores.shape[2:]):
        return scores.flatten(1)
    raise DriftwiseError(
        f"The model returns shape {tuple(scores.shape)}, not (images, classes). Pass a classifier with its head. "
        + (FOR_A_DETECTOR if scores.ndim == 3 else "")
    )
