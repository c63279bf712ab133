"""Keeping an adapter's last healthy state, and going back to it."""

import torch
from torch import nn

from driftwise.core.health.monitor import WINDOW
from driftwise.core.state import State, changing_state_of, restore, snapshot

HEALTHY_BELOW = 0.05
COLLAPSED_ABOVE = 0.25
# The adapter's own bookkeeping, which a rollback must not undo.
_BOOKKEEPING = ("intake.", "monitor.", "guard.")


class Guard(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.healthy_images = nn.Buffer(torch.tensor(0))
        self.healthy: State = {}

    def keep_if_healthy(self, adapter: nn.Module, collapse: float, images: int) -> None:
        """A state is kept once a whole window of images has been healthy."""
        if collapse >= HEALTHY_BELOW:
            self.healthy_images.zero_()
        elif self.healthy_images.add_(images) >= WINDOW:
            self.healthy_images.zero_()
            self.healthy = snapshot(_learnt(changing_state_of(adapter)))

    def roll_back(self, adapter: nn.Module, initial: State) -> None:
        restore(adapter, self.healthy or _learnt(initial))
        # If that state collapses too before a new one is kept, it was not healthy: next time go back to the start.
        self.healthy = {}
        self.healthy_images.zero_()


def _learnt(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if not name.startswith(_BOOKKEEPING)}
