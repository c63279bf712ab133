"""A model that shows only its outputs, such as a function that calls another runtime."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from driftwise.tasks import nested

NEEDS_LAYERS = (
    "This method needs the model's layers or gradients, and an ONNX file or a function shows only its outputs. "
    "Use auto, or pass the torch module that the model was exported from."
)


class BlackBox(nn.Module):
    """The adapter takes it for a module without layers."""

    channels_last = False
    """Whether the model's own input has that layout. Its module takes the channels first, as all others do."""
    takes_bytes = False
    """Whether the model's own input is uint8. Its module takes images in [0, 1]."""

    def __init__(self, identity: bytes) -> None:
        """`identity` stands for the weights, and so ties a state to its model."""
        super().__init__()
        self.identity = nn.Buffer(torch.tensor(list(identity), dtype=torch.float32))
        self.head: nn.Module | None = None
        """If the model shows its features, they pass through this."""


class Function(BlackBox):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__(b"a function")
        self._caller = _Caller(function)

    def forward(self, x: Tensor) -> Any:
        with torch.no_grad():
            output = self._caller(x.contiguous())
        return nested.map_tensors(lambda part: part.to(x.device), output)


class _Caller:
    """Copies of an adapter share it, since an engine can seldom be copied."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self.function, self.takes_batches = function, True

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __call__(self, x: Tensor) -> Any:
        if self.takes_batches and len(x) > 1:
            try:
                return _as_tensors(self.function(x))
            except Exception:  # Engines are often built for one image, and each has its own class of errors.
                self.takes_batches = False
        return _joined([_as_tensors(self.function(image)) for image in x.split(1)])


def _as_tensors(output: Any) -> Any:
    """Copies, since an engine may write its next output to the same memory."""
    if isinstance(output, np.ndarray):
        return torch.tensor(output)
    if isinstance(output, Mapping) and not nested.tensors(output):
        return {key: _as_tensors(part) for key, part in output.items()}
    if type(output) in (list, tuple):
        return type(output)(map(_as_tensors, output))
    return nested.map_tensors(Tensor.clone, output)


def _joined(outputs: list[Any]) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    if isinstance(outputs[0], list) and isinstance(outputs[0][0], Mapping):  # It has an entry for each image.
        return [entry for output in outputs for entry in output]
    return nested.map_tensors(lambda *parts: torch.cat(parts), *outputs)
