"""Stepping in when a method does harm: going back to its last healthy state, and answering as the frozen model."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from driftwise.core.health.monitor import COLLAPSED_ABOVE, WINDOW, Monitor
from driftwise.core.state import Scope, State, Stored, snapshot

if TYPE_CHECKING:
    from driftwise.core.adapter import Adapter

HEALTHY_BELOW = 0.05
# The adapter's own bookkeeping, which a rollback must not undo.
_BOOKKEEPING = ("intake.", "monitor.", "guard.")


class Guard(nn.Module):
    stored = Stored("healthy_images")

    def __init__(self) -> None:
        super().__init__()
        self.healthy_images = nn.Buffer(torch.tensor(0))
        self.healthy: State = {}

    def step(self, adapter: "Adapter", monitor: Monitor, x: Tensor) -> Tensor:
        logits = adapter.step(x).detach()
        if not logits.isfinite().all():
            # No window needs to fill to see that this state is lost, and the caller still gets an answer.
            self._roll_back(adapter, monitor)
            adapter.begun = None
            logits = adapter.step(x).detach()
        if adapter.audits_itself:
            return logits
        frozen = monitor.observe(adapter.task, x, logits, guarded=True)
        if monitor.collapse > COLLAPSED_ABOVE:
            self._roll_back(adapter, monitor)
        elif monitor.collapse >= HEALTHY_BELOW:
            self.healthy_images.zero_()
        elif self.healthy_images.add_(len(x)) >= WINDOW:
            # A state is kept once a whole window of images has been healthy.
            self.healthy_images.zero_()
            self.healthy = snapshot(_learnt(adapter._layout.tensors(Scope.STREAM)))
        return frozen if monitor.harm.found else logits

    def _roll_back(self, adapter: "Adapter", monitor: Monitor) -> None:
        adapter._layout.restore(self.healthy or _learnt(adapter._initial))
        # If that state collapses too before a new one is kept, it was not healthy: next time go back to the start.
        self.healthy = {}
        self.healthy_images.zero_()
        monitor.note_rollback()


def _learnt(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if not name.startswith(_BOOKKEEPING)}
