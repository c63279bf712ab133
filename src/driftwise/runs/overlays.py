"""A few images of a run with their masks or boxes drawn on them, for the report."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from driftwise.core.files import atomic_write
from driftwise.data.annotations import Objects
from driftwise.data.images import to_pil
from driftwise.data.masks import class_colours
from driftwise.evaluation.loop import Record
from driftwise.runs.results import SAMPLES_FOLDER
from driftwise.runs.setup import Setup
from driftwise.runs.spec import FROZEN
from driftwise.tasks.detection import MIN_SCORE, Boxes

_PER_DOMAIN = 2
_MOST_DOMAINS = 12
_LONGER_SIDE = 400
_MASK_OPACITY = 0.55
_LUMA = (0.299, 0.587, 0.114)


class Overlays:
    """Written as the stream passes, since only then are a method's masks at hand. All methods get the same images."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        self._folder, self._classes = folder / SAMPLES_FOLDER, dict(enumerate(setup.data.classes or ()))
        self._with_truth = setup.run.method == FROZEN
        stream = next(each.stream for each in setup.passes() if not each.probe)
        rows = np.concatenate([segment.rows for segment in stream.segments if not segment.lap])
        shown: dict[int, list[int]] = defaultdict(list)
        for which, row in zip(np.searchsorted(stream.starts, rows, side="right") - 1, rows, strict=True):
            shown[int(which)].append(int(row - stream.starts[which]))
        # Not a domain's first image, at which no method has adapted yet.
        chosen = [
            (stream.domains[which].name, stream.domains[which].items[own[part * len(own) // (_PER_DOMAIN + 1)]])
            for which, own in sorted(shown.items())[:_MOST_DOMAINS]
            for part in range(1, _PER_DOMAIN + 1)
        ]
        self.samples: dict[tuple[str, str], dict[str, Any]] = {
            key: {"file": f"{2 * n:03d}.jpg", "truth": f"{2 * n + 1:03d}.jpg", "domain": key[0], "item": key[1]}
            for n, key in enumerate(dict.fromkeys(chosen))
        }

    def add(self, record: Record) -> None:
        batch = record.batch
        for row, key in enumerate(zip(batch.origins, batch.items, strict=True)):
            if key in self.samples and not record.probe:
                truth, placement = batch.scenes[row]
                picture = to_pil(placement.unpadded(batch.images[row]))
                scale = _LONGER_SIDE / max(placement.image)
                height, width = (max(round(side * scale), 1) for side in placement.image)
                picture = picture.resize((width, height), Image.Resampling.LANCZOS)
                drawn = {"file": record.found[row]} | ({"truth": truth} if self._with_truth else {})
                for name, what in drawn.items():
                    with atomic_write(self._folder / self.samples[key][name]) as temporary:
                        overlay = with_overlay(picture, what, scale, self._classes)
                        overlay.save(temporary, "JPEG", quality=85, subsampling=0)


def with_overlay(picture: Image.Image, what: Any, scale: float, classes: Mapping[int, str]) -> Image.Image:
    """With a mask drawn on it, or boxes, whose coordinates are multiplied by `scale`."""
    if isinstance(what, Boxes):
        sure = what.scores >= MIN_SCORE
        return _with_boxes(picture, what.boxes[sure].numpy() * scale, what.labels[sure].numpy(), classes)
    if isinstance(what, Objects):
        return _with_boxes(picture, what.boxes[~what.crowd] * scale, what.labels[~what.crowd], classes)
    mask = np.asarray(Image.fromarray(np.asarray(what, np.int32)).resize(picture.size, Image.Resampling.NEAREST))
    colours = np.where(mask[..., None] < 0, np.asarray(picture), class_colours(mask))
    return Image.blend(picture, Image.fromarray(colours), _MASK_OPACITY)


def _with_boxes(picture: Image.Image, boxes: np.ndarray, labels: np.ndarray, classes: Mapping[int, str]) -> Image.Image:
    draw = ImageDraw.Draw(picture := picture.copy())
    inside = np.sort(boxes.reshape(-1, 2, 2).clip(0, np.array(picture.size) - 1), 1).reshape(-1, 4)
    for box, label in reversed(list(zip(inside.tolist(), labels.tolist(), strict=True))):
        colour, name = (
            tuple(class_colours(label).tolist()),
            " ".join(classes.get(label, str(label)).split())[:20],
        )
        corner = (box[0] + 1, max(box[1] - 12, 0))
        draw.rectangle(box, outline=colour, width=2)
        draw.rectangle((box[0], corner[1], corner[0] + draw.textlength(name) + 1, corner[1] + 12), colour)
        draw.text(corner, name, "black" if np.dot(colour, _LUMA) > 128 else "white")
    return picture
