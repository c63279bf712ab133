"""Flags that several commands share."""

import re
import sys
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Group, Parameter

from driftwise.cli.output import assignments
from driftwise.errors import DriftwiseError
from driftwise.runs.spec import DataSpec, ModelSpec

if TYPE_CHECKING:
    from driftwise.deploy.adaptation import Adaptation
    from driftwise.models import Classifier

_MODEL = Group("Model", sort_key=1)
_PREPROCESSING = Group("Preprocessing (by default, what the weights bring)", sort_key=9)
DATA = Group("Data", sort_key=2)
METHOD = Group("Method", sort_key=4)


def names(text: str | None) -> tuple[str, ...]:
    """The items of a comma-separated flag."""
    return tuple(item.strip() for item in (text or "").split(",") if item.strip())


def check_row_flags(min_score: float, top: int) -> None:
    if top < 0:
        raise DriftwiseError(f"--top cannot be {top}. Give a number of classes, such as 3.")
    if not 0 <= min_score <= 1:
        raise DriftwiseError(f"--min-score cannot be {min_score:g}. Give a number from 0 to 1.")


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
    """FILE.onnx, timm:NAME, torchvision:NAME, hf:NAME, builtin:NAME, file.py:function, or a file from train."""
    weights: Annotated[str | None, Parameter(group=_MODEL)] = None
    """A safetensors file or a state dict."""
    classes: Annotated[str | None, Parameter(group=_MODEL)] = None
    """The model's class names in its own order: cat,dog or a text file with one a line, or TABLE.csv:HEADING."""
    scores: Annotated[str | None, Parameter(group=_MODEL)] = None
    """The name or number of the output that holds the scores, if the model has several."""
    size: Annotated[str | None, Parameter(group=_PREPROCESSING)] = None
    """The model's input size: 224, or HEIGHTxWIDTH."""
    mean: Annotated[str | None, Parameter(group=_PREPROCESSING)] = None
    """Subtracted from [0,1] images: one number, or one for each channel."""
    std: Annotated[str | None, Parameter(group=_PREPROCESSING)] = None
    """What images are then divided by."""

    resize_mode: Annotated[
        Literal["center", "squash", "border", "letterbox", "within", "none"] | None, Parameter(group=_PREPROCESSING)
    ] = None
    """center fits the shorter side and crops; squash fits both; border fits the longer side and pads with the mean,
    and letterbox with YOLO's grey; within keeps the image's shape, with --size as SHORTERxLONGER at most; none leaves
    images at their own size."""
    crop_fraction: Annotated[float | None, Parameter(group=_PREPROCESSING)] = None
    """The share of the resized image that the crop keeps, such as 0.875."""
    interpolation: Annotated[str | None, Parameter(group=_PREPROCESSING)] = None
    """bilinear, bicubic, nearest, box, hamming or lanczos."""
    channels: Annotated[int | None, Parameter(group=_PREPROCESSING)] = None
    """1 for a model of grey images, 3, or 4 for one that takes a fourth band."""
    value_range: Annotated[str | None, Parameter(group=_PREPROCESSING, allow_leading_hyphen=True)] = None
    """The values in the files that stand for 0 and 1, as in 0,4095. By default, all that their type can hold."""

    def spec(self) -> ModelSpec:
        given = {
            "size": numbers("--size", self.size and re.sub("[xX×]", ",", self.size), int),
            "mean": numbers("--mean", self.mean),
            "std": numbers("--std", self.std),
            "mode": self.resize_mode,
            "crop_fraction": self.crop_fraction,
            "interpolation": self.interpolation,
            "channels": self.channels,
            "value_range": numbers("--value-range", self.value_range),
        }
        preprocessing = {name: value for name, value in given.items() if value not in (None, ())}
        return ModelSpec(
            name=self.model, weights=self.weights, classes=self.classes, preprocessing=preprocessing, scores=self.scores
        )

    def load(self) -> "Classifier":
        from driftwise.runs.setup import Loader

        model = Loader().model(self.spec())
        show_preprocessing(model)
        return model


def show_preprocessing(model: "Classifier") -> None:
    """A wrong one costs accuracy without any error."""
    print(f"Preprocessing for {model.spec}: {model.preprocessing.summary()}", file=sys.stderr)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DataOptions:
    data: Annotated[str, Parameter(group=DATA)]
    """Labelled images: class folders, domain/class folders, a CSV manifest, .npz, a COCO file or a benchmark. For a
    segmenter or a detector: a folder with images/ and masks/, a COCO file, or Pascal VOC's or YOLO's folder."""
    domains: Annotated[str | None, Parameter(group=DATA)] = None
    """The domains to use, in this order, separated by commas."""
    domain_field: Annotated[str | None, Parameter(group=DATA)] = None
    """The field of a COCO file's images that names their domain."""
    columns: Annotated[str | None, Parameter(group=DATA)] = None
    """A manifest's headings, if they are not the usual ones: any of path=photo,label=species,domain=site."""
    masks: Annotated[str | None, Parameter(group=DATA)] = None
    """The folder of masks, if it is not masks/ beside images/."""
    mask_classes: Annotated[str | None, Parameter(group=DATA)] = None
    """The names of the masks' numbers, if those are not the model's: as for --classes, or CVAT's labelmap.txt."""
    ignore: Annotated[str | None, Parameter(group=DATA)] = None
    """Classes of the masks or boxes that are not scored, by number or name. In masks, 255 never is."""
    reduce_labels: Annotated[bool, Parameter(group=DATA, show_default=False)] = False
    """The masks number the model's classes from 1, and 0 is not scored, as in ADE20K."""
    severity: Annotated[int | None, Parameter(group=DATA)] = None
    """Of CIFAR-10-C, CIFAR-100-C or ImageNet-C: 1 to 5, and 5 unless given."""
    subset: Annotated[bool, Parameter(group=DATA, show_default=False)] = False
    """Of ImageNet-C, use only RobustBench's 5,000 images."""
    subset_list: Annotated[str | None, Parameter(group=DATA)] = None
    """The list of those images, if it is not in ImageNet-C's folder."""

    def spec(self, **more: Any) -> DataSpec:
        """`more` are the other fields of `DataSpec`."""
        subset = self.subset_list or self.subset or None
        given = {
            "domain_field": self.domain_field,
            "severity": self.severity,
            "subset": subset,
            "columns": self.columns,
            "masks": self.masks,
            "mask_classes": self.mask_classes,
            "ignore": self.ignore,
            "reduce_labels": self.reduce_labels or None,
        }
        options = {name: value for name, value in given.items() if value is not None}
        return DataSpec(path=self.data, domains=names(self.domains), options=options, **more)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """What every command that makes an adapter takes. A new flag is a field here or below, and in `Adaptation`."""

    source: Annotated[str | None, Parameter(group=DATA)] = None
    """Images of the kind that the model was trained on, labelled for a classifier. A state needs them only once."""
    source_domains: Annotated[str | None, Parameter(group=DATA)] = None
    """The domains of --source to use, separated by commas."""
    columns: Annotated[str | None, Parameter(group=DATA)] = None
    """The headings of the manifests, if they are not the usual ones: path=photo,label=species."""
    multilabel: Annotated[bool, Parameter(group=METHOD, show_default=False)] = False
    """The model's outputs are independent yes-or-no answers."""
    features: Annotated[str | None, Parameter(group=METHOD)] = None
    """The module whose input is the features, if that is not the last linear layer."""
    method: Annotated[str | None, Parameter(group=METHOD)] = None
    """A name, or your own as file.py:Class. By default the state's, or else auto."""

    def adaptation(self) -> "Adaptation":
        from driftwise.deploy.adaptation import Adaptation

        given = asdict(self)
        given["source_domains"] = names(self.source_domains)
        settings, monitor = assignments(given.pop("set", ())), not given.pop("no_monitor", False)
        return Adaptation(settings=settings, monitor=monitor, **given)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class MethodOptions(SourceOptions):
    set: Annotated[tuple[str, ...], Parameter(group=METHOD, consume_multiple=True, show_default=False)] = ()
    """The method's settings, as in --set lr=1e-4. With reference_frames=60, auto needs no --source."""
    overlay: Annotated[str | None, Parameter(group=DATA)] = None
    """An image of the camera's size that is white where there is no picture. auto finds most overlays itself."""
    seed: Annotated[int | None, Parameter(group=METHOD)] = None
    """Of the random draws. By default the state's, or else 0."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class AdaptationOptions(MethodOptions):
    guard: Annotated[bool, Parameter(group=METHOD, show_default=False)] = False
    """Roll a stream back to its last healthy state on collapse."""
    no_monitor: Annotated[bool, Parameter(group=METHOD, show_default=False)] = False
    """Do not measure health, and save its forward passes."""
    fast: Annotated[bool, Parameter(group=METHOD, show_default=False)] = False
    """Trade exactness for speed: bfloat16, channels-last and compilation."""
    afresh_if_changed: Annotated[bool, Parameter(group=METHOD, show_default=False)] = False
    """If the state was made with another model, source or method, start afresh, and keep it under a new name."""
