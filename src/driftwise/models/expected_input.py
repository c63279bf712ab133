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
    changes: Preprocessing | Mapping[str, Any] | None,
    quiet: bool,
) -> Preprocessing:
    """The saved model's preprocessing or else the architecture's, with `changes`. Unless `quiet`, none gets a note."""
    if isinstance(changes, Preprocessing):
        return changes
    given = {name: value for name, value in (changes or {}).items() if value is not None}
    if unknown := given.keys() - (known := asdict(Preprocessing())).keys():
        raise DriftwiseError(f"Preprocessing has no setting '{listing(unknown)}'. Choose from: {listing(known)}.")
    if card is None:
        _check(blueprint, checkpoint, given.keys())
    brought = card.preprocessing if card else blueprint.preprocessing
    if brought is None and hasattr(module, "pretrained_cfg"):
        brought = timm_preprocessing(getattr(module, "pretrained_cfg"))  # noqa: B009
    if brought is None:
        if not quiet and not given.keys() & {"mean", "std"}:
            message = "The model brings no preprocessing, so it gets images in [0, 1]. If it was trained on normalised "
            warnings.warn(message + "ones, give --mean and --std.", DriftwiseWarning, stacklevel=4)
        first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
        brought = Preprocessing(channels=1 if first is not None and first.in_channels == 1 else 3)
    if brought.size and brought.resize and "resize" not in given and given.keys() & {"size", "crop_fraction"}:
        # A resize in pixels would no longer suit the size, so keep its proportion.
        brought = replace(brought, resize=None, crop_fraction=brought.size[0] / brought.resize[0])
    if given.get("mode") == "none":
        if "size" in given:
            raise DriftwiseError("--resize-mode none leaves images at their own size. Leave out --size.")
        given |= {"mode": Preprocessing.mode, "size": None, "resize": None}
    elif brought.mode == "within" and "size" in given:
        given.setdefault("mode", "squash")
    return replace(brought, **given)


def whole_image(found: Preprocessing, changes: Preprocessing | Mapping[str, Any] | None) -> Preprocessing:
    """For a segmenter or a detector, which must see all that its masks or boxes cover."""
    given = asdict(changes) if isinstance(changes, Preprocessing) else changes or {}
    if found.keeps_whole_image:
        return found
    if given.get("mode") == "center" or given.get("crop_fraction") not in (None, 1):
        raise DriftwiseError(
            "Cropping would hide a part of each image from a segmenter or a detector. Leave out --crop-fraction, and "
            "choose another --resize-mode: squash, border, within or none."
        )
    return replace(found, mode="squash" if found.mode == "center" else found.mode, crop_fraction=1.0, resize=None)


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
