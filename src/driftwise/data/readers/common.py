"""What the readers share: listing files, and turning names into labels and domains."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from natsort import natsort_keygen, ns

from driftwise.data.domain import Domain
from driftwise.data.image_files import IMAGE_SUFFIXES, open_image
from driftwise.data.images import Picture
from driftwise.data.text import is_number, listing, name_key
from driftwise.errors import DriftwiseError

_JUNK = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "icon\r"}
_DAY_AND_NIGHT = {"day": "day", "daytime": "day", "night": "night", "nighttime": "night", "night time": "night"}
_natural = natsort_keygen(alg=ns.IGNORECASE)


class UnfitOption(DriftwiseError):
    """The data is not of the form that an option of `read` describes."""


def existing(given: str | os.PathLike[str]) -> Path:
    path = Path(given).expanduser()
    if not str(given) or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on very long text)
        raise DriftwiseError(f"There is no file or folder '{given}'. Check the path; it is relative to {Path.cwd()}.")
    return path


def is_junk(name: str) -> bool:
    """Left by an operating system or a tool."""
    return name.startswith(".") or name.lower() in _JUNK


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's files and folders without junk, `frame2` before `frame10`."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if not is_junk(entry.name)]
    except OSError as error:
        raise DriftwiseError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error
    return sorted(kept, key=lambda entry: (_natural(entry.name.rpartition(".")[0] or entry.name), entry.name))


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The files below a folder, as paths relative to it. Links are followed, but not in a circle."""
    if (real := folder.resolve()) in above:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in walk(Path(entry.path), (*above, real)))
        else:
            yield entry.name


def suffix(name: str) -> str:
    return "." + name.rpartition(".")[2].lower() if "." in name.rpartition("/")[2] else ""


def find_images(folder: Path, beside: Sequence[str] = ()) -> tuple[list[str], str | None]:
    """The images below a folder, and a note about the files that are none and do not end as in `beside`."""
    files = [name for name in walk(folder) if suffix(name) not in beside]
    images = [name for name in files if suffix(name) in IMAGE_SUFFIXES]
    others = Counter(suffix(name) or "without extension" for name in files if suffix(name) not in IMAGE_SUFFIXES)
    skipped = listing((f"{count} {kind}" for kind, count in others.most_common()), 5)
    if not images:
        raise DriftwiseError(
            f"There are no images in {folder}{f' (its files: {skipped})' if others else ''}. "
            f"Give a folder with files that end in {', '.join(sorted(IMAGE_SUFFIXES))}."
        )
    return images, f"Files in {folder.name} that are not read as images: {skipped}." if others else None


def find_file(folder: Path, name: str) -> str | None:
    """A listed file's name as this disk spells it: Windows writes backslashes, and macOS accents its own way."""
    plain = name.replace("\\", "/")
    forms = (plain, name, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
    return next((form for form in forms if os.path.isfile(folder / form)), None)  # noqa: PTH113


def file_domain(name: str, root: Path, items: Sequence[str], labels: Sequence[int] | np.ndarray) -> Domain:
    """A domain of image files, whose paths below `root` are their names."""
    return Domain(name, np.asarray(labels, dtype=np.int64), items, partial(_open, root, items), day_or_night(name))


def _open(root: Path, items: Sequence[str], index: int) -> Picture:
    return open_image(root / items[index])


def day_or_night(name: object) -> str | None:
    return _DAY_AND_NIGHT.get(name_key(str(name)))


def number_classes(names: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels, and the classes in torchvision's order (plainly sorted), or by value if all are numbers."""
    distinct = sorted(set(names))
    if all(map(is_number, distinct)):
        distinct.sort(key=int)
    number = {name: index for index, name in enumerate(distinct)}
    return np.array([number[name] for name in names], dtype=np.int64), tuple(distinct)


def group_rows(names: Sequence[str]) -> tuple[dict[str, list[int]], str | None]:
    """Each domain's rows, in the order of first appearance, and a note if that changes the order of the rows."""
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows.setdefault(name, []).append(row)
    scattered = [name for name, own in rows.items() if own[-1] - own[0] >= len(own)]
    note = f"The images of {listing(scattered, 5)} are not listed in one stretch; each domain's are put together."
    return rows, note if scattered else None
