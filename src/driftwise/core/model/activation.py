"""Recognising a model that returns probabilities, and not logits."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from driftwise.core.model.black_box import BlackBox
from driftwise.core.model.network import Network
from driftwise.errors import DriftwiseWarning
from driftwise.tasks import Detection, MultiLabel, Task
from driftwise.tasks.task import Activation


def with_activation(task: Task, network: Network, x: Tensor, output: Any) -> Task:
    """`task`, knowing of the model's final sigmoid or softmax if it has one. `output` is the model's for `x`."""
    if isinstance(task, Detection) or (activation := _activation(task, network, x, task.scores(output))) is None:
        return task
    message = (
        "The model returns probabilities. The adapter works on their logits, and returns probabilities too. Those "
        f"near 0 or 1 are rounded, so if you can, leave out the final {activation}."
    )
    if activation == "sigmoid" and task.scores(output).shape[1:].numel() > 1 and not task.dense:
        message += "" if isinstance(task, MultiLabel) else " If an image can have several classes, set multilabel."
    if activation == "sigmoid" and task.dense and task.scores(output).shape[-1] > 1:
        message += " In a mask, a pixel in which no class passes 50% gets no class, which is written as 255."
    warnings.warn(message, DriftwiseWarning, stacklevel=2)
    return replace(task, activation=activation)


def _activation(task: Task, network: Network, x: Tensor, scores: Tensor) -> Activation | None:
    """Logits can lie between 0 and 1 by chance. Probabilities stay there when the layers give extreme values."""
    if not _within_unit(scores):
        return None
    forced = [task.scores(_forced_output(network, x, sign)) for sign in (1, -1)]
    if not all(map(_within_unit, forced)):
        return None
    sums = torch.stack([each.float().sum(-1) for each in (scores, *forced)])
    if scores.shape[-1] > 1 and (sums - 1).abs().max() < 0.02:
        return "sigmoid" if isinstance(task, MultiLabel) else "softmax"
    return None if torch.equal(*forced) else "sigmoid"


def _within_unit(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1 + 1e-5)).all())


def _forced_output(network: Network, x: Tensor, sign: int) -> Any:
    if isinstance(network.model, BlackBox):
        return network.output(_extreme(sign, network, (), x), "stored")
    with ExitStack() as hooks:
        for layer in network.model.modules():
            if isinstance(layer, nn.Linear | _ConvNd):
                hooks.enter_context(layer.register_forward_hook(partial(_extreme, sign)))
        return network.output(x, "stored")


def _extreme(sign: int, layer: nn.Module, inputs: Any, output: Any) -> Any:
    if not isinstance(output, Tensor):
        return output
    # Uneven, so that a normalisation layer after this one has something to keep.
    wave = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
    return (sign * (60 + 30 * wave)).to(output.dtype)
