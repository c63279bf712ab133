"""The adapter state file: safetensors, with a JSON description in its metadata.

Tensors are stored under their digests. So equal tensors are stored once, those that the model itself holds are not
stored at all, and damage shows on loading.
"""

import json
import os
import zlib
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


class DamagedState(DriftwiseError):
    """The file was read, and its content is not that of a state."""


class UnfitState(DriftwiseError):
    """A sound state that was made in another way. `argument` is the one at fault, for a command to name its flag."""

    def __init__(self, cause: str, remedy: str, argument: str = "") -> None:
        super().__init__(cause, remedy, argument)
        self.cause, self.remedy, self.argument = cause, remedy, argument

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}."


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
        header = json.loads(json.dumps(header))
    except TypeError as error:
        raise DriftwiseError(f"Cannot save {path}: {error}. Keep `extra` to plain numbers, text and lists.") from error
    with atomic_write(path) as temporary:
        try:
            save_file(stored, temporary, {_METADATA_KEY: json.dumps({**header, "checksum": _checksum(header)})})
        except SafetensorError as error:
            raise OSError(error) from error


def read_state(
    path: str | os.PathLike[str], model_digests: Collection[str], model: nn.Module
) -> tuple[dict[str, Any], dict[str, State]]:
    """The description and the groups of tensors in a state file, in the latest format."""
    damaged = f"{path} is cut short, damaged or not an adapter state. Use an earlier copy, or start a new adapter."
    try:
        if not Path(path).is_file():
            raise DriftwiseError(f"There is no state file at {path}. Check the path.")
        # safetensors reports a file that may not be read as missing.
        with Path(path).open("rb"), safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            if header["version"] > latest_format():
                raise DriftwiseError(f"{path} has format {header['version']}, from a later release. Upgrade driftwise.")
            stored = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        checksum = header.pop("checksum", None)  # Earlier releases wrote none.
        if checksum not in (None, _checksum(header)) or any(digest(tensor) != key for key, tensor in stored.items()):
            raise DamagedState(damaged)
        if sorted(model_digests) != header["model"]:
            remedy = "Pass the model that the adapter was made from, with its original weights and precision"
            raise UnfitState(f"{path} was saved for another model", remedy, "model")
        needed = {key for index in header["tensors"].values() for key in index.values()}
        if missing := needed - stored.keys():
            weights = weights_by_digest(model)
            stored |= {key: weights[key].to("cpu", copy=True) for key in missing}
    except OSError as error:
        raise DriftwiseError(f"Cannot read {path}: {error}. Check its permissions, and its disk.") from error
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise DamagedState(damaged) from error
    groups = {group: {name: stored[key] for name, key in index.items()} for group, index in header["tensors"].items()}
    migrate(header, groups)
    return header, groups


def _checksum(header: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(header).encode())
