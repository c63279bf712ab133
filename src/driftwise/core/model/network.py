"""A working copy of the user's model."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core.model.black_box import NEEDS_LAYERS, BlackBox
from driftwise.core.model.caches import Cache
from driftwise.core.model.cloning import aliases, clone
from driftwise.core.model.layers import is_batch_norm, is_within, select_parameters
from driftwise.core.model.normalization import Call, Mode, Statistics
from driftwise.core.model.weights import is_shareable, lay_out, named_tensors, working_copy
from driftwise.core.state import Stored
from driftwise.errors import DriftwiseError
from driftwise.tasks import SingleLabel, Task
from driftwise.tasks.recognition import Expectation


@dataclass
class Running:
    """How an adapter's networks run. The adapter sets it; methods need not care."""

    autocast: torch.dtype | None = None
    channels_last: bool = False
    features: str | None = None
    task: Task | None = None
    """None until the model's first output has shown it."""
    changes_input: bool = False
    expected: Expectation = field(default_factory=Expectation)
    caches: tuple[Cache, ...] = ()

    @property
    def known_task(self) -> Task:
        """If only an image can show the task, it is taken for single-label until the first."""
        return self.task or (self.expected.kind or SingleLabel)()


def pooled_features(values: Tensor, images: int) -> Tensor:
    """A head's input as (images, width): the mean over its tokens or pixels, and over the frames of a clip."""
    if values.ndim > 2:
        values = values.mean(1) if values.ndim == 3 else values.flatten(2).mean(2)
    rows = values.shape[0]
    return values.unflatten(0, (images, -1)).mean(1) if rows > images and rows % images == 0 else values


class Network(nn.Module):
    """A frozen copy of `model` in eval mode, whose BatchNorm layers normalise as `statistics` says.

    It returns logits that softmax applies to: (B, K), or (B, 2) for a one-logit head, (B, labels, 2) for a multi-label
    head, (B, H, W, K) for a segmenter and (B, boxes, K + 1) for a detector.
    """

    stored = Stored("model", "norms")

    def __init__(self, model: nn.Module, statistics: Callable[[nn.Module, Call], Statistics] | None = None) -> None:
        super().__init__()
        self.model, self._halves = working_copy(model)
        self._shared_paths = {f"model.{name}" for name in self.model.state_dict() if is_shareable(model)}
        self.running = Running()
        self.call = Call()
        self.layers_in_use: set[str] = set()
        """The patched layers that the model has been seen to run."""
        self._written: set[str] = set()
        self._thawed: list[tuple[nn.Module, str]] = []
        self._patched: dict[str, nn.Module] = {}
        self.norms = nn.ModuleList()
        for name, layer in self.model.named_modules():
            if statistics is not None and is_batch_norm(layer) and layer.running_mean is not None:
                self._thaw(layer)
                self.norms.append(statistics(layer, self.call))
                self.patch(name, self.norms[-1].forward)

    def _thaw(self, layer: nn.Module) -> None:
        """Frozen BatchNorm holds its scale and shift as buffers, which could not be trained."""
        for name in ("weight", "bias"):
            if (tensor := layer._buffers.get(name)) is not None:
                setattr(layer, name, nn.Parameter(tensor, requires_grad=False))
                self._thawed.append((layer, name))

    def patch(self, name: str, forward: Callable[..., Tensor]) -> None:
        """Run `forward` in place of the named layer, until export. Use a module's method, so that copies follow."""
        self._patched[name] = layer = self.model.get_submodule(name)
        layer.forward = forward

    @property
    def patched_layers(self) -> list[str]:
        return list(self._patched)

    def require_layers(self) -> None:
        if isinstance(self.model, BlackBox):
            raise DriftwiseError(NEEDS_LAYERS)

    def require_batch_norm(self) -> None:
        self.require_layers()
        if not self.norms:
            raise DriftwiseError(
                "This method adapts the stored statistics of BatchNorm layers, and the model has none. "
                "Use auto, or tent or sar, which also adapt LayerNorm and GroupNorm."
            )

    def trainable(
        self, layers: Sequence[str] = (), affine_only: bool = False, skip: Callable[[str], bool] | None = None
    ) -> list[nn.Parameter]:
        """Unfreeze and return the chosen parameters. `skip` leaves out modules by name, unless `layers` are given."""
        self.require_layers()
        chosen = select_parameters(self.model, layers, affine_only)
        if skip is not None and not layers:
            chosen = {name: value for name, value in chosen.items() if not skip(name.rpartition(".")[0])}
        if not chosen:
            where = f"in {', '.join(layers)}" if layers else "that it would train"
            raise DriftwiseError(
                f"This method trains the scale and shift of normalisation layers, and the model has none {where}. "
                "Name other `layers`, or use a method that needs none, such as auto, cotta or lame."
            )
        self._own(chosen.values())
        for value in chosen.values():
            value.requires_grad_()
        return list(chosen.values())

    def follow(self, student: "Network") -> None:
        """Make room to change, as a teacher does, the parameters that `student` trains."""
        pairs = zip(self.model.parameters(), student.model.parameters(), strict=True)
        self._own([ours for ours, theirs in pairs if theirs.requires_grad])

    def _own(self, parameters: Collection[nn.Parameter]) -> None:
        """Stop sharing these, since they are about to be written to."""
        unshared = {id(parameter): parameter for parameter in parameters}
        self._written |= {name for name, tensor in self.model.named_parameters() if id(tensor) in unshared}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if id(tensor) in unshared and f"model.{name}" in self._shared_paths:
                self._shared_paths.remove(f"model.{name}")
                tensor.data = tensor.data.clone()

    def writes_to(self, part: str) -> bool:
        """Whether the method changes this parameter, or one within this module."""
        return any(not part or is_within(name, [part]) for name in self._written)

    def untrained_twin(self, original: nn.Module) -> "Network":
        """A frozen copy with statistics of its own, over the weights of the model that this was made from."""
        if not is_shareable(original):
            return clone(self).requires_grad_(False)
        twin = clone(self, aliases(tensor for _, tensor in named_tensors(self.model))).requires_grad_(False)
        weights = dict(named_tensors(original))
        for name, tensor in named_tensors(twin.model):
            tensor.data = weights[name].data
        twin._shared_paths = {f"model.{name}" for name in twin.model.state_dict()}
        return twin

    def forward(self, x: Tensor, mode: Mode = "observe", mask: Tensor | None = None, views: int = 1) -> Tensor:
        """The logits for `x`.

        Args:
            x: A batch, as the model takes it.
            mode: What the normalisation layers do. "observe" adapts to this batch. "aside" does too, but keeps it out
                of an export, as suits augmented or replayed images. "recall" uses the statistics kept so far, and
                "stored" those of the original model.
            mask: If given, only the rows where it is true shape the statistics.
            views: The rows are this many batches end to end, each with statistics of its own.
        """
        return self.logits_in(self.output(x, mode, mask, views), x)

    def logits_in(self, output: Any, x: Tensor) -> Tensor:
        return self._task(x, output).logits(output).to(x.dtype)

    def _task(self, x: Tensor, output: Any) -> Task:
        return self.running.task or self.running.expected.task(self.model, x, output)

    def raw_logits(self, x: Tensor, mode: Mode = "observe", mask: Tensor | None = None, views: int = 1) -> Tensor:
        """A classifier's logits as the model gives them."""
        output = self.output(x, mode, mask, views)
        return self._task(x, output).model_logits(output).to(x.dtype)

    def output(self, x: Tensor, mode: Mode = "observe", mask: Tensor | None = None, views: int = 1) -> Any:
        """Whatever the model returns."""
        self.call.mode, self.call.mask, self.call.views, self.call.images = mode, mask, views, x.shape[0]
        running = self.running
        stale = [cache for cache in running.caches if self.writes_to(cache.module)]
        for cache in stale:
            cache.refresh(self.model)
        if running.changes_input:
            x = x.clone()
        if running.channels_last and x.ndim == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        try:
            # Autocast's cache would serve stale weights after an update, and cannot be captured.
            with torch.autocast(x.device.type, running.autocast, running.autocast is not None, cache_enabled=False):
                return self.model(x)
        finally:
            self.call.mask = None
            # What this pass has left may carry its gradient, and could then not be copied.
            for cache in stale:
                cache.refresh(self.model)

    def with_features(self, x: Tensor, mode: Mode = "observe") -> tuple[Tensor, Tensor]:
        """Features (B, D) and logits. Features are the input of the last nn.Linear that runs, or of the named one."""
        seen: list[Tensor] = []

        def note(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            seen[:] = inputs[:1]

        with ExitStack() as hooks:
            for layer in self.feature_layers():
                hooks.enter_context(layer.register_forward_pre_hook(note))
            logits = self(x, mode)
        if not seen:
            raise DriftwiseError("The layer that gives features did not run. Name the head with features='name'.")
        return pooled_features(seen[0].to(x.dtype), len(x)), logits

    def feature_layers(self) -> list[nn.Module]:
        if isinstance(self.model, BlackBox) and self.model.head:
            return [self.model.head]
        self.require_layers()
        name = self.running.features
        modules = dict(self.model.named_modules())
        layers = [layer for key, layer in modules.items() if (key == name if name else isinstance(layer, nn.Linear))]
        if not layers:
            problem = f"no module '{name}'" if name else "no nn.Linear to take features from"
            raise DriftwiseError(
                f"The model has {problem}. Pass features='name' with the name of its head, whose input is then used. "
                f"Its last modules are: {', '.join(list(modules)[1:][-5:])}."
            )
        return layers

    def export(self, statistics_of: "Network | None" = None) -> nn.Module:
        """The model as an ordinary frozen module, with the current weights and the kept statistics."""
        copied = clone(self)
        for norm, kept in zip(copied.norms, (statistics_of or self).norms, strict=True):
            if isinstance(norm, Statistics) and isinstance(kept, Statistics):
                norm.layer.running_mean.copy_(kept.mean)
                norm.layer.running_var.copy_(kept.var)
        for layer in copied._patched.values():
            del layer.forward
        for layer, name in copied._thawed:
            value = layer.get_parameter(name).detach()
            delattr(layer, name)
            layer.register_buffer(name, value)
        for name, tensor in named_tensors(copied.model):
            if name in self._halves:
                tensor.data = tensor.data.to(self._halves[name])
        if self.running.channels_last:
            lay_out([copied.model], torch.contiguous_format)
        copied.model.requires_grad_(False)
        for cache in self.running.caches:
            cache.refresh(copied.model)
        return copied.model
