"""Fitting a checkpoint's tensors to a model: choosing among them, renaming them, and loading them."""

import re
import shlex
import warnings
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from driftwise.core.state import State
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models.checkpoints import Checkpoint

T = TypeVar("T")
# What DataParallel and torch.compile add to keys, at any depth.
_WRAPPER_MODULES = ("module", "_orig_mod")
_USUAL_PREFIXES = ("", "model.")
# Counters of BatchNorm, of torch's AveragedModel and of the profiler thop. No prediction depends on them.
_COUNTERS = ("num_batches_tracked", "n_averaged", "total_ops", "total_params")
# torchvision's published DenseNets have "norm.1" where its code has "norm1".
_OLD_DENSE_LAYER = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12])\.")


def match_keys(checkpoint: Checkpoint, model: nn.Module) -> tuple[State, dict[str, int]]:
    """The model's tensors in a checkpoint, and its layers' versions, under the model's own names."""
    keys = model.state_dict().keys()
    tensors, versions = _under(checkpoint.entry, checkpoint.tensors), _under(checkpoint.entry, checkpoint.versions)
    own, prefix = {_bare(key): key for key in keys}, ""
    direct = {key: value for key, value in tensors.items() if checkpoint.entry + key not in checkpoint.nested}
    if _prefixes(map(_bare, direct), own):  # The model is not spread over several dicts, so these hold other things.
        tensors = direct
    if not tensors.keys() <= keys:
        bare = {_bare(key): value for key, value in tensors.items()}
        prefix = _best_prefix(bare, own, checkpoint)
        if outside := [key for key in filter(_matters, bare) if not key.startswith(prefix)]:
            _note(f"{checkpoint.path}: using the weights under '{prefix}', and leaving out {_some(outside)}.")
        tensors = {own.get(key, key): value for key, value in _under(prefix, bare).items()}
        versions = _under(prefix, {_bare(key): value for key, value in versions.items()})
    if not checkpoint.chosen:
        _note_other_weights(checkpoint, own, prefix)
    return tensors, versions


def _under(prefix: str, named: Mapping[str, T]) -> dict[str, T]:
    return {key.removeprefix(prefix): value for key, value in named.items() if key.startswith(prefix)}


def _bare(key: str) -> str:
    return _OLD_DENSE_LAYER.sub(r"\1\2.", ".".join(part for part in key.split(".") if part not in _WRAPPER_MODULES))


def _prefixes(keys: Iterable[str], wanted: Collection[str]) -> Counter[str]:
    """Each prefix under which `keys` hold most of the `wanted` names, and how many."""
    starts = ((key, start) for key in keys for start in range(len(key)) if start == 0 or key[start - 1] == ".")
    matches = Counter(key[:start] for key, start in starts if key[start:] in wanted)
    # A few common names match by chance, deep inside an unrelated network.
    needed = sum(map(_matters, wanted)) / 2
    return Counter({prefix: count for prefix, count in matches.items() if count >= needed})


def _best_prefix(keys: Collection[str], wanted: Collection[str], checkpoint: Checkpoint) -> str:
    matches = _prefixes(filter(_matters, keys), wanted)
    best = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    usual = [prefix for prefix in _USUAL_PREFIXES if prefix in best]
    if len(best) > 1 and not usual:
        raise DriftwiseError(
            f"{checkpoint.path} holds several models, under {_some(best)} Choose one, as in "
            f"{_choosing(checkpoint, best[0], checkpoint.entry)}"
        )
    return (usual or best or [""])[0]


def _note_other_weights(checkpoint: Checkpoint, wanted: Collection[str], prefix: str) -> None:
    """Training often saves the last weights and their moving average, and only the user knows which is better."""
    used = _bare(checkpoint.entry) + prefix
    if others := [each for each in _prefixes(map(_bare, checkpoint.tensors), wanted) if each != used]:
        _note(
            f"{checkpoint.path} holds more than one set of weights. Using '{used[:-1] or 'the top level'}', not "
            f"{_some([repr(each[:-1] or 'the top level') for each in others])}. "
            f"To choose, write {_choosing(checkpoint, others[0])}"
        )
    elif checkpoint.unread_averages:
        _note(
            f"{checkpoint.path} has the entry '{checkpoint.unread_averages[0]}', which is not a state dict and is not "
            "used. If it holds averaged weights that you want, copy them into the model and save its state_dict()."
        )


def _choosing(checkpoint: Checkpoint, prefix: str, entry: str = "") -> str:
    """The flag that picks the weights under a bare prefix. The file's own names may have wrappers within it."""
    bare = _bare(entry) + prefix
    parts = next(key for key in checkpoint.tensors if key.startswith(entry) and _bare(key).startswith(bare)).split(".")
    name = next(name for end in range(len(parts)) if _bare((name := ".".join(parts[:end])) + ".") == bare or not bare)
    return shlex.join(["--weights", f"{checkpoint.path}:{name}"])


def _note(message: str) -> None:
    warnings.warn(message, DriftwiseWarning, stacklevel=3)


def saved_class_counts(tensors: Mapping[str, Tensor], model: nn.Module, built_for: int) -> list[int]:
    """The numbers of classes that a checkpoint may have, if it differs from the model in the head's size alone."""
    pairs = _reshaped(tensors, model).values()
    if not pairs or not all(saved and saved[1:] == own[1:] for saved, own in pairs):
        return []
    saved, own = min((saved[0], own[0]) for saved, own in pairs)
    # A detector's head has several outputs for each class, or one more than it has classes.
    counts = [saved * built_for // own if built_for and own % built_for == 0 else 0]
    counts += [saved, saved - 1] if len({saved[0] for saved, _ in pairs}) == 1 else []
    return [count for count in dict.fromkeys(counts) if count > 0]


def load_some(model: nn.Module, tensors: Mapping[str, Tensor], versions: Mapping[str, int] | None = None) -> Any:
    """`load_state_dict(strict=False)` with the layers' versions, by which some layers convert old weights.

    Where `versions` has none, a layer is taken for its first version if it is given tensors that it no longer has.
    """
    own = model.state_dict()
    state, metadata = OrderedDict(tensors), getattr(own, "_metadata", {})
    unknown = [key for key in filter(_matters, tensors) if key not in own]
    for name, record in metadata.items():
        start = f"{name}." if name else ""
        guess = 1 if any(key.startswith(start) for key in unknown) else record.get("version")
        record["version"] = (versions or {}).get(_bare(start), guess)
    vars(state)["_metadata"] = metadata
    return model.load_state_dict(state, strict=False)


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], versions: Mapping[str, int], misfit: str) -> None:
    """Load every weight, or raise an error that begins with `misfit` and says what differs."""
    reshaped = {}
    try:
        try:
            result = load_some(model, tensors, versions)
        except RuntimeError:
            # Not before trying, since a layer may reshape itself for weights of an earlier version.
            reshaped = _reshaped(tensors, model)
            result = load_some(model, {key: tensors[key] for key in tensors if key not in reshaped}, versions)
    except (RuntimeError, ValueError) as error:
        raise DriftwiseError(f"{misfit}: {error}") from error
    # safetensors stores a tied weight under one of its names only.
    own = _sized(model)
    filled = {own[key].data_ptr() for key in tensors if key in own}
    present = {key for key, value in own.items() if key in reshaped or value.data_ptr() in filled}
    missing = [key for key in result.missing_keys if key not in present and not key.endswith("_extra_state")]
    faults = {
        "of another shape": [f"{key} (file {saved}, model {built})" for key, (saved, built) in reshaped.items()],
        "missing from the file": list(filter(_matters, missing)),
        "not in the model": list(filter(_matters, result.unexpected_keys)),
    }
    if found := [f"{len(keys)} {fault}: {_some(keys)}" for fault, keys in faults.items() if keys]:
        raise DriftwiseError(
            f"{misfit}. Tensors: {'; '.join(found)}. Name the architecture that these weights were trained with. If "
            "you changed its layers or arguments, build it in a function of your own: --model net.py:build."
        )


def _reshaped(tensors: Mapping[str, Tensor], model: nn.Module) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    """The shape in the file and in the model, of each tensor for which they differ."""
    return {
        key: (tuple(tensors[key].shape), tuple(own.shape))
        for key, own in _sized(model).items()
        if key in tensors and tensors[key].shape != own.shape and _matters(key)
    }


def _sized(model: nn.Module) -> dict[str, Tensor]:
    """The model's tensors, but for those of lazy layers, which take their shape from the file."""
    state = model.state_dict().items()
    return {key: value for key, value in state if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)}


def _matters(key: str) -> bool:
    return not key.endswith(_COUNTERS)


def _some(names: list[Any]) -> str:
    return ", ".join(map(str, names[:3])) + (", …" if len(names) > 3 else "")
