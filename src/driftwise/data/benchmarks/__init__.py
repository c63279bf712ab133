"""The papers' benchmarks: recognising their layouts, and finding or fetching them."""

import os
from pathlib import Path

from driftwise.data.benchmarks.base import Benchmark
from driftwise.data.benchmarks.cifar import CIFAR10C, CIFAR100C, CIFAR101
from driftwise.data.benchmarks.clad import CLADC
from driftwise.data.benchmarks.core50 import CORE50
from driftwise.data.benchmarks.domainnet import DOMAINNET126
from driftwise.data.benchmarks.imagenet_c import IMAGENETC
from driftwise.data.benchmarks.shift import SHIFTC
from driftwise.data.text import listing
from driftwise.errors import DriftwiseError

__all__ = ["BENCHMARKS", "locate"]

BENCHMARKS = {
    "cifar10c": CIFAR10C,
    "cifar100c": CIFAR100C,
    "cifar101": CIFAR101,
    "imagenetc": IMAGENETC,
    "cladc": CLADC,
    "shiftc": SHIFTC,
    "core50": CORE50,
    "domainnet126": DOMAINNET126,
}


def recognise(path: Path) -> tuple[Benchmark, Path] | None:
    """The benchmark at `path`, or the only one in it under its usual name."""
    if found := next((each for each in BENCHMARKS.values() if each.matches(path)), None):
        return found, path
    inside = [(each, path / each.folder) for each in BENCHMARKS.values() if each.matches(path / each.folder)]
    if len(inside) > 1:
        raise DriftwiseError(f"{path} holds several benchmarks. Give one of: {listing(path for _, path in inside)}.")
    return inside[0] if inside else None


def locate(name: str, root: str | os.PathLike[str], download: bool = False) -> Path:
    """The path of a benchmark in a folder of benchmarks. With `download`, what is missing there is fetched first."""
    if name not in BENCHMARKS:
        raise DriftwiseError(f"There is no benchmark '{name}'. Choose from: {listing(BENCHMARKS)}.")
    benchmark, folder = BENCHMARKS[name], Path(root).expanduser()
    if benchmark.matches(folder):
        if folder.name != benchmark.folder:
            return folder
        folder = folder.parent
    for file in benchmark.downloads if download else ():
        file.fetch(folder)
    if benchmark.matches(folder / benchmark.folder):
        return folder / benchmark.folder
    steps = [file.instruction(folder) for file in benchmark.downloads if not file.result(folder).exists()]
    offer = "Pass --download, or do this by hand" if steps else "To get it"
    steps += [benchmark.by_hand.format(root=folder)] if benchmark.by_hand else []
    steps = steps or [f"Delete {folder / benchmark.folder}, which is incomplete, and download it again"]
    raise DriftwiseError("\n- ".join([f"{benchmark.title} is not in {folder}. {offer}:", *steps]))
