"""A recipe's optimizer, schedule and augmentation."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn, optim
from torch.optim import lr_scheduler
from torchvision.transforms import v2

from driftwise.data.preprocessing import Preprocessing
from driftwise.models.recipes import Recipe


def make_optimizer(module: nn.Module, recipe: Recipe) -> optim.Optimizer:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    flat = {
        p for layer in module.modules() if isinstance(layer, nn.Linear | nn.BatchNorm1d) for p in layer.parameters()
    }
    body = len(weights) - sum(1 for _ in itertools.takewhile(flat.__contains__, reversed(weights)))
    groups: list[dict[str, Any]] = [
        {"params": weights[:body]},
        {"params": weights[body:], "lr": recipe.lr * recipe.head_lr_factor},
    ]
    shared: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
    if recipe.optimizer == "sgd":
        return optim.SGD(groups, momentum=recipe.momentum, nesterov=recipe.nesterov and recipe.momentum > 0, **shared)
    return (optim.AdamW if recipe.optimizer == "adamw" else optim.Adam)(groups, fused=True, **shared)


def make_schedule(optimizer: optim.Optimizer, recipe: Recipe, steps_per_epoch: int) -> lr_scheduler.LRScheduler:
    """To be stepped after every batch."""
    steps = recipe.epochs * steps_per_epoch
    if recipe.schedule == "one_cycle":
        return lr_scheduler.OneCycleLR(optimizer, [group["lr"] for group in optimizer.param_groups], total_steps=steps)
    factors: dict[str, Callable[[int], float]] = {
        "constant": lambda step: 1.0,
        "exponential": lambda step: recipe.lr_decay ** (step // steps_per_epoch),
        "cosine": lambda step: (1 + math.cos(math.pi * step / steps)) / 2,
    }
    return lr_scheduler.LambdaLR(optimizer, factors[recipe.schedule])


def make_augmentation(recipe: Recipe, preprocessing: Preprocessing) -> tuple[Preprocessing, Callable[[Tensor], Tensor]]:
    """How training images are loaded, and what is then done to each one, in [0, 1]."""
    if recipe.augmentation == "none":
        return preprocessing, nn.Identity()
    steps: list[Callable[..., Any]] = []
    if recipe.augmentation == "color":
        steps += [
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            v2.RandomGrayscale(p=0.2),
            v2.RandomApply([v2.GaussianBlur(5, sigma=(0.1, 2.0))], p=0.5),
        ]
    if recipe.augmentation == "crop":
        size = preprocessing.size
        whole = size and (preprocessing.resize or tuple(int(side / preprocessing.crop_fraction) for side in size))
        if size and whole and whole[0] > size[0] and whole[1] > size[1]:
            preprocessing = replace(preprocessing, size=(whole[0], whole[1]), resize=None, crop_fraction=1.0)
            steps.append(v2.RandomCrop(size))
        else:
            steps.append(_shifted)
    return preprocessing, v2.Compose([*steps, v2.RandomHorizontalFlip()])


def _shifted(image: Tensor) -> Tensor:
    """The random crop for a model that sees its whole image: pad by an eighth first, as is usual for CIFAR."""
    return v2.RandomCrop(image.shape[1:], padding=min(image.shape[1:]) // 8)(image)
