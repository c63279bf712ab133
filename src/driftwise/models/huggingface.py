"""Vision models of Hugging Face's transformers, from the hub or a folder. A repository's own code is never run."""

import copy
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from driftwise.core.state import State
from driftwise.data.preprocessing import Preprocessing
from driftwise.errors import DriftwiseError, DriftwiseWarning, require
from driftwise.models.blueprint import Blueprint, cause_of, fetching
from driftwise.models.zoos import from_timm, timm_preprocessing

REDUCES_LABELS = "do_reduce_labels"
_REMEDY = "or give a folder written by save_pretrained"
# ConvNeXt's processor, which the ResNets use too, stops cropping at this size.
_SQUASHED_FROM = 384
# The ends of the names of transformers' Auto classes, and of its tables of the models that each can make.
_HEADS = {
    "ImageClassification": "IMAGE_CLASSIFICATION",
    "SemanticSegmentation": "SEMANTIC_SEGMENTATION",
    "ObjectDetection": "OBJECT_DETECTION",
    "ZeroShotImageClassification": "ZERO_SHOT_IMAGE_CLASSIFICATION",
}


def from_transformers(name: str) -> Blueprint:
    if name.startswith("timm/"):
        return from_timm(name)
    transformers = require("transformers", "hf")
    if Path(name, "adapter_config.json").is_file():
        raise DriftwiseError(
            f"{name} holds a PEFT adapter, such as LoRA. Merge it into its base model first, in an empty folder: "
            "model.merge_and_unload().save_pretrained(folder)."
        )
    with fetching(f"hf:{name}", _REMEDY):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    maker = _maker(name, config)
    preprocessing, fault, of_masks = None, None, dict[str, bool]()
    try:
        preprocessing, of_masks = _read_preprocessing(name, config)
    except Exception as error:  # Each processor has errors of its own for settings that it cannot use.
        fault = f"The image processor of hf:{name} (preprocessor_config.json) cannot be used: {cause_of(error)[:200]}"

    def sized(count: int | None) -> Any:
        changed = copy.deepcopy(config)
        # timm describes a model without a head as one of no classes, which transformers cannot build.
        changed.num_labels = count or config.num_labels or 2
        # timm may also have saved the number among its arguments, and transformers would then pass it twice.
        (getattr(changed, "model_args", None) or {}).pop("num_classes", None)
        return changed

    def build(count: int | None) -> nn.Module:
        with fetching(f"hf:{name}", _REMEDY):
            return maker.from_config(sized(count), trust_remote_code=False, dtype=torch.float32)

    def pretrained() -> nn.Module:
        with fetching(f"hf:{name}", _REMEDY), _quiet():
            module, report = maker.from_pretrained(
                name, config=sized(None), trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
        if missing := sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")):
            message = f"hf:{name} has no weights for {', '.join(missing[:3])}, which are random until they are trained."
            warnings.warn(message, DriftwiseWarning, stacklevel=2)
        return module

    names = tuple(config.id2label[index] for index in sorted(config.id2label))
    return Blueprint(
        build,
        pretrained,
        preprocessing,
        names if names and names[0] != "LABEL_0" else None,
        translate=_current_keys,
        config=json.loads(config.to_json_string()) | of_masks,
        preprocessing_fault=fault,
    )


def _maker(name: str, config: Any) -> Any:
    """The Auto class for the head that the model was saved with, or else for the first that it can have."""
    transformers = require("transformers", "hf")
    tables = {head: getattr(transformers, f"MODEL_FOR_{table}_MAPPING") for head, table in _HEADS.items()}
    classes = {head: table[type(config)] for head, table in tables.items() if type(config) in table}
    if not classes:
        raise DriftwiseError(
            f"hf:{name} is a '{config.model_type}' model. Choose one for image classification, semantic segmentation "
            "or object detection."
        )
    saved = [head for head, kind in classes.items() if getattr(kind, "__name__", "") in (config.architectures or ())]
    # A model with a text encoder can also be given a classifier's head, which would be random.
    zero_shot = [head for head in classes if head.startswith("ZeroShot")]
    return getattr(transformers, f"AutoModelFor{next(iter(saved or zero_shot or classes))}")


@contextmanager
def _quiet() -> Iterator[None]:
    """Weights that do not fit are reported once, by us."""
    logging = require("transformers", "hf").logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _read_preprocessing(name: str, config: Any) -> tuple[Preprocessing | None, dict[str, bool]]:
    """None if the model was saved without its processor. And what that says of masks."""
    transformers = require("transformers", "hf")
    if config.model_type == "timm_wrapper" and getattr(config, "pretrained_cfg", None):
        return timm_preprocessing(config.pretrained_cfg), {}
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        return _preprocessing(processor), {REDUCES_LABELS: True} if getattr(processor, REDUCES_LABELS, False) else {}
    except OSError:  # Raised for a missing file and a damaged one alike.
        files = ("preprocessor_config.json", "processor_config.json")
        if any(transformers.utils.has_file(name, file) for file in files):
            raise
        return None, {}


def _current_keys(tensors: State, module: Any) -> State:
    """transformers renames layers between releases, and saves and translates the old names."""
    own = module.state_dict()
    if tensors.keys() <= own.keys():
        return tensors
    with _quiet():
        loaded, report = type(module).from_pretrained(
            None, config=module.config, state_dict=dict(tensors), ignore_mismatched_sizes=True, output_loading_info=True
        )
    unfilled = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    renamed = {key: value for key, value in loaded.state_dict().items() if key not in unfilled}
    # A head of another size is among those that kept their names.
    kept = {key: value for key, value in tensors.items() if key in own}
    return renamed | kept | {key: torch.empty(0) for key in report["unexpected_keys"]}


def _preprocessing(processor: Any) -> Preprocessing:
    def setting(name: str, switch: str | None = None) -> Any:
        return getattr(processor, name, None) if switch is None or getattr(processor, switch, False) else None

    size, crop = dict(setting("size", "do_resize") or {}), dict(setting("crop_size", "do_center_crop") or {})
    edge = size.get("shortest_edge")
    resize = (edge, edge) if edge else (size["height"], size["width"]) if size.get("height") else None
    fraction = setting("crop_pct") or 1.0
    squash = not edge or (fraction != 1 and edge >= _SQUASHED_FROM)
    shrink = 1.0 if edge and squash else fraction
    found = Preprocessing(
        size=(crop["height"], crop["width"]) if crop else resize,
        resize=resize and (int(resize[0] / shrink), int(resize[1] / shrink)),
        mode="squash" if squash else "center",
        interpolation=Image.Resampling(int(setting("resample") or 0)).name.lower(),
        mean=setting("image_mean", "do_normalize") or (0.0,),
        std=setting("image_std", "do_normalize") or (1.0,),
    )
    if edge and size.get("longest_edge") and not crop:
        found = replace(found, size=(edge, size["longest_edge"]), resize=None, mode="within")
    _compare(found, processor)
    return found


def _compare(found: Preprocessing, processor: Any) -> None:
    """Processors are code, and some do more than their settings say: try both on one picture."""
    ramp = Image.linear_gradient("L")
    picture = Image.merge("RGB", (ramp, ramp.rotate(90), Image.radial_gradient("L"))).resize((320, 240))
    theirs = processor(picture, return_tensors="pt")["pixel_values"][0]
    ours = found.normalize(found(picture))
    if theirs.shape != ours.shape or (theirs - ours).abs().mean() > 0.02:
        warnings.warn(
            f"{type(processor).__name__} does more than resize, crop and normalise, so the model gets other input "
            "than it would from it. Check the frozen model's accuracy, and correct it with the preprocessing flags.",
            DriftwiseWarning,
            stacklevel=2,
        )
