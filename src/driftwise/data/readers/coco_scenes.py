"""A COCO file as whole images, with their boxes or with masks made from their regions."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from driftwise.data.annotations import BACKGROUND, Annotation, Legend, ListedObjects, object_rows
from driftwise.data.collection import Data
from driftwise.data.domain import Domain
from driftwise.data.images import Picture
from driftwise.data.readers import coco
from driftwise.data.readers.common import day_or_night, group_rows
from driftwise.errors import DriftwiseError, require


@pydantic.dataclasses.dataclass(slots=True)
class _Region(coco.CocoAnnotation):
    segmentation: Any = None


class _CocoWithRegions(coco.Coco):
    annotations: list[_Region]  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class Regions(Annotation):
    item: str
    regions: list[tuple[int, Any]]
    """The class's number, and polygons or run lengths. Later regions cover earlier ones."""

    def read(self, size: tuple[int, int]) -> np.ndarray:
        tools = require("pycocotools.mask", "detection")
        numbers = np.full(size, BACKGROUND)
        for number, shape in self.regions:
            try:
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    numbers[tools.decode(_run_lengths(tools, shape, size)) > 0] = number
            except (TypeError, ValueError, LookupError, OverflowError) as error:
                raise DriftwiseError(
                    f"A segmentation of {self.item} in {self.file} is damaged ({error}). Mend or remove it."
                ) from error
        return self.legend.labels(numbers, f"{self.item}, in {self.file},")

    def fingerprint(self) -> bytes:
        return ascii(self.regions).encode()


def _run_lengths(tools: Any, shape: Any, size: tuple[int, int]) -> Any:
    """pycocotools trusts its input, so that is checked here."""
    if isinstance(shape, dict):
        counts = shape["counts"]
        if tuple(shape["size"]) != size or (isinstance(counts, list) and sum(counts) != size[0] * size[1]):
            raise ValueError(f"its run lengths are not for {size[1]}×{size[0]} pixels")
        return tools.frPyObjects(shape, *size) if isinstance(counts, list) else shape
    polygons = [np.array(points, dtype=np.float64).reshape(-1, 2) for points in shape]
    if not all((np.abs(points) <= 10 * max(size)).all() for points in polygons):
        raise ValueError("a polygon lies far outside the image")
    return tools.merge(tools.frPyObjects([points.ravel().tolist() for points in polygons], *size))


def read_scenes(path: Path, kind: str | None, ignore: tuple[str, ...], domain_field: str | None) -> tuple[Data, Path]:
    """The images, and the folder below which their names are paths. `kind` is "boxes", "regions" or None."""
    content = coco.read_json(path, _CocoWithRegions if kind == "regions" else coco.Coco, "a COCO detection file")
    if not content.images:
        raise DriftwiseError(f"{path} lists no images. Give a COCO file that does.")
    names = coco.category_names(path, content)
    numbered = all(isinstance(id, int) and id >= 0 for id in names)
    numbers = {id: int(id) if numbered else place for place, id in enumerate(names)}
    legend = Legend({numbers[id]: name for id, name in names.items()}, ignore, numbered)
    notes = _without_empty(content, kind == "regions")
    coco.coco_boxes(path, content, content.annotations, numbers)
    own = defaultdict(list)
    for each in content.annotations:
        own[each.image_id].append(each)

    def annotation(image: coco.CocoImage) -> Annotation:
        listed: list[Any] = own[image.id]
        if kind == "regions":
            if not all(each.segmentation for each in listed):
                raise DriftwiseError(
                    f"An object of {image.file_name} in {path} has a box and no segmentation, which a segmenter "
                    "cannot be scored on. Export polygons, or give the folder of masks as --masks."
                )
            largest_first = sorted(listed, key=lambda each: -each.bbox[2] * each.bbox[3])
            return Regions(
                path, legend, image.file_name, [(numbers[e.category_id], e.segmentation) for e in largest_first]
            )
        if any(min(each.bbox[2:]) < 0 for each in listed):
            raise DriftwiseError(f"A box of {image.file_name} in {path} has a negative width or height. Mend it.")
        rows = [(*each.bbox, numbers[each.category_id], each.is_crowd, 0) for each in listed]
        table = object_rows(rows)
        table[:, 2:4] += table[:, :2]
        return ListedObjects(path, legend, image.file_name, table)

    images = coco.in_time_order(content.images)
    folder, files, moved = coco.image_files(path, images)
    open_frame = coco.frame_opener(folder, images, files, content.has_upright_boxes)
    rows, note = group_rows(coco.domain_names(path, images, domain_field))
    domains = []
    for name, members in rows.items():
        listed_names = [images[row].file_name for row in members]
        items = [files[each] or each for each in listed_names]
        load = partial(_open, open_frame, listed_names)
        domain = Domain(name, np.zeros(len(items), np.int64), items, load, day_or_night(name))
        domains.append(replace(domain, annotations=[annotation(images[row]) for row in members]) if kind else domain)
    return Data(tuple(domains)).noting(note, moved, *notes * bool(kind)), folder


def _without_empty(content: Any, regions: bool) -> list[str]:
    """Takes out what covers no pixel of a listed image, and returns a note of that."""
    images, kept, specks = {image.id: image for image in content.images}, [], 0
    if not any(each.image_id in images for each in content.annotations):
        return []  # The ids are wrong, which is an error.
    for each in content.annotations:
        image, (left, top, width, height) = images.get(each.image_id), each.bbox
        is_empty = image is None or left > (image.width or left) or top > (image.height or top)
        if regions and isinstance(each.segmentation, list):
            outlines = [points for points in each.segmentation if not isinstance(points, list) or np.size(points) >= 6]
            is_empty |= not outlines and (bool(each.segmentation) or width * height <= 1)
            specks += 0 if is_empty else len(each.segmentation) - len(outlines)
            each.segmentation = outlines
        kept += [] if is_empty else [each]
    skipped, content.annotations = specks + len(content.annotations) - len(kept), kept
    note = f"Boxes or outlines that have under three points, or lie in no listed image, are skipped: {skipped:,}."
    return [note] if skipped else []


def _open(open_frame: Callable[[str], Picture], names: Sequence[str], index: int) -> Picture:
    return open_frame(names[index])
