"""Reading an image's features in the same forward pass as its logits."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core.model.black_box import BlackBox
from driftwise.core.model.network import Network, pooled_features
from driftwise.core.model.normalization import Mode
from driftwise.core.model.probing import Shapes
from driftwise.tasks.classification import ZeroShot


@torch.no_grad()
def find_head(network: Network, shapes: Shapes) -> str | None:
    """The name of the layer whose input serves as features: the one in `features=`, or the linear layer that gives
    the logits. None if there is no such layer."""
    task = network.running.task
    if task is None or task.dense:
        return None
    if isinstance(network.model, BlackBox):
        return "head" if network.model.head else None
    if network.running.features:
        return network.running.features
    names = {layer: name for name, layer in network.model.named_modules() if isinstance(layer, nn.Linear)}
    ran: list[tuple[Any, int]] = []
    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(lambda part, _, output: ran.append((part, len(output)))))
        network.output(shapes.zeros(2, *shapes.input) + 0.5, "stored")
    if not ran or ran[-1][1] % 2:
        return None
    last = ran[-1][0]
    return names[last] if last.out_features == shapes.outputs or isinstance(task, ZeroShot) else None


def logits_and_features(network: Network, head: str | None, x: Tensor, mode: Mode = "observe") -> tuple[Tensor, Tensor]:
    return output_and_features(network, head, x, mode)[1:]


def output_and_features(network: Network, head: str | None, x: Tensor, mode: Mode) -> tuple[Any, Tensor, Tensor]:
    """The output, its logits and the features. Without a head, a classifier's logits stand for those."""
    if head is None:
        logits = network.logits_in(output := network.output(x, mode), x)
        return output, logits, logits.clone() if logits.ndim == 2 else x.new_zeros(x.shape[0], 0)
    seen: list[Tensor] = []
    with network.model.get_submodule(head).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        output = network.output(x, mode)
    return output, network.logits_in(output, x), pooled_features(seen[-1].to(x.dtype), x.shape[0])
