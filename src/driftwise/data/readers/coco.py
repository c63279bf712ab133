"""Any COCO file, as its objects' crops in time order."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, ValidationError
from pydantic.dataclasses import dataclass

from driftwise.data.collection import Data
from driftwise.data.image_files import note_unclear_turn, open_as_stored, turned
from driftwise.data.images import Picture, size_of
from driftwise.data.readers.common import day_or_night, find_file, group_rows
from driftwise.data.readers.crops import Box, crop_domain
from driftwise.data.readers.listed_files import find_listed
from driftwise.data.text import is_number, listing, one_spelling, read_text
from driftwise.errors import DriftwiseError

Schema = TypeVar("Schema", bound=BaseModel)
# Exporters write an id as 7, 7.0 or "7", and not always the same way throughout a file.
Id = Annotated[int | str, BeforeValidator(lambda id: int(id) if isinstance(id, str) and is_number(id) else id)]

# The last three are Roboflow's, Label Studio's and FiftyOne's.
_USUAL_NAMES = ("annotations.json", "_annotations.coco.json", "result.json", "labels.json")
_SEQUENCE_FIELDS = ("sequence", "video_id", "video", "seq_id")
_FRAME_FIELDS = ("frame", "frame_id", "frame_index", "frame_num")
_CLOCK_FIELDS = ("timestamp", "date_captured", "datetime")


class CocoImage(BaseModel):
    model_config = ConfigDict(extra="allow")
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None

    def field(self, name: str) -> Any:
        return getattr(self, name) if name in CocoImage.model_fields else (self.model_extra or {}).get(name)

    def text(self, name: str) -> str:
        return "" if self.field(name) is None else str(self.field(name)).strip()


@dataclass(slots=True)
class CocoAnnotation:
    image_id: Id
    category_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    id: Id | None = None
    area: float | None = None
    iscrowd: bool | None = False
    occluded: Any = None
    attributes: Any = None

    @property
    def is_crowd(self) -> bool:
        """CVAT, which gives each object these attributes, sets iscrowd on every shape that was painted as a mask."""
        return bool(self.iscrowd) and not (isinstance(self.attributes, dict) and "occluded" in self.attributes)


class CocoCategory(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)
    id: Id
    name: Annotated[str, Field(min_length=1)]
    supercategory: Any = None


class Coco(BaseModel):
    images: list[CocoImage]
    annotations: list[CocoAnnotation]
    categories: list[CocoCategory]
    info: Any = None

    @property
    def has_upright_boxes(self) -> bool:
        """Label Studio notes each image's size as it is stored, although its boxes are drawn on the upright one."""
        return isinstance(self.info, dict) and self.info.get("contributor") == "Label Studio"


def read_json(path: Path, schema: type[Schema], kind: str) -> Schema:
    try:
        return schema.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = f"At {place}: {first['msg']}" if place else first["msg"]
        raise DriftwiseError(f"{path} is not {kind}. {cause}. Mend it, or export it again in that format.") from error


def is_coco_file(file: Path) -> bool:
    """Whether a file in a data folder is the folder's COCO file. One of these names may also list mere classes."""
    return file.name.lower() in _USUAL_NAMES and '"bbox"' in (text := read_text(file)) and '"categories"' in text


def read_coco(path: Path, domain_field: str | None = None) -> Data:
    coco = read_json(path, Coco, "a COCO detection file")
    names = category_names(path, coco)
    classes = tuple(dict.fromkeys(names.values()))
    kept = [each for each in coco.annotations if not each.is_crowd and min(each.bbox[2:]) > 0]
    labels = {id: classes.index(name) for id, name in names.items()}
    boxes = defaultdict(list)
    for each, box in zip(kept, coco_boxes(path, coco, kept, labels), strict=True):
        boxes[each.image_id].append(box)
    images = [image for image in in_time_order(coco.images) if boxes[image.id]]
    if not images:
        raise DriftwiseError(f"{path} has no boxes. Give a COCO file with annotations.")
    folder, files, moved = image_files(path, images)
    opener = frame_opener(folder, images, files, coco.has_upright_boxes)
    rows, note = group_rows(domain_names(path, images, domain_field))
    domains = tuple(
        crop_domain(name, [box for row in own for box in boxes[images[row].id]], opener, group=day_or_night(name))
        for name, own in rows.items()
    )
    left_out = len(coco.annotations) - len(kept)
    return Data(domains, classes).noting(
        note, moved, f"{left_out} crowd or empty boxes are left out." if left_out else None
    )


def category_names(path: Path, coco: Coco) -> dict[int | str, str]:
    """By id, in the order of the ids."""
    # Roboflow lists the project itself as category 0, above all the others and without a box.
    unused = {0} - {each.category_id for each in coco.annotations}
    parents = {str(each.supercategory) for each in coco.categories if each.id != 0}
    categories = [each for each in coco.categories if not (each.id in unused and parents == {each.name})]
    categories.sort(key=lambda category: (isinstance(category.id, str), category.id))
    names: dict[int | str, str] = {}
    for category, name in zip(categories, one_spelling([each.name for each in categories]), strict=True):
        if names.setdefault(category.id, name) != name:
            raise DriftwiseError(
                f"The categories {names[category.id]!r} and {name!r} in {path} share the id {category.id}. "
                "Give each its own."
            )
    return names


def coco_boxes(path: Path, coco: Coco, annotations: Sequence[CocoAnnotation], labels: Mapping[Any, int]) -> list[Box]:
    files = {image.id: image.file_name for image in coco.images}
    if len(files) < len(coco.images):
        raise DriftwiseError(f"Some images in {path} share an id. Give each its own.")
    boxes = []
    for number, each in enumerate(annotations):
        id = number if each.id is None else each.id
        for field, value, known in (("image_id", each.image_id, files), ("category_id", each.category_id, labels)):
            if value not in known:
                raise DriftwiseError(f"Annotation {id} in {path} has the unknown {field} {value!r}. Mend or remove it.")
        boxes.append(Box(files[each.image_id], id, labels[each.category_id], *each.bbox))
    if annotations and all(max(each.bbox) <= 1 for each in annotations):
        raise DriftwiseError(f"The boxes in {path} are fractions. COCO's are pixels: x, y, width and height.")
    return boxes


def frame_opener(
    folder: Path, images: Sequence[CocoImage], files: Mapping[str, str | None] | None = None, upright: bool = False
) -> Callable[[str], Picture]:
    """`files` says where below `folder` each listed name is, if not under that name."""
    sizes = {image.file_name: (image.width, image.height) for image in images if image.width and image.height}
    return partial(open_frame, folder, files or {}, sizes, upright=upright)


def open_frame(
    folder: Path,
    files: Mapping[str, str | None],
    sizes: Mapping[str, tuple[float, float]],
    file: str,
    upright: bool = False,
) -> Picture:
    path = folder / (files.get(file) or file)
    stored, orientation = open_as_stored(path)
    height, width = size_of(shown := turned(stored, orientation))
    # Some annotation tools ignore EXIF's rotation. The size that they wrote down shows a quarter turn.
    if sizes.get(file, (width, height)) == (width, height):
        if orientation in range(2, 9) and size_of(stored) == (height, width) and not upright:
            note_unclear_turn()
        return shown
    if sizes[file] == size_of(stored)[::-1]:
        return shown if upright else stored
    raise DriftwiseError(
        f"{path} is {width}×{height}, but its boxes were drawn at {sizes[file][0]:g}×"
        f"{sizes[file][1]:g}. Give the images at the size at which they were annotated."
    )


def _shared_field(images: Sequence[CocoImage], candidates: Sequence[str]) -> str | None:
    return next((name for name in candidates if all(image.text(name) for image in images)), None)


def in_time_order(images: Sequence[CocoImage]) -> list[CocoImage]:
    """By frame number within each sequence, or else by the clock, or else as listed."""
    sequence = _shared_field(images, _SEQUENCE_FIELDS)
    field = _shared_field(images, (*_FRAME_FIELDS, *_CLOCK_FIELDS) if sequence else (*_CLOCK_FIELDS, *_FRAME_FIELDS))
    if field is None:
        return list(images)
    times = [_time(image, field) for image in images]
    if not sequence and field in _FRAME_FIELDS and len(set(times)) < len(times):
        return list(images)  # The numbers start again, in videos that no field tells apart.
    rows, _ = group_rows(one_spelling([image.text(sequence) if sequence else "" for image in images]))
    return [images[row] for own in rows.values() for row in sorted(own, key=times.__getitem__)]


def _time(image: CocoImage, field: str) -> Decimal | float:
    text = image.text(field)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", text):
        return Decimal(text)  # A float cannot tell nanoseconds apart.
    try:
        # EXIF writes 2020:01:31, and some exporters 2020/01/31.
        moment = datetime.fromisoformat(re.sub(r"^(\d{4})[:/](\d\d)[:/]", r"\1-\2-", text))
    except ValueError as error:
        raise DriftwiseError(
            f"The {field} of {image.file_name} is {text!r}, so its place in time is unclear. "
            "In the COCO file, write a number or 2020-01-31 14:00:00, or remove the field."
        ) from error
    return (moment - datetime(1970, 1, 1)).total_seconds() if moment.tzinfo is None else moment.timestamp()


def domain_names(path: Path, images: Sequence[CocoImage], field: str | None) -> list[str]:
    field = field or _shared_field(images, ("domain", "sequence"))
    if field is None:
        return [path.stem] * len(images)
    if lacking := next((image for image in images if not image.text(field)), None):
        raise DriftwiseError(
            f"{lacking.file_name} has no '{field}' in {path}. Take the domains from a field that every image has: "
            f"{listing(name for name in lacking.model_extra or () if _shared_field(images, [name]))}."
        )
    return one_spelling([image.text(field) for image in images])


def image_files(path: Path, images: Sequence[CocoImage]) -> tuple[Path, dict[str, str | None], str | None]:
    """The images' folder, each one's file in it, and perhaps a note.

    They are beside the file, or where COCO's own layout has them: annotations/instances_val.json and val/.
    """
    names = [image.file_name for image in images]
    splits = dict.fromkeys((path.stem.partition("_")[2], path.stem.rpartition("_")[2]))
    below = ["", *(place for split in splits for place in (split, f"images/{split}")), "images", "data"]
    folders = [base / place for base in (path.parent, path.resolve().parent.parent) for place in below]
    folder = next((folder for folder in folders if find_file(folder, names[0])), path.parent)
    files, note = find_listed(path, folder, names)
    if missing := [name for name, file in files.items() if not file]:
        raise DriftwiseError(
            f"{path} lists images that are not in {folder}: {listing(missing, 3)}. "
            "Put them there, or all of them in a folder 'images' beside the file."
        )
    return folder, files, note
