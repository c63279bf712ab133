"""Stepping in when a method does harm: going back to its last healthy state."""

import torch
from torch import nn

from driftwise.core.health.monitor import COLLAPSED_ABOVE, WINDOW, Monitor
from driftwise.core.state import State, Stored, snapshot
from driftwise.core.state.streams import States

HEALTHY_BELOW = 0.05
# The adapter's own bookkeeping, which a rollback must not undo.
_BOOKKEEPING = ("intake.", "screen.", "monitor.", "guard.")


class Guard(nn.Module):
    stored = Stored("healthy_images")

    def __init__(self) -> None:
        super().__init__()
        self.healthy_images = nn.Buffer(torch.tensor(0))

    def review(self, states: States, monitor: Monitor, images: int) -> None:
        """Roll a collapsed state back, and keep one once a whole window of images has been healthy."""
        if monitor.collapse > COLLAPSED_ABOVE:
            self.roll_back(states, monitor)
        elif monitor.collapse >= HEALTHY_BELOW:
            self.healthy_images.zero_()
        elif self.healthy_images.add_(images) >= WINDOW:
            self.healthy_images.zero_()
            states.healthy = snapshot(_learnt(states.current()))

    def roll_back(self, states: States, monitor: Monitor) -> None:
        states.layout.restore(states.healthy or _learnt(states.initial))
        # If that state collapses too before a new one is kept, it was not healthy: next time go back to the start.
        states.healthy = {}
        self.healthy_images.zero_()
        monitor.note_rollback()


def _learnt(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if not name.startswith(_BOOKKEEPING)}
