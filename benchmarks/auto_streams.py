"""The streams on which `auto` is measured. See docs/auto.md."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from driftwise.data import Data, Domain, read
from driftwise.data.domain import generator
from driftwise.data.images import to_pil
from driftwise.models import load_model


@dataclass(frozen=True)
class Case:
    model: str
    data: Callable[[Path], Data]
    order: str


@cache
def model_of(root, name):
    if name == "resnet20":
        return load_model("builtin:resnet20", root / "cifar10/resnet20.safetensors")
    return load_model(name if ":" in name else str(root / f"models/{name}.safetensors"))


def cifar(root, name="test.npz"):
    return replace(read(root / "cifar10" / name), source=read(root / "cifar10/train.npz").joined())


def corrupted(root):
    return cifar(root, "corrupted")


def fresh_cifar(root, corruptions="clean", count=1000):
    """Test images that the stored corruptions do not use."""
    data = cifar(root)
    return replace(data, domains=(data.joined().take(range(5000 - count, 5000)),)).corrupted(corruptions)


def camvid(root):
    return read(root / "camvid").select("0006R0,0001TP,Seq05VD", source="0016E5")


def pacs(root, domains="art_painting,cartoon,sketch"):
    data = read(root / "pacs").select(domains, source="photo")
    return replace(data, source=data.source.split(2020)[0])


def pacs_photos(root):
    """The tenth of the photographs that the model was not trained on."""
    data = read(root / "pacs").select(source="photo")
    trained, unseen = data.source.split(2020)
    return replace(data, source=trained, domains=(unseen,))


def photos(root, corruptions, count=200):
    """Half of the photographs are the source data, and the others the stream."""
    data = read(root / "photos/labels.csv")
    every = data.joined()
    halves = {"source": every.take(range(200)), "domains": (every.take(range(200, 200 + count)),)}
    return replace(data, **halves).corrupted(corruptions)


def _night(x, random):
    return 0.35 * x**1.8 * [1.0, 0.85, 1.2] + random.normal(0, 0.025, x.shape)


def _sodium_lamp(x, random):
    return x.mean(2, keepdims=True) * [0.9, 0.55, 0.1] + 0.05


def _interference(x, random):
    rows = np.arange(len(x))[:, None, None]
    return x + 0.2 * np.sin(2.2 * rows + random.uniform(0, 2 * np.pi))


def _shake(x, random):
    return sum(np.roll(x, (step, step), (0, 1)) for step in range(-2, 3)) / 5


def _camera_fault(fault, picture, item):
    x = fault(np.asarray(to_pil(picture)) / 255, generator(0, fault.__name__, item))
    return Image.fromarray((255 * x.clip(0, 1)).round().astype(np.uint8))


def with_faults(data, domain: Domain):
    faults = (_night, _sodium_lamp, _interference, _shake)
    return replace(
        data, domains=tuple(replace(domain, name=f.__name__[1:], effect=partial(_camera_fault, f)) for f in faults)
    )


def faulty_cifar(root):
    return with_faults(data := fresh_cifar(root), data.domains[0])


def faulty_pacs(root):
    return with_faults(data := pacs_photos(root), data.domains[0])


def _frame(domain, index):
    """The camera trembles by up to a sixteenth of the picture, and has a little sensor noise."""
    x, random = np.asarray(to_pil(domain.load(index))), generator(0, "frame", index)
    reach = len(x) // 16
    top, left = random.integers(0, 2 * reach + 1, 2)
    x = np.pad(x, ((reach, reach), (reach, reach), (0, 0)), "reflect")[top : top + x.shape[0], left : left + x.shape[1]]
    return Image.fromarray((x + random.normal(0, 2, x.shape)).clip(0, 255).round().astype(np.uint8))


def filmed(load, images, frames, root):
    """As in a video, each of a domain's first images stays in view for many frames."""

    def film(domain):
        shots = domain.take(generator(0, "shots").permutation(len(domain))[:images].repeat(frames))
        return replace(shots, load=partial(_frame, shots))

    data = load(root)
    return replace(data, domains=tuple(map(film, data.domains)))


ONE_RUN_A_CLASS = "runs:1000000"
RESNET50, VIT = "timm:resnet50.a1_in1k", "hf:google/vit-base-patch16-224"
PHOTO_CORRUPTIONS = "gaussian_noise,defocus_blur,fog,contrast,jpeg_compression"

GAUNTLET = {
    **{name: Case("resnet20", corrupted, f"orders.npz:{name}") for name in ("corrupted_shuffled", "corrupted_bursty")},
    **{
        name: Case("resnet20", cifar, f"orders.npz:{name}")
        for name in ("clean_shuffled", "clean_bursty", "clean_skewed")
    },
    "camvid": Case("camvid", camvid, "given"),
    "pacs": Case("pacs", pacs, "shuffled"),
}
DEVELOPMENT = {
    "clean_long_runs": Case("resnet20", cifar, ONE_RUN_A_CLASS),
    "corrupted_long_runs": Case("resnet20", corrupted, f"{ONE_RUN_A_CLASS},first:600"),
    "corrupted_gradual": Case("resnet20", corrupted, "shuffled,first:500,gradual"),
    "corrupted_mixed": Case("resnet20", corrupted, "shuffled,first:300,mixed"),
    "corrupted_laps": Case("resnet20", corrupted, "laps:20,orders.npz:corrupted_shuffled"),
    "clean_filmed": Case("resnet20", partial(filmed, cifar, 150, 25), "given"),
    "corrupted_filmed": Case("resnet20", partial(filmed, corrupted, 40, 15), "given"),
    "mild": Case(
        "resnet20", partial(fresh_cifar, corruptions="noise:1,fog:1,brightness:1,pixelate:1", count=500), "shuffled"
    ),
    "photos_resnet50": Case(RESNET50, partial(photos, corruptions=PHOTO_CORRUPTIONS), "shuffled"),
    "photos_vit": Case(VIT, partial(photos, corruptions=PHOTO_CORRUPTIONS, count=60), "shuffled"),
}
HELD_OUT = {
    "faults": Case("resnet20", faulty_cifar, "shuffled"),
    "faults_long_runs": Case("resnet20", faulty_cifar, ONE_RUN_A_CLASS),
    "faults_resnet18": Case("pacs", faulty_pacs, "laps:2,shuffled"),
    "thickening": Case(
        "resnet20", partial(fresh_cifar, corruptions="clean,speckle_noise:1-5", count=500), "shuffled,gradual"
    ),
    "unshifted_resnet18_long_runs": Case("pacs", pacs_photos, f"laps:3,{ONE_RUN_A_CLASS}"),
    "unshifted_resnet18_filmed": Case("pacs", partial(filmed, pacs_photos, 40, 60), "given"),
    "pacs_long_runs": Case("pacs", pacs, f"shuffled,first:700,{ONE_RUN_A_CLASS}"),
}
STREAMS = GAUNTLET | DEVELOPMENT | HELD_OUT


def open_case(root, name, seed=0, limit=None):
    """The model, its source data and the stream."""
    case = STREAMS[name]
    model = model_of(root, case.model)
    data = case.data(root).for_model(model.classes, model.num_classes)
    order = case.order.replace("orders.npz", str(root / "cifar10/orders.npz")) + (f",first:{limit}" if limit else "")
    return model, data.source, data.stream(order, seed)
