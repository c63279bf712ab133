"""The way of one batch through an adapter: checked, parted by stream, and stepped."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from driftwise.core.input.intake import Frames
from driftwise.core.state import Scope, streams
from driftwise.errors import DriftwiseWarning

if TYPE_CHECKING:
    from driftwise.core.adapter import Adapter


def feed(adapter: "Adapter", batch: Any, stream: str | Sequence[str] | None) -> Tensor:
    """All that can refuse the batch comes before the first step, so a refused batch changes no stream."""
    x = adapter.intake.convert(batch)
    rows_by_name = adapter._streams.rows_by_name(stream, len(x))
    if not len(x):
        return x.new_empty(0, adapter._accept(x).outputs)
    frames = adapter.intake.inspect(x)
    shapes = adapter._accept(x)
    answers = x.new_full((len(x), shapes.outputs), torch.nan)
    for name, rows in rows_by_name.items():
        if name is not None and name not in adapter._streams:
            streams.start(adapter, name)
        with streams.active(adapter, name):
            good = [row for row in rows if frames.finite[row]]
            if len(good) == len(x):
                return adapter.task.answer(_step(adapter, x, frames, good))
            if good:
                answers[good] = adapter.task.answer(_step(adapter, x[good], frames, good))
            adapter.intake.rejected.add_(len(rows) - len(good))
    if bad := (~frames.finite).nonzero()[0].tolist():
        message = f"Rows {bad} of the batch have NaN or infinite values. They were left out; their logits are NaN."
        warnings.warn(message, DriftwiseWarning, stacklevel=5)
    return answers


def _step(adapter: "Adapter", x: Tensor, frames: Frames, rows: list[int]) -> Tensor:
    monitor, guard = adapter.monitor, adapter.guard
    if adapter.intake.shows_nothing_new(frames, rows):
        # Hours of a black or stuck camera would otherwise be learnt as the new domain.
        before = {name: tensor.clone() for name, tensor in adapter._layout.tensors(Scope.STREAM).items()}
        logits = adapter.step(x).detach().clone()
        adapter._layout.restore(before)
    elif monitor is not None and guard is not None:
        logits = guard.step(adapter, monitor, x)
    else:
        logits = adapter.step(x).detach()
        if monitor is not None:
            monitor.observe(x, logits)
    adapter.intake.last_frame.fill_(int(frames.checksums[rows[-1]]))
    return logits
