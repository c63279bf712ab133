"""CIFAR-10-C, CIFAR-100-C and CIFAR-10.1, with the clean training sets as their source data."""

import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from driftwise.data.array_files import ImageArray, load_array
from driftwise.data.benchmarks.base import Benchmark, beside, check_severity, first_existing, noting_parts
from driftwise.data.collection import Data
from driftwise.data.corruptions import CORRUPTIONS
from driftwise.data.domain import Domain
from driftwise.data.downloads import Download
from driftwise.data.preprocessing import Preprocessing
from driftwise.data.readers.arrays import Numbered, check_labels
from driftwise.errors import DriftwiseError

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_CLEAN_FOLDERS = {10: "cifar-10-batches-py", 100: "cifar-100-python"}
_CIFAR101_IMAGES, _CIFAR101_LABELS = "cifar10.1_v6_data.npy", "cifar10.1_v6_labels.npy"


class _ArraysOnly(pickle.Unpickler):
    """The clean sets are published as pickles. This reader builds arrays and plain values, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in the old protocol.
            return str.encode
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which the official file does not")


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _ArraysOnly(file, encoding="latin1").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}


def _clean_domain(name: str, files: list[Path]) -> Domain | None:
    images, labels = [], []
    for file in filter(Path.is_file, files):
        try:
            batch = _unpickle(file)
            images.append(batch["data"].reshape(-1, 3, 32, 32))
            labels.append(check_labels(np.array(batch.get("fine_labels") or batch["labels"]), len(images[-1]), file))
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise DriftwiseError(f"{file} is not a batch of CIFAR: {error}. Download it again.") from error
    if not images:
        return None
    pixels = np.concatenate(images)
    return Domain(name, np.concatenate(labels), Numbered(name, range(len(pixels))), partial(_planar, pixels))


def _planar(pixels: np.ndarray, index: int) -> Image.Image:
    return Image.fromarray(pixels[index].transpose(1, 2, 0))


def _with_clean(domains: tuple[Domain, ...], folder: Path | None, count: int, title: str | None) -> Data:
    data = Data(
        domains,
        CLASSES if count == 10 else tuple(f"class {label}" for label in range(count)),
        benchmark=title,
        preprocessing=Preprocessing() if count == 10 else Preprocessing(mean=(0.5,), std=(0.5,)),
        order="shuffled",
    )
    if folder is None:
        return data
    if count == 100 and (folder / "meta").is_file():
        try:
            names = _unpickle(folder / "meta")["fine_label_names"]
        except Exception as error:
            raise DriftwiseError(f"{folder / 'meta'} is damaged: {error}. Download it again.") from error
        data = replace(data, classes=tuple(name.decode() if isinstance(name, bytes) else name for name in names))
    source = _clean_domain("train", [*sorted(folder.glob("data_batch_[1-5]")), folder / "train"])
    return replace(data, source=source, validation=_clean_domain("test", [folder / "test_batch", folder / "test"]))


def is_clean_cifar(path: Path) -> bool:
    return (path / "data_batch_1").is_file() or ((path / "train").is_file() and (path / "meta").is_file())


def read_clean_cifar(path: Path) -> Data:
    """The training set, as for `--source`. The test set can be named as the domain "test"."""
    count = 10 if (path / "data_batch_1").is_file() else 100
    data = _with_clean((), path, count, f"CIFAR-{count}")
    return replace(data, domains=(data.source,) if data.source else (), source=None)


def _corruption_files(path: Path) -> list[Path]:
    files = [path / f"{name}.npy" for name in CORRUPTIONS] if path.is_dir() else [path]
    return [file for file in files if file.suffix == ".npy" and file.stem in CORRUPTIONS and file.is_file()]


def _matches_corrupted(count: int, path: Path) -> bool:
    if not (files := _corruption_files(path)):
        return False
    folder = files[0].resolve().parent if path.is_file() else path.resolve()
    labels = files[0].with_name("labels.npy")
    hundred = "100-c" in folder.name.lower() or (labels.is_file() and np.any(load_array(labels) >= 10))
    return count == (100 if hundred else 10)


def _read_corrupted(count: int, path: Path, severity: int = 5) -> Data:
    check_severity(severity)
    files = _corruption_files(path)
    domains = []
    for file in files:
        whole = _array_domain(file.stem, file, file.with_name("labels.npy"), count)
        size, rest = divmod(len(whole), 5)
        if rest:
            raise DriftwiseError(f"{file} has {len(whole)} images, which are not five severities. Download it again.")
        domains.append(whole.take(np.arange(size * (severity - 1), size * severity)))
    data = _with_clean(tuple(domains), beside(files[0].parent, _CLEAN_FOLDERS[count]), count, f"CIFAR-{count}-C")
    return noting_parts(data, dict.fromkeys(CORRUPTIONS, 10_000))


def _array_domain(name: str, images: Path, labels: Path, count: int) -> Domain:
    if not labels.is_file():
        raise DriftwiseError(f"{labels} is missing. Put it beside {images.name}; they are published together.")
    array = ImageArray(images)
    numbers = check_labels(load_array(labels), len(array), images)
    if numbers.max() >= count:
        raise DriftwiseError(f"{labels} has the label {numbers.max()}, past {count - 1}. Download it again.")
    return Domain(name, numbers, Numbered(images.name, range(len(array))), array)


def _cifar101_file(path: Path) -> Path | None:
    if path.name == _CIFAR101_IMAGES:
        return path
    return first_existing([path / _CIFAR101_IMAGES, path / "datasets" / _CIFAR101_IMAGES])


def _read_cifar101(path: Path) -> Data:
    file = _cifar101_file(path) or path
    domain = _array_domain("cifar10.1", file, file.with_name(_CIFAR101_LABELS), 10)
    root = file.absolute().parents[1 if file.absolute().parent.name == "datasets" else 0]
    return noting_parts(_with_clean((domain,), beside(root, _CLEAN_FOLDERS[10]), 10, "CIFAR-10.1"), {domain.name: 2000})


def _clean_download(count: int, md5: str) -> Download:
    url = f"https://www.cs.toronto.edu/~kriz/cifar-{count}-python.tar.gz"
    return Download(url, f"md5:{md5}", unpacks=_CLEAN_FOLDERS[count])


def _corrupted(count: int, record: int, md5: str, clean: Download) -> Benchmark:
    name = f"CIFAR-{count}-C"
    archive = Download(f"https://zenodo.org/records/{record}/files/{name}.tar", f"md5:{md5}", unpacks=name)
    matches, read = partial(_matches_corrupted, count), partial(_read_corrupted, count)
    return Benchmark(name, name, matches, read, (archive, clean), options=("severity",))


_CLEAN_10 = _clean_download(10, "c58f30108f718f92721af3b95e74349a")
_CLEAN_100 = _clean_download(100, "eb9058c3a382ffc7106e4002c42a8d85")
_CIFAR101_URL = "https://raw.githubusercontent.com/modestyachts/CIFAR-10.1/master/datasets"
_CIFAR101_SHA256 = {
    _CIFAR101_IMAGES: "2997188e5816f5bd545dc77771b6227828c28146049fcecf3fa10775474cacc6",
    _CIFAR101_LABELS: "ae40beda001693674edc94d925ee8268cfe68905f8f9aff800c8dcdfcd6c9448",
}

CIFAR10C = _corrupted(10, 2535967, "56bf5dcef84df0e2308c6dcbcbbd8499", _CLEAN_10)
CIFAR100C = _corrupted(100, 3555552, "11f0ed0f1191edbf9fa23466ae6021d3", _CLEAN_100)
CIFAR101 = Benchmark(
    "CIFAR-10.1",
    "CIFAR-10.1",
    lambda path: _cifar101_file(path) is not None,
    _read_cifar101,
    (
        *(
            Download(f"{_CIFAR101_URL}/{name}", f"sha256:{sha256}", "CIFAR-10.1/datasets")
            for name, sha256 in _CIFAR101_SHA256.items()
        ),
        _CLEAN_10,
    ),
)
