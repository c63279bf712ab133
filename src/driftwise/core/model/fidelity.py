"""Making sure that the working copy is the user's model, and that changing it changes the answer."""

import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from driftwise.core.execution.context import own_draws
from driftwise.core.model.caches import Cache, kept_tensors
from driftwise.core.model.closures import is_compiled
from driftwise.core.model.network import Network
from driftwise.core.model.weights import named_tensors
from driftwise.core.state.storage import weights_by_digest
from driftwise.errors import DriftwiseError
from driftwise.tasks import nested


class UsersModel:
    """The model that an adapter was made from. It is not kept alive, copied or pickled with the adapter."""

    def __init__(self, model: nn.Module | None = None, digests: Collection[str] = ()) -> None:
        """`digests` are those of its weights, if the copy is meant to give the same output as it does."""
        self.get: Callable[[], nn.Module | None] = (lambda: None) if model is None else weakref.ref(model)
        self.digests = digests

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return UsersModel, ()


class _Reads(TorchFunctionMode):
    """Notes which tensors go into a computation, and stops before one of the `forbidden` does."""

    def __init__(self, forbidden: Mapping[int, str]) -> None:
        super().__init__()
        self.forbidden = forbidden
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Looking up a tensor's type or device is no use of its values, but `.data` or `.T` is.
        if func.__name__ == "__get__" and not isinstance(value := func(*args), Tensor):
            return value
        ids = [id(tensor) for tensor in nested.tensors([args, kwargs])]
        if name := next(filter(None, map(self.forbidden.get, ids)), None):
            raise DriftwiseError(
                f"A copy of the model still uses the original's '{name}', so adapting it would have no effect. "
                "Something in its forward pass reaches the original through a global variable or another object. "
                "Make it use `self`, or pass the model without that wrapper."
            )
        self.ids.update(ids)
        return func(*args, **(kwargs or {}))


def watched_pass(network: Network, users: UsersModel, x: Tensor) -> Any:
    """The copy's output with its stored statistics. Raises if it runs on the original's weights."""
    model = users.get()
    forbidden = {} if model is None else {id(tensor): name for name, tensor in named_tensors(model)}
    with _Reads(forbidden):
        return network.output(x, "stored")


def expect_same_output(network: Network, users: UsersModel, x: Tensor) -> None:
    """Compare the copy with the user's model, where running that one is harmless and must give the same."""
    model = users.get()
    if model is None or not users.digests or not _runs_plainly(model, x):
        return
    network.call.mode = "stored"
    before = [buffer.clone() for buffer in network.model.buffers()]
    ours = _run(network.model, x)
    if not all(map(torch.equal, before, network.model.buffers())):
        return  # running it changes it
    # The user may have gone on training their model since the adapter was made.
    if not _close(ours, theirs := _run(model, x)) and weights_by_digest(model).keys() == users.digests:
        repeatable = _close(theirs, _run(model, x))
        if repeatable:
            raise DriftwiseError(
                "A copy of the model gives another output than the model does, so it would not be your model that is "
                "adapted. Check what copy.deepcopy(model) loses: a __deepcopy__ or __getstate__ of its own, a replaced "
                "forward on a normalisation layer, or a cache from older weights."
            )


def _runs_plainly(model: nn.Module, x: Tensor) -> bool:
    compiled = (
        "_orig_mod" in part._modules or part._compiled_call_impl or is_compiled(vars(part).get("forward"))
        for part in model.modules()
    )
    weights = [weight for _, weight in named_tensors(model) if weight.is_floating_point()]
    same_place = all((weight.device, weight.dtype) == (x.device, x.dtype) for weight in weights)
    return same_place and not any(compiled) and not any(part.training for part in model.modules())


def _run(model: nn.Module, x: Tensor) -> list[Tensor]:
    with own_draws(0):
        return [tensor.cpu().double() for tensor in nested.tensors(model(x.clone()))]


def _close(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    if [a.shape for a in ours] != [b.shape for b in theirs]:
        return False
    pairs = [(a.nan_to_num(), b.nan_to_num()) for a, b in zip(ours, theirs, strict=True) if a.numel()]
    return all((a - b).abs().max() <= 1e-3 * b.abs().max() + 1e-6 for a, b in pairs)


def find_caches(network: Network, x: Tensor) -> tuple[Cache, ...]:
    """The kept tensors that the model reads in place of weights, and can make again. The model has run before."""
    model = network.model
    if not (candidates := kept_tensors(model)):
        return ()
    with _Reads({}) as reads:
        network.output(x, "stored")
    expected = _run(model, x)
    caches, outcomes = [], {}
    for cache in candidates:
        module = model.get_submodule(cache.module)
        unread = {name: p for name, p in module.named_parameters(cache.module) if id(p) not in reads.ids}
        read = [tensor for tensor in cache.tensors(model) if id(tensor) in reads.ids]
        if not (unread and read):
            continue
        if (kind := (type(module), cache.attribute)) not in outcomes:
            ways = (cache, replace(cache, filled_by_eval=True))
            outcomes[kind] = next((way for way in ways if _comes_back(way, model, x, expected)), None)
        if (way := outcomes[kind]) is not None:
            caches.append(replace(way, module=cache.module))
            continue
        for name, weight in unread.items():
            if network.writes_to(name) and any(weight.numel() == tensor.numel() > 1 for tensor in read):
                raise DriftwiseError(
                    f"The model reads its attribute '{cache.attribute}' and never the weight '{name}', so training "
                    "that would have no effect. Compute the attribute in forward, or leave the weight out with layers=."
                )
    return tuple(caches)


def _comes_back(cache: Cache, model: nn.Module, x: Tensor, expected: list[Tensor]) -> bool:
    attributes = vars(model.get_submodule(cache.module))
    old = attributes[cache.attribute]
    try:
        cache.refresh(model)
        same = _close(_run(model, x), expected)
        return same and bool(cache.tensors(model)) and attributes[cache.attribute] is not old
    except (TypeError, AttributeError, LookupError, RuntimeError, ValueError, AssertionError):
        return False
    finally:
        attributes[cache.attribute] = old
