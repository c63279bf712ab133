"""Telling which task a model does: from what the user says, from its class, or else from its output."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from driftwise.errors import DriftwiseError
from driftwise.tasks.classification import MultiLabel, SingleLabel, ZeroShot, classification
from driftwise.tasks.detection import Detection, ReadScores, ScoreReader, has_queries, lists_boxes
from driftwise.tasks.outputs import main_tensor
from driftwise.tasks.segmentation import Segmentation
from driftwise.tasks.task import Task
from driftwise.tasks.yolo import Yolo
from driftwise.tasks.zero_shot import encoders

TASKS: dict[str, type[Task]] = {
    kind.name: kind for kind in (SingleLabel, MultiLabel, Segmentation, Detection, ZeroShot)
}
# Parts of the full names of torchvision's and transformers' classes.
_KNOWN_CLASSES: dict[str, type[Task]] = {
    "torchvision.models.segmentation.": Segmentation,
    "ForSemanticSegmentation": Segmentation,
    "torchvision.models.detection.": Detection,
    "ForObjectDetection": Detection,
}


@dataclass(frozen=True)
class Expectation:
    """What is known of the task before the model has run."""

    kind: type[Task] | None = None
    scores: ScoreReader | None = None

    @classmethod
    def of(
        cls, model: nn.Module, task: str | None, multilabel: bool, scores: ScoreReader | None, has_classes: bool
    ) -> Self:
        """From the arguments of `adapt`. Raises if they contradict each other."""
        said: dict[str, type[Task]] = {}
        if task is not None:
            if (kind := TASKS.get(str(task).strip().lower().replace("-", "_"))) is None:
                raise DriftwiseError(f"There is no task {task!r}. Choose one of: {', '.join(TASKS)}.")
            if not (kind is SingleLabel and (multilabel or has_classes)):
                said[f"task={task!r}"] = kind
        if scores is not None and not callable(scores):
            raise DriftwiseError("scores= must be a function that reads the class scores from the model's output.")
        implied = {
            "multilabel=True": (multilabel, MultiLabel),
            "scores=": (scores is not None, Detection),
            "classes=": (has_classes, ZeroShot),
        }
        said |= {argument: kind for argument, (given, kind) in implied.items() if given}
        if len(set(said.values())) > 1:
            raise DriftwiseError(f"{' and '.join(said)} belong to different tasks. Leave one of them out.")
        kind = next(iter(said.values()), None) or _by_class(model)
        if kind is ZeroShot and not has_classes:
            raise DriftwiseError("A zero-shot model needs the names of its classes. Pass classes=['cat', 'dog', ...].")
        return cls(kind, scores)

    def task(self, model: nn.Module, x: Tensor, output: Any) -> Task:
        """The task of the model, which gave `output` for `x`."""
        if self.scores is not None:
            return ReadScores.using(self.scores, output)
        is_open = self.kind in (None, Detection) and not (lists_boxes(output) or has_queries(output))
        if is_open and (yolo := Yolo.recognised(model, x, output)):
            return yolo
        kind = self.kind or _by_output(x, output)
        return classification(output) if kind is SingleLabel else kind.of(model, output)


def is_zero_shot(model: nn.Module) -> bool:
    return type(model).__module__.startswith(("transformers.", "open_clip.", "clip.")) and bool(encoders(model))


def _by_class(model: nn.Module) -> type[Task] | None:
    # Not by a base class, since a subclass may return something else.
    name = f"{type(model).__module__}.{type(model).__name__}"
    if is_zero_shot(model):
        return ZeroShot
    return next((kind for part, kind in _KNOWN_CLASSES.items() if part in name), None)


def _by_output(x: Tensor, output: Any) -> type[Task]:
    if lists_boxes(output) or has_queries(output):
        return Detection
    shape = main_tensor(output).shape
    has_pixels = shape[2:].numel() > 1 if len(shape) > 3 else x.ndim == 4 and shape[1:] == x.shape[2:]
    return Segmentation if has_pixels else SingleLabel
