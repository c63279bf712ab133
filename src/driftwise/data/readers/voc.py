"""Pascal VOC's annotation files."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from driftwise.data.annotations import Legend, ListedObjects, object_rows
from driftwise.data.collection import Data
from driftwise.data.images import Picture
from driftwise.data.readers.coco import open_frame
from driftwise.data.text import name_key, one_spelling
from driftwise.errors import DriftwiseError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Object(NamedTuple):
    name: str
    box: list[float]
    difficult: bool


class _File(NamedTuple):
    path: Path
    size: tuple[float, float] | None
    """Width and height."""
    objects: list[_Object]


def with_voc_boxes(data: Data, root: Path, files: Sequence[Sequence[Path]], ignore: tuple[str, ...]) -> Data:
    """`data` with the boxes in `files`, which has a list for each domain. Items are paths below `root`."""
    parsed = [[_parse(path) for path in own] for own in files]
    written = sorted({each.name for own in parsed for file in own for each in file.objects})
    spelled = one_spelling(written)
    classes = list(dict.fromkeys(spelled))
    numbers = {name: classes.index(spelling) for name, spelling in zip(written, spelled, strict=True)}
    legend = Legend(dict(enumerate(classes)), ignore, numbered=False)
    domains = []
    for domain, own in zip(data.domains, parsed, strict=True):
        pairs = list(zip(domain.items, own, strict=True))
        annotations = [
            ListedObjects(
                file.path, legend, item, object_rows([(*o.box, numbers[o.name], 0, o.difficult) for o in file.objects])
            )
            for item, file in pairs
        ]
        sizes = {item: file.size for item, file in pairs if file.size}
        domains.append(replace(domain, annotations=annotations, load=partial(_open, root, domain.items, sizes)))
    return replace(data, domains=tuple(domains))


def _open(root: Path, items: Sequence[str], sizes: dict[str, tuple[float, float]], index: int) -> Picture:
    return open_frame(root, {}, sizes, items[index])


def _parse(path: Path) -> _File:
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise DriftwiseError(f"Cannot read the annotation {path}: {error}. Mend it, or export it again.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise DriftwiseError(f"{path} is no Pascal VOC annotation: it begins with <{root.tag}>. Export VOC or COCO.")

    def number(element: ElementTree.Element, place: str) -> float:
        text = element.findtext(place)
        try:
            if math.isfinite(value := float(text or "")):
                return value
        except ValueError:
            pass
        raise DriftwiseError(f"In {path}, {place} is {'missing' if text is None else repr(text)}. Write it as 12.5.")

    objects = []
    # Not a person's hands and head, which are parts of an object.
    found = [*root.findall("object"), *root.findall("objects[bndbox]"), *root.findall("objects/object")]
    if not found and any(root.find(f".//{tag}") is not None for tag in ("bndbox", "xmin", "points")):
        raise DriftwiseError(f"The boxes in {path} stand in no <object>. Export Pascal VOC or COCO.")
    for element in found:
        name, box = (element.findtext("name") or "").strip(), [number(element, f"bndbox/{c}") for c in _CORNERS]
        if not name or box[2] < box[0] or box[3] < box[1]:
            raise DriftwiseError(f"An object in {path} has no name, or a box that ends before it begins. Mend it.")
        objects.append(_Object(name, box, name_key(element.findtext("difficult") or "") in ("1", "true")))
    if objects and all(max(each.box) <= 1 for each in objects):
        raise DriftwiseError(f"The boxes in {path} are fractions. Pascal VOC's are pixels.")
    sides = [number(root, place) if root.findtext(place) else 0 for place in ("size/width", "size/height")]
    return _File(path, (sides[0], sides[1]) if all(sides) else None, objects)
