"""NumPy's files, read a row at a time so that their size does not matter."""

import math
import mmap
import shutil
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from driftwise.data.images import Picture, check_size, to_picture
from driftwise.data.text import listing
from driftwise.errors import DriftwiseError


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DriftwiseError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DriftwiseError(
            f"Cannot read {path}: {error}. It must be a whole NumPy file of plain numbers or text."
        ) from error


@contextmanager
def _opened(path: Path, key: str | None) -> Iterator[IO[bytes]]:
    with _reading(path):
        if key is None:
            with path.open("rb") as file:
                yield file
        else:
            with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
                yield file


def array_names(path: Path) -> list[str]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def load_array(path: Path, key: str | None = None) -> np.ndarray:
    """A whole .npy file, or one array of an .npz file."""
    if path.suffix.lower() == ".npz":
        names = array_names(path)
        key = names[0] if key is None and len(names) == 1 else key
        if key not in names:
            raise DriftwiseError(f"Name one of the arrays in {path}, as {path.name}:NAME. It has {listing(names)}.")
    with _opened(path, key) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


class ImageArray:
    """The images of an .npy file, or of the array `key` in an .npz file."""

    def __init__(self, path: Path, key: str | None = None) -> None:
        self.path, self.key = path, key
        with _opened(path, key) as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            header = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
            self.shape, self._fortran, self._dtype = header
            self._header_size = file.tell()
        if len(self.shape) not in (3, 4) or not all(self.shape) or self._dtype.kind not in "uif":
            raise DriftwiseError(
                f"The images in {path} are {self._dtype} of shape {self.shape}. Save them as uint8, N×height×width×3."
            )
        check_size(max(self.shape[1:]), sorted(self.shape[1:])[-2], f"Each image in {path}")
        if key is None and path.stat().st_size < self._header_size + math.prod(self.shape) * self._dtype.itemsize:
            raise DriftwiseError(f"{path} is cut short. Copy or download it again.")
        self._lock = threading.Lock()
        self._place: tuple[IO[bytes], int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageArray, (self.path, self.key)  # For DataLoader workers, which open the file anew.

    def __len__(self) -> int:
        return self.shape[0]

    def __call__(self, index: int) -> Picture:
        with _reading(self.path):
            with self._lock:
                file, start = self._place = self._place or self._open()
            # Mapped anew each time: pages of a lasting map would pile up as the process's memory.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                offset = start + self._header_size
                row = np.ndarray(self.shape, self._dtype, mapped, offset, order="F" if self._fortran else "C")[index]
                row = row.copy()
        return to_picture(row, f"Image {index} of {self.path}")

    def _open(self) -> tuple[IO[bytes], int]:
        """A file that holds the array uncompressed, and where in it the array begins."""
        member = None
        if self.key is not None:
            with zipfile.ZipFile(self.path) as archive:
                member = archive.getinfo(f"{self.key}.npy")
        compressed = member is not None and member.compress_type != zipfile.ZIP_STORED
        file: IO[bytes] = tempfile.TemporaryFile() if compressed else self.path.open("rb")  # noqa: SIM115
        weakref.finalize(self, file.close)
        if compressed:
            with _opened(self.path, self.key) as packed:
                shutil.copyfileobj(packed, file)
            file.flush()
        if member is None or compressed:
            return file, 0
        # A zip member follows a header of 30 bytes, which ends with the lengths of two more fields.
        file.seek(member.header_offset + 26)
        return file, member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
