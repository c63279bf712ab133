"""An adapter's state is its parameters and buffers. Reset, saving, rollback and copies all start from here."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from driftwise.errors import DriftwiseError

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
    """A part whose state is set once from the source data: it is saved, but reset and rollback need no copy of it."""


def state_of(module: nn.Module) -> State:
    """The live tensors of the whole state, by name."""
    return {name: value.detach() for name, value in module.state_dict().items() if isinstance(value, Tensor)}


def changing_state_of(module: nn.Module) -> State:
    constant = tuple(f"{name}." for name, part in module.named_modules() if isinstance(part, Constant))
    return {name: tensor for name, tensor in state_of(module).items() if not name.startswith(constant)}


class Snapshot(dict[str, Tensor]):
    """A copy of some state in main memory, where it takes no room on an accelerator. It is never written to."""

    def __deepcopy__(self, memo: dict[int, object]) -> "Snapshot":
        return self


def snapshot(state: Mapping[str, Tensor]) -> Snapshot:
    return Snapshot({name: tensor.to("cpu", copy=True) for name, tensor in state.items()})


def restore(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Write `saved` back in place, so that captured steps stay valid."""
    live = state_of(module)
    for name, tensor in saved.items():
        live[name].copy_(tensor)


def assign(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Take on a whole saved state, in which replay memories have the size and type that source data gave them."""
    live = state_of(module)
    if live.keys() != saved.keys():
        odd = ", ".join(sorted(live.keys() ^ saved.keys())[:3])
        raise DriftwiseError(f"The state does not fit this model or method ({odd}). Pass the original ones.")
    for name, tensor in saved.items():
        if (live[name].shape, live[name].dtype) != (tensor.shape, tensor.dtype):
            owner, _, buffer = name.rpartition(".")
            setattr(module.get_submodule(owner), buffer, torch.empty_like(tensor, device=live[name].device))
    restore(module, saved)


def digest(tensor: Tensor) -> str:
    """A name for a tensor's type, shape and content that is the same on every device."""
    content = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if tensor.numel():
        content.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()[:32]
