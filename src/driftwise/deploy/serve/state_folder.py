"""The folder in which a server keeps its states.

`adapter.state` holds what all streams share, and never changes. `streams/NAME.state` holds one stream.
"""

import itertools
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock, Timeout

from driftwise.core import Adapter
from driftwise.core.files import atomic_write
from driftwise.deploy.predict import Adaptation, _asked, _create, _resume, _source
from driftwise.deploy.serve.limits import Refusal, stream_name
from driftwise.deploy.state_files import save_adapter
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models import Classifier


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._streams = path / "streams"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other servers out. The system frees the lock when this process ends, however it ends."""
        with ExitStack() as held:
            try:
                self._streams.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.path / ".lock", timeout=0))
                # A server that was killed while saving leaves our temporary file, and that of safetensors.
                for unfinished in (*self._streams.glob(".*.state.*.tmp"), *self._streams.glob(".tmp??????")):
                    unfinished.unlink()
            except Timeout as error:
                raise DriftwiseError(
                    f"Another server is using {self.path}. Stop it, or give this one its own --states."
                ) from error
            except OSError as error:
                raise DriftwiseError(f"Cannot use {self.path}: {error.strerror}. Choose another --states.") from error
            yield

    def adapter(self, model: Classifier, how: Adaptation) -> Adapter:
        """The adapter that this folder began with, or else a new one. It has no streams yet."""
        # Every stream depends on this file, so it is kept twice.
        main, spare = self.path / "adapter.state", self.path / "adapter.spare.state"
        failures = []
        for path, other in ((main, spare), (spare, main)):
            if path.exists():
                try:
                    adapter = _resume(model, how, path)
                except DriftwiseError as error:
                    failures.append(error)
                    continue
                if failures:
                    warnings.warn(f"{main} was damaged, and is restored from {spare}.", DriftwiseWarning, stacklevel=1)
                _copy(path, other)
                return adapter
        if failures:
            raise DriftwiseError(re.sub(r"--state\b", "--states", str(failures[0]))) from failures[0]
        adapter = _create(model, how)
        # As `predict` notes them, so that both commands refuse the same changes of flags.
        started_with = {"settings": _asked(type(adapter), how.settings), "source": _source(how)}
        save_adapter(adapter, main, model, predict=started_with)
        _copy(main, spare)
        return adapter

    def file(self, name: str) -> Path:
        """Capitals are escaped too, since some file systems would take `Yard` and `yard` for one file."""
        escaped = re.sub(rb"[^a-z0-9_-]", lambda found: b"%%%02X" % found[0][0], name.encode())
        return self._streams / f"{escaped.decode()}.state"

    def names(self) -> list[str]:
        """Of the streams that have a file."""
        names = []
        for path in sorted(self._streams.glob("[!.]*.state")):
            try:
                name = stream_name(unquote(path.stem))
            except Refusal:
                name = None
            if name is not None and self.file(name) == path:
                names.append(name)
            else:
                message = f"{str(path)!r} is left out, since a server gives no stream's file that name."
                warnings.warn(message, DriftwiseWarning, stacklevel=1)
        return names

    def set_aside(self, name: str) -> Path:
        """Keep a file that cannot be loaded from being overwritten."""
        path = self.file(name)
        candidates = (path.with_suffix(f".damaged{number}") for number in itertools.count(1))
        return path.rename(next(free for free in candidates if not free.exists()))


def _copy(source: Path, target: Path) -> None:
    if not (target.is_file() and target.read_bytes() == source.read_bytes()):
        with atomic_write(target) as temporary:
            shutil.copyfile(source, temporary)
