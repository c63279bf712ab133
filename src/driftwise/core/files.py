"""Writing files safely, and loading objects from a user's Python file."""

import hashlib
import importlib.util
import itertools
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from driftwise.errors import DriftwiseError


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary path that replaces `path` once the block ends well, so no reader sees half a file."""
    target = Path(path)
    temporary = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
        # A file that its owner made private stays so.
        mode = (target if target.is_file() else temporary).stat().st_mode
        temporary.chmod(mode | stat.S_IRUSR | stat.S_IWUSR)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        # safetensors writes its files for their owner alone, whatever the umask.
        temporary.chmod(mode)
        temporary.replace(target)
    except OSError as error:
        raise DriftwiseError(f"Cannot write {target}: {error}. Choose another path, or free some space.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def numbered(stem: str | os.PathLike[str]) -> Path:
    """The first of `stem1`, `stem2` and so on that does not exist."""
    return next(path for number in itertools.count(1) if not (path := Path(f"{stem}{number}")).exists())


def import_object(reference: str) -> Any:
    """Return the object that `file.py:name` points to."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise DriftwiseError(f"'{reference}': there is no file '{file}'. Write it as path/to/file.py:name.")
    # Keyed by content too, so that an edited file is read again.
    module_name = f"_driftwise_user_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        if spec is None or spec.loader is None:
            raise DriftwiseError(f"'{file}' is not a Python file. Write it as path/to/file.py:name.")
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        # The file may import its neighbours, as it would when run as a script.
        sys.path.insert(0, str(path.parent))
        try:
            spec.loader.exec_module(sys.modules[module_name])
        except Exception as error:
            del sys.modules[module_name]
            raise DriftwiseError(f"Importing {file} failed with {error!r}. Mend that file.") from error
        finally:
            sys.path.remove(str(path.parent))
    if not hasattr(sys.modules[module_name], name):
        raise DriftwiseError(f"{file} defines no '{name}'. After the colon, name something defined in that file.")
    return getattr(sys.modules[module_name], name)
