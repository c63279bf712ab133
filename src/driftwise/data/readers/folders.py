"""Folders of <class>/<image> or <domain>/<class>/<image>."""

from collections import Counter
from pathlib import Path

from driftwise.data.collection import Data
from driftwise.data.corruptions import in_usual_order
from driftwise.data.readers.common import file_domain, find_images, group_rows, number_classes, suffix, walk
from driftwise.data.text import name_key
from driftwise.errors import DriftwiseError

_LAYOUTS = "Arrange them as <class>/<image> or <domain>/<class>/<image>, or list them in a CSV file (path,label)."
# What labelling tools call the folders of an export's images.
_NOT_CLASSES = {
    "images",
    "jpegimages",
    "img",
    "data",
    "default",
    "train",
    "training",
    "val",
    "valid",
    "validation",
    "test",
}
_NOT_CLASSES |= {"obj train data", "segmentationclass", "segmentationobject"}


def read_folders(root: Path) -> Data:
    items, note = find_images(root)
    depth = Counter(item.count("/") for item in items).most_common(1)[0][0]
    if depth == 0:
        raise DriftwiseError(f"The images in {root} have no labels. {_LAYOUTS} To label them, use `driftwise predict`.")
    if stray := next((item for item in items if item.count("/") != depth), None):
        usual = next(item for item in items if item.count("/") == depth)
        raise DriftwiseError(f"The images in {root} lie at different depths, such as {usual} and {stray}. {_LAYOUTS}")
    folders = [item.rpartition("/")[0].rpartition("/") for item in items]
    if {name_key(name) for _, _, name in folders} <= _NOT_CLASSES:
        _refuse_export(root)
    # "Dog" in one domain and "dog" in another are one class; side by side, they are two.
    places = {(domain, name) for domain, _, name in folders}
    side_by_side = len({(domain, name_key(name)) for domain, name in places}) < len(places)
    spelling = {name_key(name): name for _, name in sorted(places, reverse=True)}
    merged = {name: name if side_by_side else spelling[name_key(name)] for _, name in places}
    labels, classes = number_classes([merged[name] for _, _, name in folders])
    rows, _ = group_rows([domain or root.resolve().name for domain, _, _ in folders])
    domains = tuple(
        file_domain(name, root, [items[row] for row in rows[name]], labels[rows[name]]) for name in in_usual_order(rows)
    )
    # Folders say nothing about time, and as they lie each class would be one long run.
    unlabelled = "The folder no_label is read as a class. CVAT puts images without a label there; if so, remove it."
    return Data(domains, classes, order="shuffled").noting(note, unlabelled if "no_label" in classes else None)


def _refuse_export(root: Path) -> None:
    kinds = (".json", ".csv", ".xml", ".txt")
    files = [name for name in walk(root) if suffix(name) in kinds and not name.lower().startswith("readme")]
    if files:
        file = min(files, key=lambda name: kinds.index(suffix(name)))
        raise DriftwiseError(
            f"The folders in {root} are not named after classes, and the labels seem to be in files such as {file}. "
            "Give the path of one COCO .json file or .csv manifest. For a classifier, export YOLO or VOC as COCO first."
        )
