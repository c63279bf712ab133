"""Flags that several commands share."""

from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Group, Parameter

from driftwise.errors import DriftwiseError
from driftwise.evaluation.spec import DataSpec, ModelSpec

_MODEL = Group("Model", sort_key=1)
_PREPROCESSING = Group("Preprocessing (by default, what the weights bring)", sort_key=4)
_DATA = Group("Data", sort_key=2)


def names(text: str | None) -> tuple[str, ...]:
    """The items of a comma-separated flag."""
    return tuple(item.strip() for item in (text or "").split(",") if item.strip())


def numbers(flag: str, text: str | None, kind: type = float) -> tuple[Any, ...]:
    try:
        return tuple(kind(item) for item in names(text))
    except ValueError:
        what = "whole numbers" if kind is int else "numbers"
        raise DriftwiseError(f"{flag} cannot be '{text}'. Give {what}, separated by commas.") from None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: Annotated[str, Parameter(group=_MODEL)]
    """timm:NAME, torchvision:NAME, hf:NAME, builtin:NAME, file.py:function, or a file from train or export."""
    weights: Annotated[str | None, Parameter(group=_MODEL)] = None
    """A safetensors file or a state dict."""
    classes: Annotated[str | None, Parameter(group=_MODEL)] = None
    """The model's class names in its own order: separated by commas, or a text file with one on each line."""
    size: Annotated[str | None, Parameter(group=_PREPROCESSING)] = None
    """The model's input size: 224, or HEIGHTxWIDTH."""
    mean: Annotated[str | None, Parameter(group=_PREPROCESSING)] = None
    """Subtracted from [0,1] images: one number, or one for each channel."""
    std: Annotated[str | None, Parameter(group=_PREPROCESSING)] = None
    """What images are then divided by."""

    def spec(self) -> ModelSpec:
        given = {
            "size": numbers("--size", self.size and self.size.lower().replace("x", ","), int),
            "mean": numbers("--mean", self.mean),
            "std": numbers("--std", self.std),
        }
        preprocessing = {name: value for name, value in given.items() if value not in (None, ())}
        return ModelSpec(
            name=self.model, weights=self.weights, classes=names(self.classes) or None, preprocessing=preprocessing
        )


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DataOptions:
    data: Annotated[str, Parameter(group=_DATA)]
    """Labelled images: class folders, domain/class folders, a CSV manifest, .npz, a COCO file or a benchmark."""
    domains: Annotated[str | None, Parameter(group=_DATA)] = None
    """The domains to use, in this order, separated by commas."""

    def spec(self, **more: Any) -> DataSpec:
        """`more` are the other fields of `DataSpec`."""
        return DataSpec(path=self.data, domains=names(self.domains), **more)
