"""Models by name from timm and torchvision."""

import difflib
import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from driftwise.core.model.layers import is_batch_norm
from driftwise.data.classes import imagenet_classes
from driftwise.data.preprocessing import MAX_SIZE, Preprocessing
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models.blueprint import Blueprint, fetching

# torchvision builds these otherwise when it loads the published weights: they rescale their input themselves.
_INCEPTIONS: dict[str, dict[str, Any]] = {
    "googlenet": {"transform_input": True, "init_weights": False, "aux_logits": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}
_INPUT_CHOICES = {"transform_input=true": True, "transform_input=false": False}


def from_timm(name: str) -> Blueprint:
    import timm

    name, folder_config, note = name.removeprefix("timm/"), None, None
    if ":" in name:  # timm's own hf-hub: and local-dir:
        with fetching(f"timm:{name}"):
            config = timm.create_model(name).pretrained_cfg
            if name.startswith("local-dir:"):
                folder_config = json.loads(Path(name.partition(":")[2], "config.json").read_bytes())
    else:
        tagged = timm.list_pretrained()
        # An old name stands for a current one with a tag, and has no configuration of its own.
        current = timm.models.get_deprecated_models().get(name, name)
        if not (current and timm.is_model(name)) or ("." in name and name not in tagged):
            raise _unknown("timm", name, [*timm.list_models(), *tagged], "timm.list_models(pretrained=True)")
        name = current
        config = found.to_dict() if (found := timm.get_pretrained_cfg(name)) else {}
        versions = {each: timm.get_pretrained_cfg(each).to_dict() for each in tagged if each.startswith(f"{name}.")}
        inputs = {each: (cfg["input_size"], cfg["mean"], cfg["std"]) for each, cfg in versions.items()}
        note = _several_inputs("timm", inputs)
    classes = _timm_classes(config)

    def pretrained() -> nn.Module:
        with fetching(f"timm:{name}"):
            module = timm.create_model(name, pretrained=True)
        if classes is None and "clip" in name.lower() and config.get("num_classes") and "_ft_" not in name:
            message = f"timm:{name} seems to be a CLIP image encoder, whose outputs are an embedding, not class scores."
            warnings.warn(f"{message} Train a head for it before you use it.", DriftwiseWarning, stacklevel=2)
        return module

    return Blueprint(
        lambda count: timm.create_model(name, num_classes=count),
        pretrained,
        timm_preprocessing(config),
        classes,
        headless=config.get("num_classes") == 0,
        config=folder_config,
        preprocessing_note=note,
    )


def _several_inputs(library: str, inputs: Mapping[str, object]) -> str | None:
    """`inputs` has the size and normalisation of each of an architecture's published weights, the default first."""
    default = next(iter(inputs), "")
    other = next((name for name in inputs if inputs[name] != inputs[default]), None)
    return other and (
        f"The weights do not say how their images were prepared, so the preprocessing of {library}:{default} is used. "
        f"Others differ, such as {library}:{other}. Name the one that you started from, or give --size, --mean and "
        "--std."
    )


def timm_preprocessing(config: dict[str, Any]) -> Preprocessing:
    from timm.data import resolve_model_data_config

    # timm asks for a model, arguments or a configuration, and an architecture without weights has none of them.
    return Preprocessing.from_timm(resolve_model_data_config(None, {"in_chans": None}, config))


def _timm_classes(config: dict[str, Any]) -> tuple[str, ...] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if isinstance(names := config.get("label_names"), list):
        return tuple(map(str, names))
    subset = infer_imagenet_subset(config)
    return tuple(ImageNetInfo(subset).label_descriptions()) if subset else None


def from_torchvision(name: str) -> Blueprint:
    from torchvision import models

    name, _, choice = name.lower().replace(" ", "").partition(",")
    architecture, _, version = name.partition(".")
    dense = [*models.list_models(models.segmentation), *models.list_models(models.detection)]
    if architecture not in (known := [*models.list_models(models), *dense]):
        raise _unknown("torchvision", architecture, known, "torchvision.models.list_models()")
    versions = models.get_model_weights(architecture).__members__
    if (weights := versions.get(version.upper() or "DEFAULT")) is None:
        raise DriftwiseError(f"torchvision's {architecture} has no weights '{version}'. Choose: {', '.join(versions)}.")
    steps = weights.transforms()
    options, assumption = dict(_INCEPTIONS.get(architecture, {})), None
    if choice and not (options and choice in _INPUT_CHOICES):
        raise DriftwiseError(
            f"torchvision:{name} has no option '{choice}'. The only option is transform_input=true or false, for "
            f"{' and '.join(_INCEPTIONS)}. For other arguments, build the model yourself: --model net.py:build."
        )
    if architecture in dense:
        return _dense_blueprint(architecture, weights)
    if choice:
        options["transform_input"] = _INPUT_CHOICES[choice]
    elif options:
        assumption = (
            "A state dict does not record transform_input, so True is assumed, as after fine-tuning torchvision's "
            f"weights. For a model trained from scratch, write --model torchvision:{name},transform_input=false."
        )
    if architecture.startswith("vit_"):
        options = {"image_size": steps.crop_size[0]}

    def pretrained() -> nn.Module:
        with fetching(f"torchvision:{name}"):
            chosen = {"transform_input": options["transform_input"]} if choice else {}
            return models.get_model(architecture, weights=weights, **chosen)

    inputs = {f"{architecture}.{each.name}": each.transforms() for each in (weights, *versions.values()) if not version}
    note = _several_inputs("torchvision", {key: (each.crop_size, each.mean, each.std) for key, each in inputs.items()})

    return Blueprint(
        lambda count: models.get_model(architecture, num_classes=count or 1000, **options),
        pretrained,
        Preprocessing(
            size=steps.crop_size,
            resize=steps.resize_size,
            interpolation=steps.interpolation.value,
            mean=steps.mean,
            std=steps.std,
        ),
        tuple(imagenet_classes().values()),
        auxiliary=("aux1", "aux2", "AuxLogits") if architecture in _INCEPTIONS else (),
        assumption=assumption,
        preprocessing_note=note,
    )


def _dense_blueprint(architecture: str, weights: Any) -> Blueprint:
    from torchvision import models

    steps, classes = weights.transforms(), tuple(weights.meta["categories"])
    # A detector resizes and normalises by itself.
    preprocessing = Preprocessing()
    if hasattr(steps, "mean"):
        preprocessing = Preprocessing((steps.resize_size[0], MAX_SIZE), mode="within", mean=steps.mean, std=steps.std)
    options = {"aux_loss": True} if architecture.startswith(("fcn_", "deeplabv3_")) else {}

    def pretrained() -> nn.Module:
        with fetching(f"torchvision:{architecture}"):
            return models.get_model(architecture, weights=weights)

    def build(count: int | None) -> nn.Module:
        module = models.get_model(architecture, weights_backbone=None, num_classes=count or len(classes), **options)
        # torchvision does so too when it loads these weights, and a state dict does not record it.
        if architecture.endswith("_resnet50_fpn") and weights.name == "COCO_V1" and not architecture.startswith("fcos"):
            for layer in filter(is_batch_norm, module.modules()):
                vars(layer)["eps"] = 0.0
        return module

    return Blueprint(
        build,
        pretrained,
        preprocessing,
        classes,
        auxiliary=("aux_classifier",) if options else (),
    )


def _unknown(library: str, name: str, known: Iterable[str], listing: str) -> DriftwiseError:
    close = difflib.get_close_matches(name.lower(), list(known))
    guess = f" Did you mean {' or '.join(close)}?" if close else ""
    return DriftwiseError(f"{library} has no classifier '{name}'.{guess} {listing} lists them.")
