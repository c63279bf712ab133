"""The adapter state file: safetensors, with a JSON description in its metadata.

Tensors are stored under their digests. So equal tensors are stored once, those that the model itself holds are not
stored at all, and damage shows on loading.
"""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from driftwise.core.files import atomic_write
from driftwise.core.state import State, digest, state_of
from driftwise.core.state.migrations import latest_format, migrate
from driftwise.errors import DriftwiseError

_METADATA_KEY = "driftwise_adapter"


def weights_by_digest(model: nn.Module) -> dict[str, Tensor]:
    # Checkpoints differ in whether they carry this counter, which no prediction depends on.
    return {digest(tensor): tensor for name, tensor in state_of(model).items() if "num_batches_tracked" not in name}


def write_state(
    path: str | os.PathLike[str],
    description: Mapping[str, Any],
    groups: Mapping[str, State],
    model_digests: Collection[str],
) -> None:
    index: dict[str, dict[str, str]] = {}
    stored: State = {}
    for group, state in groups.items():
        index[group] = {name: digest(tensor) for name, tensor in state.items()}
        for name, key in index[group].items():
            if key not in model_digests and key not in stored:
                stored[key] = state[name].to("cpu", memory_format=torch.contiguous_format, copy=True)
    header = {**description, "version": latest_format(), "model": sorted(model_digests), "tensors": index}
    try:
        text = json.dumps(header)
    except TypeError as error:
        raise DriftwiseError(f"Cannot save {path}: {error}. Keep `extra` to plain numbers, text and lists.") from error
    with atomic_write(path) as temporary:
        try:
            save_file(stored, temporary, {_METADATA_KEY: text})
        except SafetensorError as error:
            raise OSError(error) from error


def read_state(
    path: str | os.PathLike[str], model_digests: Collection[str], model: nn.Module
) -> tuple[dict[str, Any], dict[str, State]]:
    """The description and the groups of tensors in a state file, in the latest format."""
    if not Path(path).is_file():
        raise DriftwiseError(f"There is no state file at {path}. Give the path that was passed to save().")
    damaged = f"{path} is cut short, damaged or not an adapter state. Use an earlier copy, or start a new adapter."
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            stored = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if header["version"] > latest_format():
            raise DriftwiseError(f"{path} has format {header['version']}, from a later release. Upgrade driftwise.")
        if sorted(model_digests) != header["model"]:
            raise DriftwiseError(
                f"{path} was saved for another model. Pass the model that the adapter was made from, with its "
                "original weights and precision."
            )
        if any(digest(tensor) != key for key, tensor in stored.items()):
            raise DriftwiseError(damaged)
        needed = {key for index in header["tensors"].values() for key in index.values()}
        if missing := needed - stored.keys():
            weights = weights_by_digest(model)
            stored |= {key: weights[key].to("cpu", copy=True) for key in missing}
    except (SafetensorError, OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise DriftwiseError(damaged) from error
    groups = {group: {name: stored[key] for name, key in index.items()} for group, index in header["tensors"].items()}
    migrate(header, groups)
    return header, groups
