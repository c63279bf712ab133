"""The branches between the pieces of a step, in a form that can be run or written into an ONNX file."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Flow:
    """Runs each piece at once. The exporter's subclass records it, and both sides of each branch.

    So a step that is written against a flow does nothing with a tensor but hand it to one of these methods.
    """

    is_recorded = False
    """If it is, a model's whole output is a flat tuple."""

    def __call__(self, piece: Callable[..., T], *arguments: Any) -> T:
        return piece(*arguments)

    def either(self, condition: Tensor, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        return then() if condition else otherwise()

    def when(self, condition: Tensor, then: Callable[[], Any]) -> Any:
        """The result may be used only where the condition holds."""
        return then() if condition else None

    def each(self, chosen: Tensor, body: Callable[[Tensor], Any]) -> Any:
        """A table of `body(number)` for the numbers at which `chosen` is true. The body changes no state."""
        return {number: body(torch.tensor(number, device=chosen.device)) for number in chosen.nonzero()[:, 0].tolist()}

    def take(self, table: Any, number: Tensor) -> Any:
        return table[int(number)]

    def stack(self, table: Any, chosen: Tensor, field: str) -> Tensor:
        """That field for every number. Where a number was not chosen, another's stands in."""
        first = next(iter(table.values()))
        return torch.stack([getattr(table.get(number, first), field) for number in range(len(chosen))])
