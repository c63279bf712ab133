"""Copying a user's model, whatever has been done to it."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from driftwise.core.model.closures import Rebinding, is_compiled
from driftwise.errors import DriftwiseError

M = TypeVar("M", bound=nn.Module)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel or DistributedDataParallel."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled_from = dict(model.named_children()).get("_orig_mod")
    return model if compiled_from is None else unwrap(compiled_from)


def clone(module: M, replacements: Mapping[int, Any] | None = None) -> M:
    """A deep copy, with `replacements` in place of the objects that have those ids. Closures follow the copy."""
    memo = dict(replacements or {})
    for part in module.modules():
        # Weight normalisation leaves a computed weight on its layer, which deepcopy refuses.
        for value in vars(part).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    rebinding = Rebinding(module, memo)
    rebinding.finish(copied := copy.deepcopy(module, memo))
    return copied


def aliases(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """Replacements for `clone` that share the tensors' memory, but can be moved or unfrozen on their own."""
    return {
        id(tensor): nn.Parameter(tensor.data, tensor.requires_grad) if type(tensor) is nn.Parameter else tensor.detach()
        for tensor in tensors
        if type(tensor) in (Tensor, nn.Parameter)
    }


def plain_copy(model: nn.Module) -> nn.Module:
    """A frozen copy in eval mode, with no compiled or parallel wrapper at any depth."""
    if not isinstance(model, nn.Module):
        raise DriftwiseError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if any(isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
        raise DriftwiseError("A TorchScript model cannot be adapted. Pass the nn.Module that it was made from.")
    try:
        copied = clone(unwrap(model))
    except (TypeError, RuntimeError) as error:
        raise DriftwiseError(f"The model cannot be copied ({error}). Remove that attribute from it.") from error
    _unwrap_children(copied)
    copied.eval()  # a model's own train() may return nothing
    return copied.requires_grad_(False)


def _unwrap_children(module: nn.Module) -> None:
    # After `model.forward = torch.compile(model.forward)`, a copy would still call the original.
    if is_compiled(vars(module).get("forward")):
        del module.forward
    for name, child in list(module._modules.items()):
        if child is not None:
            module._modules[name] = inner = unwrap(child)
            _unwrap_children(inner)
