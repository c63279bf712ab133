"""Reading what `torch.save` wrote, without running anything that the file names.

`torch.load(weights_only=True)` refuses a whole checkpoint for one object that it does not know, such as a Path among
the training arguments, and reads only pickle protocol 2. Such a file is first copied without those objects.
"""

import argparse
import pickle
import shutil
import tempfile
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch

from driftwise.errors import DriftwiseError

LEFT_OUT = "a pickled "
"""An object that was left out becomes this text, followed by the name of its class."""


def read_torch_file(path: Path) -> Any:
    """The file's content. Of a file with unknown objects, only its dicts, tensors and plain values."""
    try:
        if _is_torchscript(path):
            raise DriftwiseError(
                f"{path} is a TorchScript program, which is never run. Save its weights alone: "
                "torch.save(torch.jit.load(path).state_dict(), 'weights.pt')."
            )
        try:
            return _load(path)
        except pickle.UnpicklingError:
            with tempfile.TemporaryFile() as copy:
                _copy_without_objects(path, copy)
                copy.seek(0)
                return _load(copy)[0]
    except DriftwiseError:
        raise
    except OSError as error:
        if error.filename is None:
            raise _damaged(path) from error
        raise DriftwiseError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # A damaged file raises whatever the byte at hand leads to.
        raise _damaged(path) from error


def _damaged(path: Path) -> DriftwiseError:
    with path.open("rb") as file:
        start = file.read(40).decode("latin-1").strip()
    # A failed download leaves a web page, and a clone without Git LFS leaves a pointer.
    text = f" It is text that begins {start!r}." if start.isascii() and "".join(start.split()).isprintable() else ""
    return DriftwiseError(
        f"{path} cannot be read as a state dict: it is damaged, or of another format.{text if start else ''} "
        "Fetch it again, or give a .safetensors file or one written by torch.save(model.state_dict(), path)."
    )


def _is_torchscript(path: Path) -> bool:
    if not _is_zip(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _load(file: Path | IO[bytes]) -> Any:
    with warnings.catch_warnings(), torch.serialization.safe_globals([argparse.Namespace]):
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        return torch.load(file, map_location="cpu", weights_only=True)


def _copy_without_objects(path: Path, copy: IO[bytes]) -> None:
    if _is_zip(path):
        with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as target:
            for name in archive.namelist():
                with archive.open(name) as old, target.open(name, "w", force_zip64=True) as new:
                    (_copy_content if name.endswith("/data.pkl") else shutil.copyfileobj)(old, new)
        return
    # Before torch 1.6: three pickles of header, the content, a pickle of the storages' order, and their bytes.
    with path.open("rb") as old:
        for position in range(5):
            if position == 3:
                _copy_content(old, copy)
            else:
                pickle.dump(_Reader(old).load(), copy, protocol=2)
        shutil.copyfileobj(old, copy)


def _copy_content(old: IO[bytes], new: IO[bytes]) -> None:
    reader = _Reader(old)
    content = _plain(reader.load(), {})
    # The old format expects every storage to be mentioned.
    _Writer(new, protocol=2).dump([content, reader.storages])


class _StandIn(dict[Any, Any]):
    """Takes the place of every class and function that a pickle names. It notes what it is given, and does nothing."""

    origin = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any) -> "_StandIn":
        return self

    append = extend = add = __call__


class _Storage:
    def __init__(self, kind: type[_StandIn], *place: Any) -> None:
        self.identity = ("storage", getattr(torch, kind.origin.rpartition(".")[2], torch.UntypedStorage), *place)


class _Tensor:
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments: tuple[Any, ...] = (*arguments[:4], False, OrderedDict(), *arguments[6:])

    def __reduce__(self) -> tuple[Any, ...]:
        return torch._utils._rebuild_tensor_v2, self.arguments


class _Reader(pickle.Unpickler):
    """Imports nothing: it can make only Python's own containers and numbers, and stand-ins."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: list[_Storage] = []

    def find_class(self, module: str, name: str) -> type[_StandIn]:
        return type("StandIn", (_StandIn,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # The old format keeps a layer's source beside its class.
            return identity[1]
        self.storages.append(_Storage(*identity[1:]))
        return self.storages[-1]


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return value.identity if isinstance(value, _Storage) else None


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """`value` with tensors for their stand-ins, and a text for any other. `done` holds the containers seen so far."""
    if id(value) in done:
        return done[id(value)]
    origin = value.origin if isinstance(value, _StandIn) else ""
    if origin == "torch._utils._rebuild_tensor_v2":
        return _Tensor(value.arguments)
    if origin.startswith("torch._utils._rebuild_parameter"):
        return _plain(value.arguments[0], done)
    if origin == "torch._tensor._rebuild_from_type_v2":  # A subclass of Tensor, as fastai has.
        return _plain(value.arguments[0](*value.arguments[2]), done)
    if origin == "argparse.Namespace":
        return _plain(value.state, done)
    if isinstance(value, dict) and (value or not origin):
        mapping: OrderedDict[str, Any] = OrderedDict()
        done[id(value)] = mapping
        mapping.update((key, _plain(each, done)) for key, each in value.items() if isinstance(key, str))
        if isinstance(state := getattr(value, "state", None), dict) and "_metadata" in state:
            vars(mapping)["_metadata"] = _plain(state["_metadata"], done)
        return mapping
    if isinstance(value, list | tuple):
        items: list[Any] = []
        done[id(value)] = items
        items.extend(_plain(each, done) for each in value)
        return items
    if isinstance(value, str | float | None) or (isinstance(value, int) and abs(value) < 2**64):
        return value
    return LEFT_OUT + (origin or type(value).__name__)
