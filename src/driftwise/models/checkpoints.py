"""Reading weight files as people have them, and fitting their keys to a model."""

import argparse
import pickle
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from driftwise.errors import DriftwiseError, DriftwiseWarning

# Where training scripts keep the weights, beside their optimizer and epoch.
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights", "module")
# What DataParallel and torch.compile add to keys, at any depth.
_WRAPPER_MODULES = ("module", "_orig_mod")
_USUAL_PREFIXES = ("", "model.")


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of a safetensors file or a state dict, and the file's metadata. No code in the file is run."""
    if not path.is_file():
        raise DriftwiseError(f"There is no weights file {path}. Give a .safetensors file or a saved state dict.")
    if path.suffix.lower() != ".safetensors":
        return _unwrap(_read_torch_file(path), path), {}
    try:
        with safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise DriftwiseError(f"{path} is not a whole safetensors file ({error}). Copy or save it again.") from error


def _read_torch_file(path: Path) -> Any:
    # Inert values that scripts save beside the weights: their arguments, and a best score as a NumPy number.
    scalar = np.float64().__reduce__()[0]
    inert: list[Any] = [argparse.Namespace, np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType]
    inert += [np.dtypes.Int64DType, *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core"))]
    try:
        with torch.serialization.safe_globals(inert):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DriftwiseError(
            f"{path} is not a plain state dict. Pickled objects, such as a whole model, are never loaded, since they "
            "can run code. Save the weights alone: torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # A damaged file raises whatever the byte at hand leads to.
        raise DriftwiseError(
            f"{path} cannot be read as a state dict: it is damaged, or of another format. "
            "Give a .safetensors file, or one written by torch.save(model.state_dict(), path)."
        ) from error


def _unwrap(content: Any, path: Path) -> dict[str, Tensor]:
    if isinstance(content, Mapping):
        for key in _WRAPPER_KEYS:
            if isinstance(content.get(key), Mapping):
                return _unwrap(content[key], path)
        if tensors := {str(key): value for key, value in content.items() if isinstance(value, Tensor)}:
            return tensors
    found = f"the entries {_some(list(content))}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    raise DriftwiseError(f"{path} holds {found}, but no weights. Save them alone, or under 'state_dict'.")


def match_keys(tensors: Mapping[str, Tensor], model: nn.Module, path: Path) -> dict[str, Tensor]:
    """Rename a checkpoint's keys to the model's, whatever either was wrapped in."""
    keys = model.state_dict().keys()
    if tensors.keys() <= keys:
        return dict(tensors)
    own = {_bare(key): key for key in keys}
    bare = {_bare(key): value for key, value in tensors.items()}
    prefix = _best_prefix(bare, own, path)
    if outside := [key for key in bare if not key.startswith(prefix)]:
        message = f"{path}: using the weights under '{prefix}', and leaving out {_some(outside)}."
        warnings.warn(message, DriftwiseWarning, stacklevel=2)
    inside = {key.removeprefix(prefix): value for key, value in bare.items() if key.startswith(prefix)}
    return {own.get(key, key): value for key, value in inside.items()}


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_MODULES)


def _best_prefix(keys: Collection[str], wanted: Collection[str], path: Path) -> str:
    starts = ((key, start) for key in keys for start in range(len(key)) if start == 0 or key[start - 1] == ".")
    matches = Counter(key[:start] for key, start in starts if key[start:] in wanted)
    most = max(matches.values(), default=0)
    best = [prefix for prefix, count in matches.items() if count == most]
    # A few common names match by chance, deep inside an unrelated network.
    if 2 * most < sum(not key.endswith("num_batches_tracked") for key in wanted):
        return ""
    usual = [prefix for prefix in _USUAL_PREFIXES if prefix in best]
    if len(best) > 1 and not usual:
        raise DriftwiseError(f"{path} holds several models, under {_some(best)}. Save the one that you want alone.")
    return (usual or best)[0]


def saved_class_count(tensors: Mapping[str, Tensor], model: nn.Module) -> int | None:
    """The number of classes in a checkpoint, if it differs from the model in that alone."""
    pairs = [
        (tensors[key].shape, own.shape)
        for key, own in _sized(model).items()
        if key in tensors and tensors[key].shape != own.shape and _matters(key)
    ]
    if all(saved and saved[1:] == own[1:] for saved, own in pairs):
        counts = {saved[0] for saved, _ in pairs}
        return counts.pop() if len(counts) == 1 else None
    return None


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], misfit: str) -> None:
    """Load every weight, or raise an error that begins with `misfit` and says what differs."""
    own = _sized(model)
    reshaped = {
        key: f"{key} (file {tuple(value.shape)}, model {tuple(own[key].shape)})"
        for key, value in tensors.items()
        if key in own and value.shape != own[key].shape and _matters(key)
    }
    try:
        result = model.load_state_dict({key: tensors[key] for key in tensors if key not in reshaped}, strict=False)
    except RuntimeError as error:
        raise DriftwiseError(f"{misfit}: {error}") from error
    # safetensors stores a tied weight under one of its names only.
    filled = {own[key].data_ptr() for key in tensors if key in own}
    present = {key for key, value in own.items() if key in reshaped or value.data_ptr() in filled}
    missing = [key for key in result.missing_keys if key not in present and not key.endswith("_extra_state")]
    faults = {
        "of another shape": list(reshaped.values()),
        "missing from the file": list(filter(_matters, missing)),
        "not in the model": list(filter(_matters, result.unexpected_keys)),
    }
    if found := [f"{len(keys)} {fault}: {_some(keys)}" for fault, keys in faults.items() if keys]:
        raise DriftwiseError(
            f"{misfit}. Tensors: {'; '.join(found)}. Name the architecture that these weights were trained with."
        )


def _sized(model: nn.Module) -> dict[str, Tensor]:
    """The model's tensors, but for those of lazy layers, which take their shape from the file."""
    state = model.state_dict().items()
    return {key: value for key, value in state if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)}


def _matters(key: str) -> bool:
    return not key.endswith("num_batches_tracked")


def _some(names: list[Any]) -> str:
    return ", ".join(map(str, names[:3])) + (", …" if len(names) > 3 else "")
