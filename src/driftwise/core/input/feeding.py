"""The way of one batch through an adapter: checked, parted by stream, and stepped."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from driftwise.core.input.intake import Frames, is_image_list
from driftwise.core.model.passes import Passes
from driftwise.core.model.probing import probe
from driftwise.core.state import Scope, State, streams
from driftwise.errors import DriftwiseError, DriftwiseWarning

if TYPE_CHECKING:
    from driftwise.core.adapter import Adapter


def feed(adapter: "Adapter", batch: Any, stream: str | Sequence[str] | None) -> Any:
    """All that can refuse the batch comes before the first step, so a refused batch changes no stream."""
    if is_image_list(batch) and len({image.shape for image in batch}) > 1:
        return _feed_by_size(adapter, batch, stream)
    x = adapter.intake.convert(batch)
    rows_by_name = adapter._streams.rows_by_name(stream, len(x))
    if not len(x):
        return _empty_answer(adapter, x)
    frames = adapter.intake.inspect(x)
    adapter._accept(x)
    answers: dict[int, Any] = {}
    task, begun = adapter.task, _share_pass(adapter, x, frames, rows_by_name)
    for name, rows in rows_by_name.items():
        with _in_stream(adapter, name, x), _with_begun(adapter, begun.get(name)):
            good = [row for row in rows if frames.finite[row]]
            if len(good) == len(x):
                return _answer(adapter, x, frames, good)
            if good:
                answer = _answer(adapter, x[good], frames, good)
                answers |= {row: task.take(answer, [index], len(good)) for index, row in enumerate(good)}
            elif adapter.monitor is not None:
                adapter.monitor.unusable.fill_(True)
            adapter.intake.rejected.add_(len(rows) - len(good))
    if bad := (~frames.finite).nonzero()[0].tolist():
        outcome = "they have no boxes" if task.listed else "their logits are NaN"
        message = f"Rows {bad} of the batch have NaN or infinite values. They were left out; {outcome}."
        warnings.warn(message, DriftwiseWarning, stacklevel=5)
        answers |= dict.fromkeys(bad, _no_answer(adapter, x))
    return task.join([answers[row] for row in range(len(x))])


def _share_pass(adapter: "Adapter", x: Tensor, frames: Frames, rows_by_name: dict[Any, list[int]]) -> dict[Any, Any]:
    """Take the streams that have sound images through the first part of their steps together."""
    names = [name for name, rows in rows_by_name.items() if name in adapter._streams and frames.finite[rows].all()]
    is_plain = x.shape[1:] in adapter._checked_sizes and not adapter.task.carries_more
    if len(names) < 2 or not (is_plain and adapter.can_share_pass()):
        return {}
    begun = {}
    for name in names:
        with streams.active(adapter, name):
            if not adapter.intake.shows_nothing_new(frames, rows_by_name[name]):
                begun[name] = adapter.begin(x[rows_by_name[name]])
    return dict(zip(begun, adapter.share_pass(list(begun.values())), strict=True))


@contextmanager
def _with_begun(adapter: "Adapter", begun: Any) -> Iterator[None]:
    adapter.begun = begun
    try:
        yield
    finally:
        adapter.begun = None


def _feed_by_size(adapter: "Adapter", images: Sequence[Any], stream: str | Sequence[str] | None) -> Any:
    """Neighbours of one size make a batch, so that no padding reaches the statistics."""
    rows_by_name = adapter._streams.rows_by_name(stream, len(images))
    names: Any = {row: name for name, rows in rows_by_name.items() for row in rows}
    groups = [list(rows) for _, rows in groupby(range(len(images)), lambda row: images[row].shape)]
    batches = [adapter.intake.convert([images[row] for row in rows]) for rows in groups]
    for x in batches:
        adapter.intake.inspect(x)
        adapter._accept(x)
    if not adapter.task.listed:
        raise DriftwiseError("The images differ in size, and this model takes one size a batch. Pass them one by one.")
    return adapter.task.join(
        [
            feed(adapter, x, None if stream is None else [names[row] for row in rows])
            for x, rows in zip(batches, groups, strict=True)
        ]
    )


@contextmanager
def _in_stream(adapter: "Adapter", name: str | None, x: Tensor) -> Iterator[None]:
    """A size that the model has not been tried on is tried by the step itself, which is undone if it fails."""
    is_new = name is not None and name not in adapter._streams
    if name is not None and is_new:
        streams.start(adapter, name)
    before = None
    try:
        with streams.active(adapter, name):
            before = None if x.shape[1:] in adapter._checked_sizes else _stream_state(adapter)
            try:
                yield
            except Exception:
                if before is not None:
                    adapter._layout.restore(before)
                raise
    except Exception:
        if before is not None:
            if name is not None and is_new:
                del adapter._streams[name]
            probe(adapter.predictor, x, features=False)  # names the cause, if it is the size
        raise


def _stream_state(adapter: "Adapter") -> State:
    return {name: tensor.clone() for name, tensor in adapter._layout.tensors(Scope.STREAM).items()}


def _answer(adapter: "Adapter", x: Tensor, frames: Frames, rows: list[int]) -> Any:
    task, running = adapter.task, adapter._running
    if adapter.uses_batch_statistics and not task.dense:
        adapter._notices.note_batch_size(adapter.name, len(x))
    if not task.carries_more:
        return task.answer(_step(adapter, x, frames, rows))
    running.passes = passes = Passes()
    try:
        logits = _step(adapter, x, frames, rows)
    finally:
        running.passes = None
    return task.answer(logits, passes.output_for(logits, task))


def _step(adapter: "Adapter", x: Tensor, frames: Frames, rows: list[int]) -> Tensor:
    monitor, guard = adapter.monitor, adapter.guard
    unused = adapter.intake.shows_nothing_new(frames, rows)
    adapter._notices.note_use(not unused)
    if monitor is not None:
        is_noise = not adapter.audits_itself and bool(monitor.blackout(x).all())
        monitor.unusable.fill_(unused or is_noise)
        unused = unused or (is_noise and guard is not None)
    if unused:
        # Hours of a black or stuck camera would otherwise be learnt as the new domain.
        before = _stream_state(adapter)
        logits = adapter.step(x).detach().clone()
        adapter._layout.restore(before)
    elif monitor is not None and guard is not None:
        logits = guard.step(adapter, monitor, x)
    else:
        logits = adapter.step(x).detach()
        if monitor is not None and not adapter.audits_itself:
            monitor.observe(adapter.task, x, logits)
    if monitor and monitor.estimator.is_fitted and (grounds := adapter.grounds) and not monitor.unusable:
        monitor.estimate(grounds.logits, grounds.features, logits.argmax(1), grounds.context)
    adapter._note_size(x)
    if not unused:
        adapter._recent.note(adapter._streams.active, x, logits)
    adapter.intake.last_frame.fill_(int(frames.checksums[rows[-1]]))
    return logits


@torch.no_grad()
def _no_answer(adapter: "Adapter", x: Tensor) -> Any:
    """What one image of this size gets if it is left out."""
    if not adapter.task.dense:
        return x.new_full((1, adapter._accept(x).outputs), torch.nan)
    return adapter.task.no_answer(adapter.predictor.output(x.new_zeros(1, *x.shape[1:]), "stored"))


def _empty_answer(adapter: "Adapter", x: Tensor) -> Any:
    shapes, task = adapter._accept(x), adapter.task
    if not task.dense:
        return x.new_empty(0, shapes.outputs)
    if task.listed or not shapes.outputs:
        return []
    return task.take(_no_answer(adapter, x if x.ndim > 1 else x.new_empty(0, *shapes.input)), [], 1)
