"""Choosing the scores, where a model returns several tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.errors import DriftwiseError
from driftwise.tasks import nested
from driftwise.tasks.outputs import SCORE_NAMES

CHOICE_ATTRIBUTE = "driftwise_scores"
"""A loaded model keeps the user's choice under this name."""


def place_of_scores(model: nn.Module, output: Any, given: int | str | None) -> int | None:
    """Among the output's tensors. None if there is no choice: it has one, or one is named as scores are.

    Otherwise it is the first that holds neither whole numbers, nor another's probabilities, nor features.
    """
    parts, names = nested.tensors(output), _names(output)
    if given is not None:
        if str(given) not in (*names, *map(str, range(len(parts)))):
            raise DriftwiseError(f"The model has no output {given!r}. Choose one of: {_listed(output)}.")
        return names.index(str(given)) if str(given) in names else int(given)
    if len(parts) < 2 or set(names) & set(SCORE_NAMES) or hasattr(output, "logits"):
        return None
    heads = {(layer.in_features, layer.out_features) for layer in model.modules() if isinstance(layer, nn.Linear)}
    floats = [part for part in parts if part.is_floating_point() and part.ndim]

    def follows_from(part: Tensor, other: Tensor) -> bool:
        if part.shape != other.shape:
            return other.ndim == 2 and (part[0].numel(), other.shape[1]) in heads
        activated = other.softmax(min(1, other.ndim - 1)), other.sigmoid()
        return any(torch.allclose(part, each, atol=1e-3) for each in activated)

    fit = [part for part in floats if not any(other is not part and follows_from(part, other) for other in floats)]
    return next((place for place, part in enumerate(parts) if fit and part is fit[0]), None)


def choice_note(output: Any, place: int, is_kept: bool) -> str:
    others = "The others come back as the model gives them" if is_kept else "The answer leaves the others out"
    return (
        f"The model has several outputs: {_listed(output)}. Its scores are taken from {_names(output)[place]}. "
        f"{others}. To choose another, give its name or number as scores=, or as --scores."
    )


def _names(output: Any) -> list[str]:
    """Of each tensor: its key or field, or else its number."""
    fields = output._asdict() if hasattr(output, "_asdict") else output if isinstance(output, Mapping) else {}
    named = {id(part): str(name) for name, part in fields.items()}
    return [named.get(id(part), str(place)) for place, part in enumerate(nested.tensors(output))]


def _listed(output: Any) -> str:
    pairs = list(zip(_names(output), nested.tensors(output), strict=True))[:8]
    return ", ".join(f"{name} of size {'×'.join(map(str, part.shape[1:])) or 1}" for name, part in pairs)
