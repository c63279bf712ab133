"""The forms in which a user may hold a model."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from driftwise.core.model.black_box import Function
from driftwise.core.model.onnx_file import OnnxModel
from driftwise.errors import DriftwiseError

Model = nn.Module | str | os.PathLike[str] | Callable[[Tensor], Any]


def as_module(model: Model) -> nn.Module:
    # Calling Ultralytics' YOLO object runs its whole pipeline, and its eval() would start a training run.
    if any(kind.__module__ == "ultralytics.engine.model" for kind in type(model).__mro__):
        return as_module(getattr(model, "model"))  # noqa: B009
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, str | os.PathLike):
        if Path(model).suffix.lower() != ".onnx":
            remedy = yolo_export_hint(model) or "Load it with driftwise.models.load_model, and pass its .module."
            raise DriftwiseError(f"{model} is no .onnx file. {remedy}")
        return OnnxModel(model)
    if not callable(model) or isinstance(model, type):
        raise DriftwiseError(
            "The model must be a torch.nn.Module, the path of an ONNX file, or a function from a batch to an output, "
            f"not a {type(model).__name__}."
        )
    return Function(model)


def yolo_export_hint(path: str | os.PathLike[str]) -> str:
    if Path(path).suffix.lower() != ".pt":
        return ""
    return f"If it is a YOLO's, use the file that this writes: yolo export model={shlex.quote(str(path))} format=onnx"
