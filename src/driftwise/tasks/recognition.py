"""Telling which task a model does: from what the user says, from its class, or else from its output."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from driftwise.errors import DriftwiseError
from driftwise.tasks.classification import MultiLabel, SingleLabel, ZeroShot, classification
from driftwise.tasks.detection import Detection, ReadScores, ScoreReader, has_queries, lists_boxes
from driftwise.tasks.outputs import main_tensor
from driftwise.tasks.score_choice import CHOICE_ATTRIBUTE, place_of_scores
from driftwise.tasks.segmentation import Segmentation
from driftwise.tasks.task import Task
from driftwise.tasks.yolo import Yolo
from driftwise.tasks.zero_shot import encoders

Scores = ScoreReader | int | str | None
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
    choice: int | str | None = None
    """The name or number of the output that holds the scores."""

    @classmethod
    def of(cls, model: nn.Module, task: str | None, multilabel: bool, scores: Scores, has_classes: bool) -> Self:
        """From the arguments of `adapt`. Raises if they contradict each other."""
        said: dict[str, type[Task]] = {}
        if task is not None:
            if (kind := TASKS.get(str(task).strip().lower().replace("-", "_"))) is None:
                raise DriftwiseError(f"There is no task {task!r}. Choose one of: {', '.join(TASKS)}.")
            if not (kind is SingleLabel and (multilabel or has_classes)):
                said[f"task={task!r}"] = kind
        choice = getattr(model, CHOICE_ATTRIBUTE, None)
        if isinstance(scores, int | str):
            choice, scores = scores, None
        if scores is not None and not callable(scores):
            raise DriftwiseError("scores= must be an output's name or number, or a function that reads the scores.")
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
        return cls(kind, scores, choice)

    def task(self, model: nn.Module, x: Tensor, output: Any) -> Task:
        """The task of the model, which gave `output` for `x`."""
        if self.scores is not None:
            return ReadScores.using(self.scores, output)
        if lists_boxes(output) or has_queries(output):
            return (self.kind or Detection).of(model, output)
        place = place_of_scores(model, output, self.choice)
        scores = output if place is None else main_tensor(output, place)
        if self.kind in (None, Detection) and (yolo := Yolo.recognised(model, x, scores)):
            return replace(yolo, place=place)
        kind = self.kind or _by_output(x, scores)
        task = classification(scores) if kind is SingleLabel else kind.of(model, scores)
        return task if place is None else replace(task, place=place, carries_more=task.dense)


def is_zero_shot(model: nn.Module) -> bool:
    return type(model).__module__.startswith(("transformers.", "open_clip.", "clip.")) and bool(encoders(model))


def _by_class(model: nn.Module) -> type[Task] | None:
    # Not by a base class, since a subclass may return something else.
    name = f"{type(model).__module__}.{type(model).__name__}"
    if is_zero_shot(model):
        return ZeroShot
    return next((kind for part, kind in _KNOWN_CLASSES.items() if part in name), None)


def _by_output(x: Tensor, output: Any) -> type[Task]:
    shape = main_tensor(output).shape
    has_pixels = shape[2:].numel() > 1 if len(shape) > 3 else x.ndim == 4 and shape[1:] == x.shape[2:]
    return Segmentation if has_pixels else SingleLabel
