"""Letting a convolution do the work of the BatchNorm after it, for as long as the correction stays the same."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from driftwise.methods.auto.aligned_layers import AlignedBatchNorm, Pass

# The scaled kernels are a second copy of weights, so they get only 4 MB.
_MOST_WEIGHTS = 2**20


class Pair(NamedTuple):
    convolution: nn.Conv2d
    norm: AlignedBatchNorm


class Fusion:
    """Keeps the scaled kernels for the latest statistics. They follow from those, and so are no part of the state."""

    def __init__(self, pairs: list[Pair], shared: Pass, widths: list[int]) -> None:
        self.pairs, self._shared, self._widths = pairs, shared, widths
        self._statistics: tuple[Tensor, ...] = ()
        self._parameters: list[dict[str, Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_statistics": (), "_parameters": []}

    @contextmanager
    def using(self, mean: Tensor, var: Tensor) -> Iterator[None]:
        """Within the block, each pair's convolution also normalises. The statistics are of all layers, end to end."""
        if not (self._statistics and all(map(torch.equal, self._statistics, (mean, var)))):
            means, variances = mean.split(self._widths), var.split(self._widths)
            self._parameters = [_fused(pair, means[pair.norm.index], variances[pair.norm.index]) for pair in self.pairs]
            self._statistics = mean, var
        own = [dict(pair.convolution._parameters) for pair in self.pairs]
        try:
            self._put(self._parameters)
            self._shared.fused = {pair.norm.index for pair in self.pairs}
            yield
        finally:
            self._put(own)
            self._shared.fused = set()

    def _put(self, parameters: list[dict[str, Any]]) -> None:
        for pair, each in zip(self.pairs, parameters, strict=True):
            pair.convolution._parameters.update(each)


def _fused(pair: Pair, mean: Tensor, var: Tensor) -> dict[str, Tensor]:
    (convolution, norm), layer = pair, pair.norm.layer
    scale = (var + norm.eps).rsqrt() * layer.weight
    if convolution.bias is not None:
        mean = mean - convolution.bias
    # In the input's layout, to which the kernel would otherwise be converted in every pass.
    kernel = torch.empty_like(convolution.weight, memory_format=torch.channels_last)
    torch.mul(convolution.weight, scale.view(-1, 1, 1, 1), out=kernel)
    return {"weight": kernel, "bias": torch.addcmul(layer.bias, mean, scale, value=-1)}


@torch.no_grad()
def find_pairs(model: nn.Module, norms: Iterable[AlignedBatchNorm], run: Callable[[], Any]) -> list[Pair]:
    """The plain convolutions that `run` calls once, and whose output goes to one of the `norms` and nowhere else.

    If there is no room for all, those with the most output for their size come first.
    """
    plain = (layer for layer in model.modules() if type(layer) is nn.Conv2d and "weight" in layer._parameters)
    convolutions = {id(layer.weight): layer for layer in plain}
    with _Reads() as reads:
        run()
    worth: dict[Pair, float] = {}
    for norm in norms:
        layer = norm.layer
        output = reads.normalised.get(id(layer.running_mean))
        if output is None or layer.weight is None or layer.bias is None:
            continue
        kernel = reads.kernels[id(output)]
        if id(kernel) in convolutions and all(reads.counts[id(each)] == 1 for each in (output, kernel, layer.weight)):
            worth[Pair(convolutions[id(kernel)], norm)] = output.numel() / kernel.numel()
    pairs, room = [], _MOST_WEIGHTS
    for pair in sorted(worth, key=worth.__getitem__, reverse=True):
        if pair.convolution.weight.numel() <= room:
            pairs.append(pair)
            room -= pair.convolution.weight.numel()
    return pairs


class _Reads(TorchFunctionMode):
    """Notes, by their ids, how often tensors are read, and which outputs of kernels go to which running means."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[int] = Counter()
        self.normalised: dict[int, Tensor] = {}
        self.kernels: dict[int, Tensor] = {}
        # Held, so that their ids go to no other tensor.
        self._outputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, int | torch.Size):
            self.counts.update(id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if func is F.conv2d and len(args) > 1:
            self.kernels[id(result)], self.counts[id(result)] = args[1], 0
            self._outputs.append(result)
        elif func is F.batch_norm and id(args[0]) in self.kernels:
            self.normalised[id(args[1])] = args[0]
        return result
