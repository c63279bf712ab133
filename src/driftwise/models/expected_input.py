"""Settling a model's preprocessing from what its weights bring and what the user gives."""

import warnings
from collections.abc import Mapping, Set
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from driftwise.data.preprocessing import Preprocessing
from driftwise.data.text import listing
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models.blueprint import Blueprint
from driftwise.models.checkpoints import Checkpoint
from driftwise.models.classifier import Card
from driftwise.models.zoos import timm_preprocessing

Changes = Preprocessing | Mapping[str, Any] | None

_YOLO_SIZE = (640, 640)
# Arguments of timm's and torchvision's training scripts that no tensor shows, and the preprocessing setting for each.
_TRAINING_ARGUMENTS = {
    **dict.fromkeys(("img_size", "input_size", "val_crop_size"), "size"),
    **{"mean": "mean", "std": "std", "crop_pct": "crop_fraction", "gp": "", "model_kwargs": ""},
}


def expected_input(
    module: nn.Module,
    blueprint: Blueprint,
    checkpoint: Checkpoint | None,
    card: Card | None,
    changes: Changes,
) -> Preprocessing:
    """The saved model's preprocessing or else the architecture's, with `changes`."""
    if isinstance(changes, Preprocessing):
        return changes
    given = _given(changes)
    if unknown := given.keys() - (known := asdict(Preprocessing())).keys():
        raise DriftwiseError(f"Preprocessing has no setting '{listing(unknown)}'. Choose from: {listing(known)}.")
    if card is None:
        _check(blueprint, checkpoint, given.keys())
    brought = card.preprocessing if card else blueprint.preprocessing
    if brought is None and hasattr(module, "pretrained_cfg"):
        brought = timm_preprocessing(getattr(module, "pretrained_cfg"))  # noqa: B009
    if brought is None:
        first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
        brought = Preprocessing(channels=first.in_channels if first and first.in_channels in (1, 4) else 3)
    if brought.size and brought.resize and "resize" not in given and given.keys() & {"size", "crop_fraction"}:
        # A resize in pixels would no longer suit the size, so keep its proportion.
        brought = replace(brought, resize=None, crop_fraction=brought.size[0] / brought.resize[0])
    if given.get("mode") == "none":
        if "size" in given:
            raise DriftwiseError("--resize-mode none leaves images at their own size. Leave out --size.")
        given |= {"mode": Preprocessing.mode, "size": None, "resize": None}
    elif brought.mode == "within" and "size" in given:
        given.setdefault("mode", "squash")
    found = replace(brought, **given)
    if getattr(module, "takes_bytes", False) and (any(found.mean) or set(found.std) != {1}):
        raise DriftwiseError("The model takes uint8 pixels, and normalises them itself. Leave out --mean and --std.")
    return found


def note_unknown_normalization(module: nn.Module, blueprint: Blueprint, changes: Changes) -> None:
    is_known = (blueprint.preprocessing and blueprint.knows_normalization) or hasattr(module, "pretrained_cfg")
    if not (is_known or _given(changes).keys() & {"mean", "std"}):
        message = "The model brings no preprocessing, so it gets images in [0, 1]. If it was trained on normalised "
        warnings.warn(message + "ones, give --mean and --std.", DriftwiseWarning, stacklevel=4)


def letterboxed(found: Preprocessing, changes: Changes) -> Preprocessing:
    """As a YOLO is trained, where the user has not said otherwise."""
    if "mode" in (given := _given(changes)):
        return found
    return replace(found, size=found.size or _YOLO_SIZE, mode="letterbox", antialias=given.get("antialias", False))


def whole_image(found: Preprocessing, changes: Changes) -> Preprocessing:
    """For a segmenter or a detector, which must see all that its masks or boxes cover."""
    given = _given(changes)
    if found.keeps_whole_image:
        return found
    if given.get("mode") == "center" or given.get("crop_fraction") not in (None, 1):
        raise DriftwiseError(
            "Cropping would hide a part of each image from a segmenter or a detector. Leave out --crop-fraction, and "
            "choose another --resize-mode: squash, border, within or none."
        )
    return replace(found, mode="squash" if found.mode == "center" else found.mode, crop_fraction=1.0, resize=None)


def _given(changes: Changes) -> dict[str, Any]:
    if isinstance(changes, Preprocessing):
        return asdict(changes)
    return {name: value for name, value in (changes or {}).items() if value is not None}


def _check(blueprint: Blueprint, checkpoint: Checkpoint | None, given: Set[str]) -> None:
    """Say where the architecture's preprocessing may not be the weights'. `given` names what the user has set."""
    if blueprint.preprocessing_fault and not given >= {"size", "mean", "std"}:
        raise DriftwiseError(f"{blueprint.preprocessing_fault}. Save it again, or give --size, --mean and --std.")
    if checkpoint is None:
        return
    recorded = [
        f"{name}={value}"
        for name, setting in _TRAINING_ARGUMENTS.items()
        if (value := checkpoint.arguments.get(name)) and setting not in given and blueprint.preprocessing
        if not _agrees(value, getattr(blueprint.preprocessing, setting, None))
    ]
    if recorded:
        message = (
            f"{checkpoint.path} was trained with {', '.join(recorded)}, which loading does not apply. Give the input's "
            "settings as flags, such as --size, --mean and --std, and the model's in a function: --model net.py:build."
        )
        warnings.warn(message, DriftwiseWarning, stacklevel=5)
    elif blueprint.preprocessing_note and not given & {"size", "mean", "std"}:
        warnings.warn(blueprint.preprocessing_note, DriftwiseWarning, stacklevel=5)


def _agrees(recorded: Any, used: Any) -> bool:
    if isinstance(used, tuple):
        values = recorded if isinstance(recorded, list | tuple) else [recorded]
        return tuple(values * len(used))[-len(used) :] == used
    return bool(recorded == used)
