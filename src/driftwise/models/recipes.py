"""How source models are trained: the papers' recipes, and a short fine-tuning."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from driftwise.core.settings import Count, NonNegative, Positive, Settings, Share, parse_settings
from driftwise.errors import DriftwiseError


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """The defaults are the recipe `finetune`.

    Attributes:
        head_lr_factor: Multiplies `lr` in the linear layers after the backbone.
        lr_decay: The factor for each epoch of the exponential schedule.
        hold_out: The share of images kept for validation, unless the data has a validation set of its own.
        keep: Which epoch's weights are the result: the last, or the best on validation by loss or by accuracy.
    """

    epochs: Count = 5
    batch_size: Annotated[int, Field(ge=2)] = 64
    optimizer: Literal["sgd", "adam", "adamw"] = "adamw"
    lr: Positive = 1e-3
    head_lr_factor: Positive = 1.0
    momentum: Share = 0.9
    nesterov: bool = False
    weight_decay: NonNegative = 0.01
    schedule: Literal["constant", "one_cycle", "exponential", "cosine"] = "one_cycle"
    lr_decay: Share = 0.85
    label_smoothing: Share = 0.0
    augmentation: Literal["none", "flip", "crop", "color"] = "flip"
    hold_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    keep: Literal["last", "loss", "accuracy"] = "last"


RECIPES: dict[str, dict[str, Any]] = {
    "finetune": {},
    # AR-TTA's models for CLAD-C and SHIFT-C, as in its code.
    "artta": {
        "epochs": 20,
        "optimizer": "sgd",
        "lr": 0.01,
        "weight_decay": 0.0,
        "schedule": "exponential",
        "augmentation": "color",
        "hold_out": 0.1,
        "keep": "loss",
    },
    # Kerssies' code trains on four GPUs, with 128 images on each.
    "core50": {
        "epochs": 35,
        "batch_size": 512,
        "optimizer": "adam",
        "weight_decay": 0.0,
        "schedule": "constant",
        "augmentation": "none",
        "hold_out": 0.1,
        "keep": "accuracy",
    },
    # AdaContrast's source models.
    "domainnet": {
        "epochs": 60,
        "batch_size": 128,
        "optimizer": "sgd",
        "nesterov": True,
        "lr": 2e-4,
        "head_lr_factor": 10.0,
        "weight_decay": 1e-4,
        "schedule": "cosine",
        "label_smoothing": 0.1,
        "augmentation": "crop",
        "hold_out": 0.1,
        "keep": "accuracy",
    },
}


def make_recipe(name: str, /, **settings: Any) -> Recipe:
    """The recipe of that name with some settings changed. They may be given as text."""
    if name.lower() not in RECIPES:
        raise DriftwiseError(f"There is no recipe '{name}'. Choose: {', '.join(RECIPES)}.")
    return parse_settings("recipe", Recipe, {}, RECIPES[name.lower()] | settings)
