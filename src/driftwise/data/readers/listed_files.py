"""Finding the images that a manifest or a COCO file lists, also where a labelling tool wrote its server's paths."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from driftwise.data.readers.common import find_file
from driftwise.errors import DriftwiseError

_ELSEWHERE = re.compile(r"[/\\]|\.\.[/\\]|[A-Za-z][A-Za-z0-9]*:[/\\]")


def find_listed(path: Path, folder: Path, names: Sequence[str]) -> tuple[dict[str, str | None], str | None]:
    """Where each image that `path` lists is, relative to `folder`, and a note if some are not where they are listed."""
    found = {name: find_file(folder, name) for name in dict.fromkeys(names)}
    # Among paths that are right, a plain one that is not means a missing image, and a namesake would be the wrong one.
    lost = [name for name in found if not found[name]]
    sought = lost if len(lost) == len(found) else [name for name in lost if _ELSEWHERE.match(name)]
    owners = {file: name for name, file in found.items() if file}
    for name in sought:
        found[name] = file = next(filter(None, (find_file(folder, place) for place in _places(name))), None)
        if file and owners.setdefault(file, name) != name:
            raise DriftwiseError(
                f"{path} lists {owners[file]!r} and {name!r}, and only {folder / file} has their name. "
                "Put the images in folders as the list has them, or correct its paths."
            )
    moved = [name for name in sought if found[name]]
    if not moved:
        return found, None
    return found, f"{len(moved):,} images are found by name, not by their listed path: {moved[0]} is {found[moved[0]]}."


def _places(name: str) -> Iterator[str]:
    """Ever shorter ends of a path or address, beside the list or in `images`."""
    # Label Studio serves a local file as /data/local-files/?d=PATH, and a cloud's address may end in a signature.
    address = unquote(name.rpartition("?d=")[2].partition("?")[0])
    for form in dict.fromkeys((name, address)):
        parts = [part for part in re.split(r"[/\\]", form) if part not in ("", ".", "..")][-20:]
        for start in range(len(parts)):
            yield from ("/".join([*below, *parts[start:]]) for below in ((), ("images",)))
    # It also puts eight hexadecimal digits before the name of an upload.
    if upload := re.search(r"[/\\]upload[/\\]\d+[/\\][0-9a-f]{8}-(.+)", address):
        yield from (upload[1], f"images/{upload[1]}")
