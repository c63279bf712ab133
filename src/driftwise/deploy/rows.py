"""An adapter's rows and health as the plain values that JSON holds."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from driftwise.core import Adapter
from driftwise.core.health.monitor import Health
from driftwise.core.named_streams import NamedStream
from driftwise.errors import DriftwiseError
from driftwise.tasks import Task
from driftwise.tasks.detection import MIN_SCORE
from driftwise.tasks.placement import Placement
from driftwise.tasks.recognition import TASKS


def health_fields(stream: Adapter | NamedStream) -> dict[str, Any]:
    """Every field of `Health`. All are None if the adapter measures none."""
    try:
        return plain(asdict(stream.health))
    except DriftwiseError:
        return dict.fromkeys(field.name for field in fields(Health))


@dataclass(frozen=True)
class RowOptions:
    min_score: float = MIN_SCORE
    """Of a detector's boxes."""
    top: int = 0
    """How many of a classifier's best classes a row lists."""

    def columns(self, task: str) -> tuple[str, ...]:
        """Besides those of every row."""
        if self.top and task != "classification":
            raise DriftwiseError(f"--top is for classifiers, and this is a model for {task}. Leave it out.")
        return (*TASKS[task].columns, *("top_classes", "top_probabilities") * bool(self.top))

    def row(
        self, task: Task, answer: Any, classes: Sequence[str] | None, placement: Placement
    ) -> dict[str, Any] | None:
        """For the answer to one image. None if that is not finite."""
        row = task.located_row(answer, classes, placement, self.min_score)
        if row is None or not self.top:
            return row
        shares = task.probabilities(answer)[0]
        shares = shares[:, 1] if shares.ndim == 2 else shares
        best = shares.topk(min(self.top, len(shares)))
        names = [classes[number] if classes else number for number in best.indices.tolist()]
        return row | {"top_classes": names, "top_probabilities": best.values.tolist()}


def plain(value: Any) -> Any:
    """Rounded, and with None for what is not finite."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return round(value, 6) if math.isfinite(value) else None
    return value
