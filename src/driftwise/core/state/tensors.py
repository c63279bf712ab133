"""Holding, copying and naming the tensors of a state."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

State = dict[str, Tensor]


class Buffers(nn.Module):
    """A list of tensors that belong to the state."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        for index, tensor in enumerate(tensors):
            self.register_buffer(str(index), tensor)

    def __iter__(self) -> Iterator[Tensor]:
        return (tensor for tensor in self._buffers.values() if tensor is not None)


class Constant(nn.Module):
    """A part whose state is set once, from the source data. It is saved, and streams and copies share it."""


def state_of(module: nn.Module) -> State:
    """The live tensors of the whole state, by name."""
    return {name: value.detach() for name, value in module.state_dict().items() if isinstance(value, Tensor)}


class Snapshot(dict[str, Tensor]):
    """A copy of some state in main memory, where it takes no room on an accelerator. It is never written to."""

    def __deepcopy__(self, memo: dict[int, object]) -> "Snapshot":
        return self


def snapshot(state: Mapping[str, Tensor], weights: Iterable[Tensor] = ()) -> Snapshot:
    """Tensors that equal one of the unchanging `weights`, or are all zero, take no memory."""
    by_shape = defaultdict(list)
    for weight in weights:
        by_shape[weight.shape, weight.dtype, weight.device].append(weight.detach())

    def kept(tensor: Tensor) -> Tensor:
        if by_shape and tensor.numel() > 1 and not tensor.any():
            return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        same = (
            weight for weight in by_shape.get((tensor.shape, tensor.dtype, tensor.device), ()) if weight.equal(tensor)
        )
        return weight if (weight := next(same, None)) is not None else tensor.to("cpu", copy=True)

    return Snapshot({name: kept(tensor) for name, tensor in state.items()})


def digest(tensor: Tensor) -> str:
    """A name for a tensor's type, shape and content that is the same on every device."""
    content = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if tensor.numel():
        content.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()[:32]
