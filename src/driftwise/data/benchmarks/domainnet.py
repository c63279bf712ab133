"""DomainNet-126: the 126 classes and four domains of DomainNet that AdaContrast's lists select."""

from pathlib import Path

from driftwise.data.benchmarks.base import LISTS_URL, Benchmark, noting_parts, read_labelled_list
from driftwise.data.collection import Data
from driftwise.data.downloads import Download
from driftwise.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from driftwise.data.readers.common import file_domain
from driftwise.errors import DriftwiseError

SIZES = {"real": 69_622, "painting": 30_042, "clipart": 18_523, "sketch": 24_147}
_CLASSES = 126
_FOLDER = "domainnet-126"
_SHA256 = {
    "real": "97b35851b7a01899e4b733a0e37e2f6c8eb8dcab39ad9c25dbb8b64fdb56bda5",
    "painting": "2d43a458723ca8d0b9cbc3d4c65355cfc51b0dc2c7ff6931ecef1e156205b9e7",
    "clipart": "39fae031d6f27ee93cb506ab4433da44d17bc1e1e449c471011c3f7b6e522d66",
    "sketch": "fd8be666b627d1e3519ce04d2b3d32998497f10ec53a0468db63d9bd59a5efbe",
}
_LISTS = {
    name: Download(f"{LISTS_URL}/datasets/domainnet126_lists/{name}_list.txt", f"sha256:{sha256}", _FOLDER)
    for name, sha256 in _SHA256.items()
}


def _matches(path: Path) -> bool:
    # Other data sets have a "real" or a "clipart" with such a list, but name their files otherwise.
    listed = any((path / download.name).is_file() for download in _LISTS.values())
    return listed and any(any((path / name).glob(f"*/{name}_*")) for name in SIZES)


def _read(path: Path) -> Data:
    names: dict[int, str] = {}
    domains = []
    for domain, download in _LISTS.items():
        file = path / download.name
        if not file.is_file():
            if (path / domain).is_dir():
                raise DriftwiseError(f"The list of DomainNet-126's {domain} is missing. Put {download.url} in {path}.")
            continue
        rows = read_labelled_list(file, "real/bird/real_032_000265.jpg 11", _CLASSES)
        # The labels do not follow the sorted names, so the names are taken from the lists.
        for item, label in rows:
            if names.setdefault(label, item.split("/")[-2]) != item.split("/")[-2]:
                raise DriftwiseError(f"{file} gives {item} the label of '{names[label]}'. Use {download.url}.")
        if rows := [(item, label) for item, label in rows if (path / item).is_file()]:
            domains.append(file_domain(domain, path, [item for item, _ in rows], [label for _, label in rows]))
    data = Data(
        tuple(domains),
        tuple(names.get(label, f"class {label}") for label in range(_CLASSES)),
        benchmark="DomainNet-126",
        preprocessing=Preprocessing((224, 224), resize=(256, 256), mode="squash", mean=IMAGENET_MEAN, std=IMAGENET_STD),
        order="shuffled",
    )
    return noting_parts(data, SIZES)


DOMAINNET126 = Benchmark(
    "DomainNet-126",
    _FOLDER,
    _matches,
    _read,
    (
        *_LISTS.values(),
        *(
            Download(f"http://csr.bu.edu/ftp/visda/2019/multi-source/{name}.zip", None, _FOLDER, name.split("/")[-1])
            for name in ("real", "groundtruth/painting", "groundtruth/clipart", "sketch")
        ),
    ),
)
