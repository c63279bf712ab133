"""What describes a benchmark, and what their readers share."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from driftwise.data.collection import Data
from driftwise.data.downloads import Download
from driftwise.data.image_files import IMAGE_SUFFIXES
from driftwise.data.readers.common import is_junk, suffix
from driftwise.data.text import listing, read_text
from driftwise.errors import DriftwiseError

# Döbler's repository, at a fixed commit, holds the lists that ImageNet-C and DomainNet-126 need.
LISTS_URL = (
    "https://raw.githubusercontent.com/mariodoebler/test-time-adaptation/"
    "8b2ed63255d906b6b0afaefc6ae630b9ec4bdaa1/classification"
)


@dataclass(frozen=True)
class Benchmark:
    """A published data set.

    Attributes:
        folder: Its usual name, in a folder of benchmarks.
        matches: Whether a path has its layout.
        read: Reads such a path, given those of `options` that the user set.
        by_hand: What only a human can fetch; `{root}` stands for the folder of benchmarks.
    """

    title: str
    folder: str
    matches: Callable[[Path], bool]
    read: Callable[..., Data]
    downloads: tuple[Download, ...] = ()
    by_hand: str | None = None
    options: tuple[str, ...] = ()


def noting_parts(data: Data, sizes: Mapping[str, int | None], total: int | None = None) -> Data:
    """Say how the data differs from the whole benchmark, whose domains have these sizes."""
    found = {domain.name: len(domain) for domain in data.domains}
    if not found:
        raise DriftwiseError(f"The folder has the layout of {data.benchmark}, but no images of {listing(sizes)}.")
    missing = [name for name in sizes if name not in found]
    whole = None if missing else total
    if all(sizes[name] for name in found):
        whole = sum(sizes[name] or 0 for name in found)
    differences = [f"it lacks {listing(missing)}"] if missing else []
    if whole and whole != sum(found.values()):
        differences.append(f"its domains have {sum(found.values()):,} images instead of {whole:,}")
    return data.noting(f"This is a part of {data.benchmark}: {', and '.join(differences)}." if differences else None)


def first_existing(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.exists()), None)


def beside(root: Path, *names: str) -> Path | None:
    """The first of these that lies in the benchmark's folder, or next to it."""
    folders = (root, root.absolute().parent, root.resolve().parent)
    return first_existing(folder / name for folder in folders for name in names)


def image_names(folder: Path) -> list[str]:
    """Plainly sorted, which is quick for a million files and right for the benchmarks' padded numbers."""
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208
    return sorted(name for name in names if suffix(name) in IMAGE_SUFFIXES and not is_junk(name))


def read_list(path: Path, pattern: str, example: str) -> list[tuple[str, ...]]:
    """The groups of `pattern` in each line of a list file."""
    rows = []
    for number, raw in enumerate(read_text(path).splitlines(), 1):
        line = raw.strip().replace("\\", "/")
        if line and not line.startswith("#"):
            if not (match := re.fullmatch(pattern, line)):
                raise DriftwiseError(f"{path}, line {number}, is {raw[:80]!r}. A line should be like '{example}'.")
            rows.append(match.groups())
    if not rows:
        raise DriftwiseError(f"{path} is empty. Download it again.")
    return rows


def read_labelled_list(path: Path, example: str, classes: int) -> list[tuple[str, int]]:
    """Lines of a path and a label."""
    rows = [(file, int(label)) for file, label in read_list(path, r"(\S+/.+/.*\S)\s+([0-9]{1,9})", example)]
    if wrong := next((row for row in rows if row[1] >= classes), None):
        raise DriftwiseError(
            f"{path} gives {wrong[0]} the label {wrong[1]}, past {classes - 1}. Use the official list."
        )
    return rows


def check_severity(severity: int) -> None:
    if severity not in range(1, 6):
        raise DriftwiseError(f"The severity is {severity!r}. Give a number from 1 to 5.")
