"""What an ONNX file says of its input and its classes."""

from pathlib import Path
from typing import Any

from driftwise.core.model.onnx_file import OnnxModel
from driftwise.data.preprocessing import Preprocessing
from driftwise.errors import DriftwiseError
from driftwise.models.blueprint import Blueprint
from driftwise.models.classifier import read_card

_OTHER_YOLO_TASKS = {"segment": "masks", "pose": "key points", "obb": "rotated boxes"}


def is_onnx(spec: str) -> bool:
    return Path(spec).suffix.lower() == ".onnx"


def from_onnx(spec: str) -> Blueprint:
    module = OnnxModel(spec)
    metadata = module.file.metadata
    if finds := _OTHER_YOLO_TASKS.get(metadata.get("task", "")):
        raise DriftwiseError(f"{spec} is a YOLO that finds {finds}, which are not read. Give one that finds boxes.")
    channels, *sides = module.image_shape
    size: Any = tuple(sides) if all(sides) else module.file.stated("imgsz")
    card = read_card(metadata, Path(spec))
    return Blueprint(
        build=lambda _: module,
        pretrained=lambda: module,
        preprocessing=card.preprocessing if card else Preprocessing(size=size, channels=channels or 3),
        classes=card.classes if card else module.names,
        knows_normalization=bool(card or module.takes_bytes or metadata.get("task") == "classify"),
    )
