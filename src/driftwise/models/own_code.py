"""A model from a function or class in the user's own file."""

import inspect

from torch import nn

from driftwise.core.files import import_object
from driftwise.core.model.cloning import clone, unwrap
from driftwise.errors import DriftwiseError
from driftwise.models.blueprint import Blueprint


def from_file(reference: str) -> Blueprint:
    maker = import_object(reference)
    if not callable(maker):
        raise DriftwiseError(f"{reference} is a {type(maker).__name__}. Name a function that returns the model.")
    ready_made = isinstance(maker, nn.Module)
    sized = None if ready_made else inspect.signature(maker).parameters.get("num_classes")

    def build(count: int | None) -> nn.Module:
        if sized is not None and sized.default is sized.empty:
            count = count or 2  # Any number will do until the weights or the data give the right one.
        try:
            module = maker if ready_made else maker(num_classes=count) if sized and count else maker()
            # The function may hand out one object every time, which loading weights must not alter.
            module = clone(unwrap(module)) if isinstance(module, nn.Module) else module
        except Exception as error:
            raise DriftwiseError(
                f"Calling {reference} failed with {error!r}. It must return the model, and need no argument "
                "but, if you like, num_classes."
            ) from error
        if not isinstance(module, nn.Module):
            raise DriftwiseError(f"{reference} returns a {type(module).__name__}. Make it return a torch.nn.Module.")
        return module

    return Blueprint(build, needs_weights=sized is not None and sized.default is sized.empty)
