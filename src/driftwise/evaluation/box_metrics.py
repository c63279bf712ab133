"""COCO's mAP, by pycocotools: its matching for each image as that passes, and its averaging at the end."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from driftwise.data.annotations import Objects
from driftwise.errors import require
from driftwise.tasks.detection import Boxes

_THRESHOLDS = 10
"""Of IoU, from 0.5 to 0.95. Each has a bit in `matched` and in `ignored`."""
_MOST_BOXES = 100
_MATCH = np.dtype([("predictions", "i4"), ("scores", "f4"), ("matched", "u2"), ("ignored", "u2")])


@dataclass
class BoxTally:
    """It holds 12 bytes for each detection, since average precision ranks them all."""

    metric: ClassVar[str] = "mAP"
    per_class: ClassVar[str] = "AP"
    columns: ClassVar[tuple[str, ...]] = ("labels", "predictions", "scores", "matched", "ignored")

    true: Counter[int] = field(default_factory=Counter)
    matches: list[bytes] = field(default_factory=list)
    """For each image."""
    _precisions: np.ndarray | None = field(default=None, repr=False, compare=False)

    @staticmethod
    def measure(found: Boxes, truth: Objects) -> dict[str, Any]:
        """An image's detections, each with the thresholds at which it is right, and the labels of its objects."""
        labels, scores = found.labels.numpy(), found.scores.numpy()
        scoring = _scoring(np.concatenate([labels, truth.labels]), _MOST_BOXES)
        # An area outside the range that is scored is pycocotools' way to ignore an object.
        scoring.cocoGt = _indexed(truth.boxes, truth.labels, iscrowd=truth.crowd, area=np.where(truth.difficult, -1, 1))
        scoring.cocoDt = _indexed(found.boxes.double().numpy(), labels, score=scores, area=np.ones(len(labels)))
        with redirect_stdout(io.StringIO()):
            scoring.evaluate()
        matched, ignored = np.zeros(len(labels), np.uint16), np.full(len(labels), 2**_THRESHOLDS - 1, np.uint16)
        for one_class in filter(None, scoring.evalImgs):
            rows, bits = np.array(one_class["dtIds"], dtype=int) - 1, 1 << np.arange(_THRESHOLDS)
            matched[rows], ignored[rows] = bits @ (one_class["dtMatches"] > 0), bits @ one_class["dtIgnore"]
        return {
            "labels": truth.labels[~(truth.crowd | truth.difficult)],
            "predictions": labels,
            "scores": scores,
            "boxes": found.boxes.tolist(),
            "matched": matched,
            "ignored": ignored,
        }

    def add(self, row: Mapping[str, Any]) -> Self:
        self.true.update(np.asarray(row["labels"]).tolist())
        self.matches.append(np.rec.fromarrays([row[name] for name in self.columns[1:]], dtype=_MATCH).tobytes())
        self._precisions = None
        return self

    def __add__(self, other: Self) -> Self:
        return type(self)(self.true + other.true, self.matches + other.matches)

    @property
    def images(self) -> int:
        return len(self.matches)

    @property
    def by_class(self) -> dict[int, float]:
        """The average precision of each class that has objects."""
        return dict(zip(sorted(self.true), self._average_precisions().mean(0).tolist(), strict=True))

    @property
    def accuracy(self) -> float:
        return self.measures["mAP"]

    @property
    def measures(self) -> dict[str, float]:
        means = self._average_precisions().sum(1) / max(len(self.true), 1)
        return {"mAP": float(means.mean()), "mAP50": float(means[0]), "mAP75": float(means[5])}

    def _average_precisions(self) -> np.ndarray:
        """(thresholds, classes) in %. To pycocotools, the whole stream is one image that is matched already."""
        if self._precisions is None:
            matches, labels = np.frombuffer(b"".join(self.matches), _MATCH), sorted(self.true)
            scoring = _scoring(labels, len(matches))
            scoring._paramsEval = scoring.params
            scoring.evalImgs = [_matched(matches[matches["predictions"] == each], self.true[each]) for each in labels]
            self._precisions = np.zeros((_THRESHOLDS, 0))
            if labels:
                with redirect_stdout(io.StringIO()):
                    scoring.accumulate()
                self._precisions = 100 * scoring.eval["precision"][..., 0, 0].mean(1)
        return self._precisions


def _scoring(labels: Iterable[int], most_boxes: int) -> Any:
    scoring = require("pycocotools.cocoeval", "detection").COCOeval(iouType="bbox")
    settings = scoring.params
    settings.imgIds, settings.catIds, settings.maxDets = [1], sorted(set(map(int, labels))), [most_boxes]
    settings.areaRng, settings.areaRngLbl = settings.areaRng[:1], ["all"]
    return scoring


def _indexed(boxes: np.ndarray, labels: np.ndarray, **fields: np.ndarray) -> Any:
    """One image's boxes as a `COCO`."""
    sized = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)
    columns = {"id": np.arange(1, len(boxes) + 1), "category_id": labels, "bbox": sized, **fields}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    index = require("pycocotools.coco", "detection").COCO()
    annotations = [{"image_id": 1, **dict(zip(columns, row, strict=True))} for row in rows]
    index.dataset = {"images": [{"id": 1}], "annotations": annotations}
    with redirect_stdout(io.StringIO()):
        index.createIndex()
    return index


def _matched(matches: np.ndarray, objects: int) -> dict[str, np.ndarray]:
    bits = (1 << np.arange(_THRESHOLDS, dtype=np.uint16))[:, None]
    return {
        "dtScores": matches["scores"],
        "dtMatches": matches["matched"] & bits > 0,
        "dtIgnore": matches["ignored"] & bits > 0,
        "gtIgnore": np.zeros(objects, bool),
    }
