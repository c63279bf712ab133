"""Finding the weights in a file, as the usual training tools save them."""

import argparse
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from driftwise.core.state import State
from driftwise.data.text import listing
from driftwise.errors import DriftwiseError
from driftwise.models.torch_files import LEFT_OUT, read_torch_file

# Where training scripts keep the weights, beside their optimizer and epoch. As in timm, a moving average comes first.
_USUAL_ENTRIES = (
    *("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model_state"),
    *("model", "net", "network", "weights", "module"),
)
_AVERAGE = re.compile(r"(^|_)(ema|swa)($|_)", re.IGNORECASE)


@dataclass(frozen=True)
class Checkpoint:
    """A file of weights. Nested entries are joined into one name with dots, as in "state_dict.fc.weight".

    Attributes:
        entry: The start of the names that hold the model, such as "state_dict.", or "" for all.
        chosen: Whether the user named that entry.
        nested: The names of the tensors that lie in further dicts within that entry.
        versions: What a state dict records of its layers' versions, by the start of their tensors' names.
        metadata: That of a safetensors file.
        arguments: The training script's, if it saved them.
        unread_averages: Entries that are named as averaged weights, but are not a state dict.
    """

    path: Path
    tensors: State
    entry: str
    chosen: bool
    nested: frozenset[str]
    versions: dict[str, int]
    metadata: dict[str, str]
    arguments: Mapping[str, Any]
    unread_averages: tuple[str, ...]


def read_checkpoint(given: Path) -> Checkpoint:
    """Read a safetensors file or one from `torch.save`, as FILE or FILE:ENTRY. No code in the file is run."""
    path, entry = _split(given)
    content, metadata = _read_safetensors(path) if _is_safetensors(path) else (read_torch_file(path), {})
    mappings = list(_mappings(content, "", set()))
    tensors = {
        f"{start}{key}": value for start, each in mappings for key, value in each.items() if isinstance(value, Tensor)
    }
    if entry and not any(key.startswith(entry) for key in tensors):
        entries = listing(dict.fromkeys(key.partition(".")[0] for key in tensors), 8)
        raise DriftwiseError(f"{path} has no weights under '{entry[:-1]}'. It has tensors under: {entries}.")
    used = _usual_entry(dict(mappings), tensors) if entry is None else entry
    if not used:
        _expect_weights(content, tensors, path)
    versions = {
        f"{start}{name}{'.' if name else ''}": record["version"]
        for start, each in mappings
        for name, record in (getattr(each, "_metadata", None) or {}).items()
        if isinstance(record, Mapping) and isinstance(record.get("version"), int)
    }
    averages = tuple(
        key
        for key, value in content.items()
        if _AVERAGE.search(str(key)) and _is_unread(value) and sum(name.startswith(f"{key}.") for name in tensors) < 2
    )
    nested = frozenset(f"{start}{key}" for start, each in mappings if len(start) > len(used) for key in each)
    return Checkpoint(path, tensors, used, entry is not None, nested, versions, metadata, _arguments(content), averages)


def _arguments(content: Mapping[Any, Any]) -> dict[str, Any]:
    saved = vars(found) if isinstance(found := content.get("args"), argparse.Namespace) else found
    pairs = saved.items() if isinstance(saved, Mapping) else ()
    return {name: value for name, value in pairs if not (isinstance(value, Tensor) or _is_left_out(value))}


def _split(given: Path) -> tuple[Path, str | None]:
    """The file and, if one is named, the entry. "FILE:" names the top level."""
    if given.is_file():
        return given, None
    name, _, entry = str(given).rpartition(":")
    if Path(name).is_file():
        return Path(name), entry and entry.rstrip(".") + "."
    if given.is_dir():
        raise DriftwiseError(
            f"{given} is a folder. Give the weights file in it or, if save_pretrained wrote it, --model hf:{given}."
        )
    raise DriftwiseError(f"There is no weights file {given}. Give a .safetensors file or a saved state dict.")


def _is_safetensors(path: Path) -> bool:
    """By its content too: a header's length in eight bytes, and then JSON."""
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == ".safetensors" or file.read(10)[4:] == b'\0\0\0\0{"'
    except OSError as error:
        raise DriftwiseError(f"Cannot read {path}: {error.strerror}.") from error


def _read_safetensors(path: Path) -> tuple[State, dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise DriftwiseError(f"{path} is not a whole safetensors file ({error}). Copy or save it again.") from error


def _mappings(content: Any, start: str, seen: set[int]) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Every dict in `content` but an optimizer's, with the start of its entries' names."""
    if isinstance(content, Mapping) and id(content) not in seen and "param_groups" not in content:
        seen.add(id(content))
        yield start, content
        usual_first = sorted(content, key=lambda key: key not in _USUAL_ENTRIES)
        for key in usual_first:
            yield from _mappings(content[key], f"{start}{key}.", seen)


def _usual_entry(mappings: Mapping[str, Any], tensors: State, start: str = "") -> str:
    for entry in (f"{start}{key}." for key in _USUAL_ENTRIES):
        if entry in mappings and any(key.startswith(entry) and tensors[key].ndim for key in tensors):
            return _usual_entry(mappings, tensors, entry)
    return start


def _is_left_out(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(LEFT_OUT)


def _is_unread(value: Any) -> bool:
    return _is_left_out(value) or (isinstance(value, Mapping | list) and len(value) > 0)


def _expect_weights(content: Any, tensors: State, path: Path) -> None:
    if any(tensor.ndim for tensor in tensors.values()):
        return
    entries = content if isinstance(content, Mapping) else {}
    objects = [f"the entry '{key}' of {path} is {value}" for key, value in entries.items() if _is_left_out(value)]
    if objects := [f"{path} is {content}"] if _is_left_out(content) else objects:
        raise DriftwiseError(
            f"There is no state dict to load: {'; '.join(objects[:3])}. Pickled objects, such as a whole model, are "
            "never loaded, since they can run code. Open the file with the code that wrote it, and save the weights "
            "alone: torch.save(model.state_dict(), 'weights.pt')."
        )
    found = f"the entries {listing(map(str, entries), 8)}" if entries else f"a {type(content).__name__}"
    raise DriftwiseError(f"{path} holds {found}, but no weights. Save them alone, or under 'state_dict'.")
