"""Copies of the weights that a student is averaged into, or drawn back to."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from driftwise.core.state import Buffers


@torch.no_grad()
def move_towards(tensors: Sequence[Tensor], targets: Sequence[Tensor], share: float | Tensor) -> None:
    """Move each tensor `share` of the way to its target, many tensors a call."""
    if isinstance(share, Tensor):
        gaps = torch._foreach_sub(list(targets), list(tensors))
        torch._foreach_mul_(gaps, share.to(tensors[0].dtype))
        torch._foreach_add_(list(tensors), gaps)
    else:
        torch._foreach_lerp_(list(tensors), list(targets), share)


@torch.no_grad()
def restore_if(condition: Tensor, tensors: Sequence[Tensor], originals: Sequence[Tensor]) -> None:
    """Set the tensors to the originals, exactly, if the scalar `condition` is true."""
    share = condition.to(tensors[0].dtype)
    torch._foreach_mul_(list(tensors), 1 - share)
    torch._foreach_add_(list(tensors), torch._foreach_mul(list(originals), share))


def update_teacher(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    """Average the student's trained parameters into the teacher's. Buffers are never averaged."""
    pairs = [pair for pair in zip(teacher.parameters(), student.parameters(), strict=True) if pair[1].requires_grad]
    move_towards([ours for ours, _ in pairs], [theirs for _, theirs in pairs], 1 - momentum)


def anchor(parameters: Sequence[Tensor]) -> Buffers:
    """A copy of the parameters as they are now."""
    return Buffers(parameter.detach().clone() for parameter in parameters)
