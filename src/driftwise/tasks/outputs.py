"""Finding the logits in whatever a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from driftwise.errors import DriftwiseError


def logits_of(output: Any) -> Tensor:
    """The (images, classes) tensor in a model's output: itself, `.logits`, a dict's entry or a tuple's first item."""
    if isinstance(output, Tensor):
        if output.ndim == 1:
            return output[:, None]
        if output.ndim >= 2 and all(size == 1 for size in output.shape[2:]):
            return output.flatten(1)
        raise DriftwiseError(
            f"The model returns shape {tuple(output.shape)}, not (images, classes). Pass a classifier with its head."
        )
    if hasattr(output, "logits"):
        return logits_of(output.logits)
    if isinstance(output, Mapping):
        for key in ("logits", "out", "output"):
            if key in output:
                return logits_of(output[key])
        if len(output) == 1:
            return logits_of(next(iter(output.values())))
        raise DriftwiseError(f"The model returns the keys {list(output)}. Return its class scores under 'logits'.")
    if isinstance(output, tuple | list) and output:
        return logits_of(output[0])
    raise DriftwiseError(f"The model returns a {type(output).__name__}. Make it return a tensor of class scores.")
