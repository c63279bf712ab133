"""The latest images and their answers, in memory only, to measure how much of the adaptation an export keeps."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor, nn

from driftwise.core.model.network import Network

_MOST_IMAGES, _MOST_BYTES = 100, 16 << 20


class Recent:
    """Those of the stream that was fed last. They are no part of the state, so no file holds an image."""

    def __init__(self) -> None:
        self._stream: str | None = None
        self._batches: deque[tuple[Tensor, Tensor]] = deque()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Recent, ()

    def note(self, stream: str | None, x: Tensor, logits: Tensor) -> None:
        if stream != self._stream:
            self._stream, self._batches = stream, deque()
        most = min(_MOST_IMAGES, max(_MOST_BYTES // (x[0].nbytes + logits[0].nbytes), 1))
        self._batches.append((x[-most:].clone(), logits[-most:].clone()))
        while len(self._batches) > max(most // len(x), 1):
            self._batches.popleft()

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._batches = deque((convert(x), convert(logits)) for x, logits in self._batches)

    @torch.no_grad()
    def export_note(self, stream: str | None, predictor: Network, original: nn.Module, exported: nn.Module) -> str:
        """In a sentence, how much of the adapter's change to the frozen model's answers the export has too."""
        task = predictor.running.task
        if task is None or stream != self._stream or not self._batches:
            return "How much of the gain that loses is not measured, for want of recent images. See export --data."
        gaps = []
        for model in (original, exported):
            network = Network(model)
            network.running = predictor.running
            gaps.append(
                torch.cat(
                    [task.disagreement(task.sampled(network(x)), task.sampled(logits)) for x, logits in self._batches]
                )
            )
        changed, missed = (100 * float(gap.mean()) for gap in gaps)
        kept = 100 * (1 - missed / changed) if changed else 100
        return (
            f"On the latest {len(gaps[0])} images, adapting moved {changed:.0f}% of the frozen model's probability. "
            f"The export keeps {max(kept, 0):.0f}% of that change."
        )
