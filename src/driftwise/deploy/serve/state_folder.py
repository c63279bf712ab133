"""The folder in which a server keeps its states.

`adapter.state` holds what all streams share, and never changes. `streams/NAME.state` holds one stream.
"""

import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock, Timeout

from driftwise.core import Adapter
from driftwise.core.files import atomic_write, numbered
from driftwise.core.state.storage import DamagedState, UnfitState
from driftwise.deploy.adaptation import Adaptation, afresh_if_changed, check_flags, create
from driftwise.deploy.serve.limits import Refusal, stream_name
from driftwise.deploy.state_files import load_adapter, save_adapter, with_flags_as_remedy
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models import Classifier


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._streams = path / "streams"
        # Every stream depends on this file, so it is kept twice.
        self._main, self._spare = path / "adapter.state", path / "adapter.spare.state"
        self.damaged_files = 0

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other servers out. The system frees the lock when this process ends, however it ends."""
        with ExitStack() as held:
            try:
                self._streams.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.path / ".lock", timeout=0))
                # Later, glob would take a folder that cannot be listed for an empty one.
                next(self._streams.iterdir(), None)
                for folder in (self.path, self._streams):
                    tempfile.TemporaryFile(dir=folder).close()
                # A server that was killed while saving leaves our temporary file, and that of safetensors.
                for unfinished in (*self._streams.glob(".*.state.*.tmp"), *self._streams.glob(".tmp??????")):
                    unfinished.unlink()
            except Timeout as error:
                raise DriftwiseError(
                    f"Another server is using {self.path}. Stop it, or give this one its own --states."
                ) from error
            except OSError as error:
                raise DriftwiseError(
                    f"Cannot read and write {self._streams}: {error.strerror}. Choose another --states."
                ) from error
            yield

    def open(self, model: Classifier, how: Adaptation, most_streams: int) -> tuple[Adapter, dict[str, int]]:
        """The adapter with its streams, and each one's number of images. A refusal changes no file."""
        if len(names := self._names()) > most_streams:
            raise DriftwiseError(f"{self.path} holds {len(names):,} streams. Raise --max-streams to that or more.")
        with afresh_if_changed(how):
            return self._go_on(*self._shared(model, how), names, model, how)
        adapter, earlier = create(model, how), numbered(self.path / "earlier")
        earlier.mkdir()
        # The streams go first, so that a crash cannot leave them without their adapter.
        for path in filter(Path.exists, (self._streams, self._spare, self._main)):
            path.rename(earlier / path.name)
        warnings.warn(f"The old states are kept in {earlier}.", DriftwiseWarning, stacklevel=1)
        self._streams.mkdir()
        return self._go_on(adapter, None, [], model, how)

    def file(self, name: str) -> Path:
        """Capitals are escaped too, since some file systems would take `Yard` and `yard` for one file."""
        escaped = re.sub(rb"[^a-z0-9_-]", lambda found: b"%%%02X" % found[0][0], name.encode())
        return self._streams / f"{escaped.decode()}.state"

    def remove(self, name: str) -> None:
        """For good: the folder is synced, so not even a power cut brings the file back."""
        self.file(name).unlink(missing_ok=True)
        if os.name == "posix":  # Windows cannot open a folder.
            descriptor = os.open(self._streams, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _go_on(
        self, shared: Adapter, origin: Path | None, names: list[str], model: Classifier, how: Adaptation
    ) -> tuple[Adapter, dict[str, int]]:
        as_stored = deepcopy(shared.extra)
        if origin:
            check_flags(shared, model, how, origin)
        adapter, images, damaged = shared.copy(), {}, []
        adapter.streams.limit = len(names)
        for name in names:
            try:
                images[name] = int(adapter.streams.load(name, self.file(name)).get("images", 0))
            except DamagedState:
                damaged.append(name)
            except Exception as error:  # Such as a lack of memory, which says nothing of the file.
                if isinstance(error, UnfitState) and not origin:
                    raise with_flags_as_remedy(error) from error
                cause = f"{error.cause}." if isinstance(error, UnfitState) else str(error) or repr(error)
                remedy = "To start without it, move its file out of the folder."
                raise DriftwiseError(f"The stream {name!r} cannot be loaded: {cause} {remedy}") from error
        if origin == self._spare:
            warnings.warn(f"{self._main} is damaged or gone, and is restored from {origin}.", DriftwiseWarning, 1)
            _copy(self._spare, self._main)
        if not origin or shared.extra != as_stored:
            save_adapter(shared, self._main, model)
        _copy(self._main, self._spare)
        for name in damaged:
            kept = self.file(name).rename(numbered(self.file(name).with_suffix(".damaged")))
            warnings.warn(f"The stream {name!r} starts afresh. Its damaged file is now {kept}.", DriftwiseWarning, 1)
        self.damaged_files = len(damaged)
        return adapter, images

    def _shared(self, model: Classifier, how: Adaptation) -> tuple[Adapter, Path | None]:
        """The adapter that this folder began with and its file, or else a new adapter."""
        found = [path for path in (self._main, self._spare) if path.exists()]
        for path in found:
            with suppress(DamagedState):
                return load_adapter(path, model, method=how.method, fast=how.fast), path
        if found:
            raise DriftwiseError(
                f"{self._main} and its spare are damaged or gone. Remove both, and give the flags of the first start."
            )
        return create(model, how), None

    def _names(self) -> list[str]:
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


def _copy(source: Path, target: Path) -> None:
    if not (os.access(target, os.R_OK) and target.read_bytes() == source.read_bytes()):
        with atomic_write(target) as temporary:
            shutil.copyfile(source, temporary)
