"""Verified downloads. A file reaches its place whole and checked, or not at all."""

import json
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import IO

from driftwise.errors import DriftwiseError

RETRIES = 2


@dataclass(frozen=True)
class Download:
    """A file or an archive. Paths are relative to the folder that holds the benchmarks.

    Attributes:
        checksum: Such as "md5:...". Where the publisher gives none, a zip's own checksums or the JSON are checked.
        into: The folder that the file is put in, or the archive is unpacked in.
        unpacks: One entry of `into` that the archive makes. None keeps the file as it is.
    """

    url: str
    checksum: str | None
    into: str = "."
    unpacks: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def result(self, root: Path) -> Path:
        return root / self.into / (self.unpacks or self.name)

    def instruction(self, root: Path) -> str:
        return f"{'Unpack' if self.unpacks else 'Put'} {self.url} in {root / self.into}"

    def fetch(self, root: Path) -> None:
        """Do nothing if the result is there. An archive that the user put in its folder is used, and kept."""
        if self.result(root).exists():
            return
        folder = root / self.into
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch:
                file = folder / self.name
                if file.is_file():
                    self._check_hash(file)
                else:
                    file = self._download(Path(scratch))
                if self.unpacks:
                    _unpack(file, Path(scratch, "unpacked"))
                    if not Path(scratch, "unpacked", self.unpacks).exists():
                        raise ValueError(f"it does not hold {self.unpacks}")
                    _move_new(Path(scratch, "unpacked"), folder, last=self.unpacks)
                else:
                    if self.checksum is None:
                        _check_content(file)
                    # pooch makes its files for their owner alone, whatever the umask.
                    (usual := Path(scratch, ".mode")).touch()
                    shutil.copymode(usual, file)
                    file.replace(folder / self.name)
        except (OSError, ValueError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
            raise DriftwiseError(
                f"Getting {self.name} failed: {error}\nTry again, or do it by hand: {self.instruction(root)}."
            ) from error

    def _check_hash(self, file: Path) -> None:
        import pooch

        algorithm, _, wanted = (self.checksum or "").partition(":")
        if wanted and pooch.file_hash(str(file), algorithm) != wanted:
            raise ValueError(f"{file} does not have the {algorithm} checksum {wanted}. Delete it.")

    def _download(self, folder: Path) -> Path:
        import pooch

        store = pooch.create(
            folder, "", registry={self.name: self.checksum}, urls={self.name: self.url}, retry_if_failed=RETRIES
        )
        return Path(store.fetch(self.name, progressbar=sys.stderr.isatty()))


def _check_content(file: Path) -> None:
    if file.suffix == ".json":
        json.loads(file.read_bytes(), object_hook=lambda _: None)
    else:
        with zipfile.ZipFile(file) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} in it is damaged")


def _unpack(archive: Path, folder: Path) -> None:
    """Only plain files are written, and only below `folder`."""
    for name, content in _members(archive):
        # Windows' rules are the stricter ones: they know both slashes, and drives.
        path = PureWindowsPath(name)
        if path.anchor or ".." in path.parts:
            raise ValueError(f"it is unsafe: {name!r} would land outside its folder")
        target = folder.joinpath(*path.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file)


def _members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    with zipped.open(info) as member:
                        yield info.filename, member
        return
    with tarfile.open(archive) as tar:
        for entry in tar:
            if not (entry.isfile() or entry.isdir()):
                raise ValueError(f"it is unsafe: {entry.name!r} is a link or a device")
            if content := tar.extractfile(entry):
                yield entry.name, content


def _move_new(source: Path, folder: Path, last: str | None = None) -> None:
    """Move in what `folder` lacks. `last` marks the work as done, so an interrupted move is taken up again."""
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == last):
        target = folder / entry.name
        if not target.exists():
            entry.rename(target)
        elif entry.is_dir() and target.is_dir():
            _move_new(entry, target)
