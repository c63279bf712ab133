"""Models by name from timm and torchvision."""

import difflib
from collections.abc import Iterable
from typing import Any

from torch import nn

from driftwise.data.classes import imagenet_classes
from driftwise.data.preprocessing import Preprocessing
from driftwise.errors import DriftwiseError
from driftwise.models.blueprint import Blueprint, fetching

# torchvision sets these only when it loads the weights itself, and they change what the network computes.
_TORCHVISION_OPTIONS: dict[str, dict[str, Any]] = {
    "googlenet": {"transform_input": True, "init_weights": False, "aux_logits": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}


def from_timm(name: str) -> Blueprint:
    import timm

    name = name.removeprefix("timm/")
    if ":" in name:  # timm's own hf-hub: and local-dir:
        with fetching(f"timm:{name}"):
            config = timm.create_model(name).pretrained_cfg
    else:
        tagged = timm.list_pretrained()
        if not timm.is_model(name) or ("." in name and name not in tagged):
            raise _unknown("timm", name, [*timm.list_models(), *tagged], "timm.list_models(pretrained=True)")
        found = timm.get_pretrained_cfg(name)
        config = found.to_dict() if found else {}

    def pretrained() -> nn.Module:
        with fetching(f"timm:{name}"):
            return timm.create_model(name, pretrained=True)

    return Blueprint(
        lambda count: timm.create_model(name, num_classes=count),
        pretrained,
        timm_preprocessing(config),
        _timm_classes(config),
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

    architecture, _, version = name.lower().partition(".")
    if architecture not in (known := models.list_models(models)):
        raise _unknown("torchvision", architecture, known, "torchvision.models.list_models()")
    versions = models.get_model_weights(architecture).__members__
    if (weights := versions.get(version.upper() or "DEFAULT")) is None:
        raise DriftwiseError(f"torchvision's {architecture} has no weights '{version}'. Choose: {', '.join(versions)}.")
    steps = weights.transforms()
    options = _TORCHVISION_OPTIONS.get(architecture, {})
    if architecture.startswith("vit_"):
        options = {"image_size": steps.crop_size[0]}

    def pretrained() -> nn.Module:
        with fetching(f"torchvision:{name}"):
            return models.get_model(architecture, weights=weights)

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
    )


def _unknown(library: str, name: str, known: Iterable[str], listing: str) -> DriftwiseError:
    close = difflib.get_close_matches(name.lower(), list(known))
    guess = f" Did you mean {' or '.join(close)}?" if close else ""
    return DriftwiseError(f"{library} has no classifier '{name}'.{guess} {listing} lists them.")
