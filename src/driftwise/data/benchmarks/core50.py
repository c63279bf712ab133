"""CORe50: fifty objects, filmed in eleven sessions."""

from pathlib import Path

from driftwise.data.benchmarks.base import Benchmark, beside, image_names, noting_parts, read_labelled_list
from driftwise.data.collection import Data
from driftwise.data.downloads import Download
from driftwise.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from driftwise.data.readers.common import file_domain

SESSIONS = tuple(f"s{number}" for number in range(1, 12))
CLASSES = tuple(f"o{number}" for number in range(1, 51))
_LISTS = ("train_batch_07_filelist.txt", "test_filelist.txt")


def _matches(path: Path) -> bool:
    sessions = [path] if path.name in SESSIONS else [path / session for session in SESSIONS]
    return any(any(session.glob("o[0-9]*/C_*.png")) for session in sessions)


def _read(path: Path) -> Data:
    root, sessions = (path.parent, [path.name]) if path.name in SESSIONS else (path, list(SESSIONS))
    present = {
        f"{session}/{name}/{file}": label
        for session in sessions
        for label, name in enumerate(CLASSES)
        for file in image_names(root / session / name)
    }
    # The lists fix the images' order, on which the seeded validation split depends.
    if lists := beside(root, "batches_filelists/NI_cum/run0", "NI_cum/run0"):
        rows = [row for name in _LISTS for row in read_labelled_list(lists / name, "s1/o1/C_01_01_000.png 0", 50)]
        present = {file: label for file, label in rows if file in present}
    files = {session: [file for file in present if file.startswith(f"{session}/")] for session in sessions}
    data = Data(
        tuple(file_domain(name, root, own, [present[file] for file in own]) for name, own in files.items() if own),
        CLASSES,
        benchmark="CORe50",
        preprocessing=Preprocessing(mean=IMAGENET_MEAN, std=IMAGENET_STD),
        order="shuffled",
    ).noting(None if lists else "CORe50's batches_filelists are not beside it, so its files are taken in sorted order.")
    return noting_parts(data, dict.fromkeys(SESSIONS), 164_866)


CORE50 = Benchmark(
    "CORe50",
    "core50_128x128",
    _matches,
    _read,
    (
        Download(
            "http://bias.csr.unibo.it/maltoni/download/core50/core50_128x128.zip",
            "md5:745f3373fed08d69343f1058ee559e13",
            unpacks="core50_128x128",
        ),
        Download(
            "https://vlomonaco.github.io/core50/data/batches_filelists.zip",
            "md5:e3297508a8998ba0c99a83d6b36bde62",
            unpacks="batches_filelists",
        ),
    ),
)
