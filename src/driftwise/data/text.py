"""Reading the text that users type and save."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from driftwise.errors import DriftwiseError


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DriftwiseError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from error
    except OSError as error:
        raise DriftwiseError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if "\0" in text:
        raise DriftwiseError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return text


def tidy(name: str) -> str:
    """In one Unicode form, with plain single spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).split())


def name_key(name: str) -> str:
    """Equal for names that differ only in letter case, Unicode form, a final stop, or spaces against _ and -."""
    key = re.sub(r"(?<=\w)-(?=\w)|[ _]+", " ", tidy(name).casefold()).rstrip(".").strip()
    return str(int(key)) if is_number(key) else key or name


def one_spelling(names: Sequence[str]) -> list[str]:
    """The names, with "Cat" and "cat", or "3" and "3.0", all spelled as the first of them is."""
    spelling: dict[object, str] = {}
    spelled = {}
    for name in dict.fromkeys(names):
        number, plain = whole_number(name), tidy(name)
        # One-letter names, as in character recognition, do differ by case.
        key = number if number is not None else plain if len(plain) == 1 else name_key(name)
        spelled[name] = spelling.setdefault(key, plain)
    return [spelled[name] for name in names]


def whole_number(cell: str) -> int | None:
    """A class number as a spreadsheet may write it: 3, 3.0, 3,00 or 3E+00. Not 1,000, which could be one."""
    text = tidy(cell).lstrip("'+")
    if match := re.fullmatch(r"([0-9]{1,6})([.,]00?)?", text):
        return int(match[1])
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+0?[0-5]", text) and float(text).is_integer():
        return int(float(text))
    return None


def is_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 19


def split_names(names: str | Sequence[str]) -> list[str]:
    """A list as it is, or the parts of "a, b"."""
    parts = names.split(",") if isinstance(names, str) else names
    return [name for part in parts if (name := str(part).strip())]


def listing(names: Iterable[object], most: int = 20) -> str:
    """Names for a message."""
    parts = [str(name) for name in names]
    return ", ".join(parts[:most]) + (f" and {len(parts) - most} more" if len(parts) > most else "")
