"""Running the frozen and the adapted model side by side, and keeping a few numbers for each image."""

import heapq
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from driftwise.api import adapt
from driftwise.core import Adapter
from driftwise.core.input.screen import Screen
from driftwise.core.model.features import logits_and_features
from driftwise.deploy.assess.calibration import Calibration
from driftwise.deploy.assess.result import Example
from driftwise.errors import DriftwiseError
from driftwise.methods import Auto
from driftwise.tasks import Detection, SingleLabel, Task, nested

MOST_TO_LABEL = 500
_DENSE_EXAMPLES = 8
_AGREEING = 0.4
"""The share of the images to label on which the two models agree. They show the accuracy, and the others the gain."""
_MOST_REPLAYED, _MOST_REPLAYED_BYTES = 600, 1 << 29
"""Over more images than this, their order evens out."""
# Those arguments of `adapt` that describe the model, and not the method.
_ABOUT_THE_MODEL = (
    "source",
    "normalization",
    "features",
    "multilabel",
    "task",
    "scores",
    "classes",
    "tokenizer",
    "prompt",
)


@dataclass(frozen=True)
class Rows:
    """One value for each image, in the order of the stream."""

    disagreement: NDArray[np.float32]
    """0 or 1 for a classifier; otherwise the share of pixels, objects or labels."""
    frozen: NDArray[np.float32]
    """The estimator's value if there is a calibration, or else the task's margin."""
    adapted: NDArray[np.float32]
    unfamiliar: NDArray[np.float32]
    """1 if the image is blank, plain noise, or unlike those of the calibration."""
    novelty: NDArray[np.float32]
    """From 1 down to 0 for a repeat of a recent image, which adds no evidence."""
    revised: NDArray[np.float32]
    """1 if the adapted answer is not the one that its scores favour, as when a class's mean has moved."""
    less_alike: NDArray[np.float32]
    """1 if adapting makes the features less like the source's."""
    frozen_class: NDArray[np.float32]
    adapted_class: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.disagreement)

    def __getitem__(self, rows: Any) -> "Rows":
        return Rows(*(getattr(self, column.name)[rows] for column in fields(self)))


class Kept(NamedTuple):
    """An example, with what is needed to show it."""

    example: Example
    image: Tensor
    answers: tuple[Any, ...]
    """A dense model's two answers."""


class Comparison:
    def __init__(
        self,
        model: nn.Module,
        method: str | type[Adapter] = "auto",
        *,
        label_count: int = 50,
        progress: Callable[[str, int, int], None] | None = None,
        **options: Any,
    ) -> None:
        if not (isinstance(label_count, int | np.integer) and 1 <= label_count <= MOST_TO_LABEL):
            raise DriftwiseError(f"The label count cannot be {label_count!r}. Give a number from 1 to {MOST_TO_LABEL}.")
        self.adapter = adapt(model, method, **options)
        self.frozen = adapt(model, "source", **{name: options[name] for name in _ABOUT_THE_MODEL if name in options})
        self.calibration: Calibration | None = None
        if self.adapter.has_source and self.adapter.audits_itself and isinstance(self.task, SingleLabel):
            self.calibration = Calibration(
                self.frozen, options["source"], progress and partial(progress, "Calibrating")
            )
        self._label_count = label_count
        self.restart()

    def restart(self) -> None:
        self.adapter.reset()
        self.replay: list[Tensor] | None = []
        """A classifier's batches, as long as they are few."""
        self.left_out = 0
        """Images with NaN or infinite values."""
        self.overlay: tuple[Tensor, Tensor] | None = None
        """The latest image of which a part was left out as no picture, and the mask of that part."""
        self._columns = [array("f") for _ in fields(Rows)]
        self._kept: dict[bool, list[tuple[float, int, Kept]]] = {True: [], False: []}
        """By whether the two models differ."""
        # Its own stream of draws, so that the sample is independent of a shuffle with the same seed.
        self._draws = np.random.default_rng([self.adapter.random.seed, 1])
        self._screen: Screen | None = None

    @property
    def task(self) -> Task:
        return self.adapter.task

    @property
    def rows(self) -> Rows:
        return Rows(*map(np.array, self._columns))

    @property
    def kept(self) -> list[Kept]:
        """The two kinds are mixed evenly, so that the first few are a sample of both."""
        differing, agreeing = ([kept for *_, kept in sorted(self._kept[kind], reverse=True)] for kind in (True, False))
        differing = differing[: self._label_count - min(int(_AGREEING * self._label_count), len(agreeing))]
        kinds = differing, agreeing[: self._label_count - len(differing)]
        placed = [(place / len(kind), each) for kind in kinds for place, each in enumerate(kind)]
        return [each for _, each in sorted(placed, key=lambda pair: pair[0])]

    @torch.no_grad()
    def add(self, batch: Tensor, positions: Sequence[int], items: Sequence[str] | None = None) -> list[int]:
        """Take in the stream's next batch, and return those of its rows that could be used."""
        x = self.adapter.intake.convert(batch)
        used = [row for row, is_finite in enumerate(self.adapter.intake.inspect(x)) if is_finite]
        self.left_out += len(x) - len(used)
        if not used:
            return used
        x = x[used]
        answer, step = self.adapter.forward_with_step(x)
        task, calibration = self.task, self.calibration
        adapted = task.logits(answer).to(x.dtype)
        overlay = self.adapter.overlay if isinstance(self.adapter, Auto) else None
        if overlay and overlay.acts and (mask := overlay.mask(x[-1:])[0, 0]).any():
            self.overlay = x[-1].cpu(), mask.cpu()
        self._screen = self._screen or Screen(self.adapter.try_input_size(x), self.adapter.intake)
        blank, noise, _ = self._screen.look(x)
        unfamiliar, grounds = blank | noise, step and step.grounds
        novelty = grounds.novelty if grounds else x.new_ones(len(x))
        revised = less_alike = torch.zeros_like(unfamiliar)
        if calibration and grounds:
            revised = adapted.argmax(1) != (grounds.logits + grounds.context).argmax(1)
            frozen_answer = None
            frozen, features = logits_and_features(self.frozen.predictor, calibration.head, x, "stored")
            scores = [
                calibration.estimator(frozen, features, frozen.argmax(1)),
                calibration.estimator(grounds.logits, grounds.features, adapted.argmax(1), grounds.context),
            ]
            # An answer for a frame that shows nothing is a guess.
            scores = [values.masked_fill(unfamiliar, 1 / frozen.shape[1]) for values in scores]
            unfamiliar |= calibration.is_unfamiliar(grounds.features) & calibration.is_unfamiliar(features)
            less_alike = calibration.is_less_alike(grounds.features, features)
        else:
            frozen = task.logits(frozen_answer := self.frozen(x)).to(x.dtype)
            scores = [task.margins(logits)[1].nan_to_num() for logits in (frozen, adapted)]
        classes = [logits.argmax(1) if logits.ndim == 2 else x.new_full((len(x),), -1) for logits in (frozen, adapted)]
        parts = _disagreement(task, frozen, adapted), *scores, unfamiliar, novelty, revised, less_alike, *classes
        columns = [part.float().tolist() for part in parts]
        for stored, values in zip(self._columns, columns, strict=True):
            stored.extend(values)
        is_short = len(self._columns[0]) <= min(_MOST_REPLAYED, _MOST_REPLAYED_BYTES // x[0].nbytes)
        if (
            self.replay is not None
            and is_short
            and adapted.ndim == 2
            and x.shape[1:] == (self.replay or [x])[0].shape[1:]
        ):
            self.replay.append(x.cpu())
        else:
            self.replay = None

        for index, (row, share, *_, ours, theirs) in enumerate(zip(used, *columns, strict=True)):
            # The images with the highest of these random keys are a uniform sample, however long the stream.
            key = self._draws.random() if ours >= 0 else share
            if (share or ours >= 0) and self._has_room_for(key, heap := self._kept[share > 0]):
                answers = [task.take(each, [index], len(x)) for each in (frozen_answer, answer) if task.dense]
                example = Example(
                    position=positions[row],
                    item=items[row] if items else str(positions[row]),
                    frozen=int(ours) if ours >= 0 else None,
                    adapted=int(theirs) if ours >= 0 else None,
                )
                image, *answers = nested.map_tensors(lambda part: part.to("cpu", copy=True), [batch[row], *answers])
                heapq.heappush(heap, (key, -positions[row], Kept(example, image, tuple(answers))))
        return used

    def _has_room_for(self, key: float, heap: list[tuple[float, int, Kept]]) -> bool:
        """Makes room, if an example with a lower key can go."""
        size = self._label_count if isinstance(self.task, SingleLabel) else _DENSE_EXAMPLES
        if len(heap) == size and key > heap[0][0]:
            heapq.heappop(heap)
        return len(heap) < size


def _disagreement(task: Task, frozen: Tensor, adapted: Tensor) -> Tensor:
    if isinstance(task, Detection):
        return task.disagreement(frozen, adapted).nan_to_num(1.0)
    return (frozen.argmax(-1) != adapted.argmax(-1)).reshape(len(frozen), -1).float().mean(1)
