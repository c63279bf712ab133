"""The ground truth of a whole image, a mask or boxes, and how its classes become a model's outputs."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from driftwise.data.classes import match_classes
from driftwise.data.text import is_number, listing, name_key
from driftwise.errors import DriftwiseError

IGNORED = -1
"""The label of pixels and boxes that are not scored."""
BACKGROUND = -2
"""The data's number for the pixels outside all of a COCO file's regions."""
USUALLY_IGNORED = 255
_UNKNOWN = -3
_VOC_AS_COCO = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_OTHER_NAMES = _VOC_AS_COCO | {coco: voc for voc, coco in _VOC_AS_COCO.items()}


@dataclass(frozen=True)
class Legend:
    """What the class numbers in annotations stand for."""

    names: Mapping[int, str] = field(default_factory=dict)
    """Empty if the numbers are the model's own."""
    ignore: tuple[str, ...] = ()
    """The numbers or names that are not scored."""
    numbered: bool = True
    """False if the files name their classes, and the numbers are the reader's."""
    white_is_one: bool = False
    """Whether the masks look black and white, so that 255 is the second of two classes."""
    from_one: bool = False
    """Whether the masks number the model's classes from 1, and mark unlabelled pixels with 0."""
    lists_objects: bool = True
    """False for mask files, whose numbers include the background's."""
    outputs: Mapping[int, int] | None = None
    """The model's output for each number, once there is a model."""
    model_classes: str = ""
    """For messages."""

    def labels(self, numbers: np.ndarray, file: object) -> np.ndarray:
        """The model's outputs for the class numbers in `file`, in the same shape."""
        present, places = np.unique(numbers, return_inverse=True)
        outputs = self.outputs or dict.fromkeys(self.ignored(), IGNORED)
        table = [outputs.get(n, n if self.outputs is None else _UNKNOWN) for n in present.tolist()]
        if _UNKNOWN in table:
            number = int(present[table.index(_UNKNOWN)])
            name = self.names.get(number)
            if number == 1 and outputs.get(USUALLY_IGNORED, IGNORED) >= 0 and self.white_is_one:
                raise DriftwiseError(
                    f"{file} has the value 1, where other masks have only 0 and 255. Save them all in one way, or "
                    "pass --ignore 255 if that marks unlabelled pixels."
                )
            if name is None and self.names:
                raise DriftwiseError(
                    f"{file} has the class {number}, and the data's class names lack it. Name it, or "
                    f"pass --ignore {number} if it marks unlabelled pixels."
                )
            remedy = "Give the model's class names with --classes" if name else "Name the masks' with --mask-classes"
            if not (name or self.from_one or self.lists_objects) and number - 1 in outputs:
                remedy = f"If they are numbered from 1, pass --reduce-labels. {remedy}"
            typed = shlex.quote(name) if name and name.isprintable() and "," not in name else number
            raise DriftwiseError(
                f"{file} has the class {number if name is None else repr(name)}, which the model lacks: its classes "
                f"are {self.model_classes}. {remedy}, or leave it unscored with --ignore {typed}."
            )
        return np.array(table, dtype=np.int32)[places].reshape(numbers.shape)

    def ignored(self) -> set[int]:
        numbers = set()
        for given in self.ignore:
            named = {number for number, name in self.names.items() if name_key(name) == name_key(given)}
            if not named and not (is_number(given) and self.numbered):
                known = f"It has {listing(self.names.values())}." if self.names else "Give the number in the masks."
                raise DriftwiseError(f"--ignore names '{given}', which is no class of the data. {known}")
            numbers |= named or {int(given)}
        return numbers

    def for_model(self, names: Sequence[str] | None, count: int, masks: bool) -> tuple["Legend", str | None]:
        """With `outputs`, and perhaps a note. A class without a match is an error only where an image has it."""
        note = None
        if self.names and names:
            outputs = {n: found for n, name in self.names.items() if (found := _output(name, names)) is not None}
        elif not self.numbered:
            raise DriftwiseError(
                f"The data names its classes ({listing(self.names.values(), 8)}), and the model does not. Give the "
                "model's class names, in the order of its outputs, with --classes."
            )
        elif self.from_one:
            outputs = {number + 1: number for number in range(count)}
        elif (
            self.lists_objects
            and len(self.names) == count - 1
            and name_key(self.names.get(0, "background")) != "background"
        ):
            raise DriftwiseError(
                f"The data has {len(self.names)} classes, numbered from 0, and the model has {count} without names, of "
                "which one may be the background. Name them all, in the order of its outputs, with --classes."
            )
        elif len(self.names) == count and (not masks or (min(self.names) > 0 and not self.lists_objects)):
            outputs = {number: output for output, number in enumerate(self.names)}
            note = "The model names no classes, so they are taken to be the categories in the order of their ids."
        else:
            outputs = {number: number for number in range(count)}
            note = "The model names no classes, so the data's class numbers are taken as its." if self.names else None
        if masks:
            outputs[BACKGROUND] = 0 if not names else IGNORED if (own := _output("background", names)) is None else own
            if self.white_is_one and count == 2 and not self.ignore:
                one = outputs.get(1, _UNKNOWN)
                outputs |= {USUALLY_IGNORED: one, 1: _UNKNOWN}
                note = "The masks are black and white, so 255 is read as class 1."
            elif USUALLY_IGNORED not in self.names:
                outputs.setdefault(USUALLY_IGNORED, IGNORED)
        outputs |= dict.fromkeys(self.ignored() | ({0} if self.from_one else set()), IGNORED)
        described = listing(names, 12) if names else f"0 to {count - 1}"
        return replace(self, outputs=outputs, model_classes=described), note


def _output(name: str, model_names: Sequence[str]) -> int | None:
    for spelling in (name, _OTHER_NAMES.get(name_key(name), name)):
        with suppress(DriftwiseError):
            return match_classes([spelling], model_names, len(model_names))[0][spelling]
    return None


@dataclass(frozen=True, eq=False)
class Annotation:
    """One image's ground truth, as far as it is known without decoding anything."""

    file: Path
    legend: Legend

    def read(self, size: tuple[int, int]) -> Any:
        """For an image of this height and width: an array of labels for each pixel, or `Objects`."""
        raise NotImplementedError

    def unscored(self, truth: Any) -> tuple[int, int]:
        """In what `read` gave: how many pixels or boxes are not scored, and how many there are."""
        return int((truth == IGNORED).sum()), truth.size

    def fingerprint(self) -> bytes:
        """Changes with the content."""
        raise NotImplementedError


class Objects(NamedTuple):
    """The true boxes of an image."""

    boxes: np.ndarray
    """(objects, 4): left, top, right and bottom, in the image's pixels."""
    labels: np.ndarray
    crowd: np.ndarray
    """COCO's mark for a group of objects, within which detections count neither way."""
    difficult: np.ndarray
    """Pascal VOC's mark for an object that need not be found."""


@dataclass(frozen=True, eq=False)
class ListedObjects(Annotation):
    item: str
    rows: np.ndarray
    """(objects, 7): the box, the class's number in the data, and the two marks."""

    def labels(self) -> np.ndarray:
        return self.legend.labels(self.rows[:, 4].astype(np.int64), f"{self.item}, in {self.file},")

    def read(self, size: tuple[int, int]) -> Objects:
        left, top, right, bottom = self.rows[:, :4].T
        if ((left > size[1]) | (top > size[0]) | (right < 0) | (bottom < 0)).any():
            raise DriftwiseError(
                f"A box in {self.file} lies outside {self.item}, which is {size[1]}×{size[0]}. Give the images at the "
                "size at which they were annotated."
            )
        labels = self.labels()
        rows = self.rows[labels != IGNORED]
        return Objects(rows[:, :4], labels[labels != IGNORED], rows[:, 5] > 0, rows[:, 6] > 0)

    def unscored(self, truth: Objects) -> tuple[int, int]:
        return len(self.rows) - int((~truth.crowd & ~truth.difficult).sum()), len(self.rows)

    def fingerprint(self) -> bytes:
        return self.rows.tobytes()


def object_rows(rows: Sequence[Sequence[float]]) -> np.ndarray:
    return np.array(rows, dtype=np.float64).reshape(-1, 7)
