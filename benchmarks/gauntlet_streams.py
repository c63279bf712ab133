"""The streams on which `auto` is measured. docs/auto.md describes them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gauntlet_models import PROBE_SIZE, TIMM_NAMES, Images, cifar, images, joined, probe, seeded, trained
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.data.corruptions import CORRUPTIONS


class Part(NamedTuple):
    name: str
    images: Images
    scored: Tensor | bool = True
    """Which of the images count."""
    restart: bool = False
    """Whether the adapter is reset before this part."""


class Stream(NamedTuple):
    model: nn.Module
    source: Images
    parts: list[Part]


DOMAINS = {
    "office": ("amazon", "caltech", "dslr", "webcam"),
    "pacs": ("photo", "art_painting", "cartoon", "sketch"),
    "solar": ("mono", "poly"),
}
PER_DOMAIN = 400


# Orders.


def in_runs(shown: Images, seed: int, mean_length: int = 40) -> Images:
    ordered = shown.take(shown.labels.argsort(stable=True))
    cuts = (torch.rand(len(ordered.labels) - 1, generator=seeded(seed)) < 1 / mean_length) | (ordered.labels.diff() > 0)
    runs = torch.arange(len(ordered.labels)).tensor_split(cuts.nonzero()[:, 0] + 1)
    return ordered.take(torch.cat([runs[index] for index in torch.randperm(len(runs), generator=seeded(seed))]))


def few_classes(shown: Images, seed: int, count: int = 3) -> Images:
    classes = shown.labels.unique()
    return shown.take(torch.isin(shown.labels, classes[torch.randperm(len(classes), generator=seeded(seed))[:count]]))


def one_class(make: Callable[[Path, int], Stream], count: int, root: Path, seed: int) -> Stream:
    """A camera that only ever sees one class. The adapter starts anew for each class, and the domains take turns."""
    model, source, parts = make(root, seed)
    shown = [(parts[label % len(parts)], label) for label in source.labels.unique()]
    rows = [(part.images.labels == label).nonzero()[:count, 0] for part, label in shown]
    return Stream(
        model,
        source,
        [Part("one class", part.images.take(own), True, True) for (part, _), own in zip(shown, rows, strict=True)],
    )


def as_pixels(x: Tensor) -> Tensor:
    return x.clamp(0, 255).round().byte()


def film(shots: Images, light: Tensor, seed: int) -> Images:
    """Each shot for as many frames as `light` is long. The camera trembles, and its sensor has noise."""
    frames, reach, draws = shots.take(torch.arange(len(shots.labels)).repeat_interleave(len(light))), 1, seeded(seed)
    padded, size = F.pad(frames.pixels.float(), [reach] * 4, "reflect"), frames.pixels.shape[-1]
    corners = torch.randint(2 * reach + 1, (len(padded), 2), generator=draws)
    x = torch.stack([frame[:, i : i + size, j : j + size] for frame, (i, j) in zip(padded, corners, strict=True)])
    light = light.repeat(len(shots.labels)).view(-1, 1, 1, 1)
    return Images(as_pixels(x * light + 6 * (1 - light) + 3 * torch.randn(x.shape, generator=draws)), frames.labels)


# ResNet-20 on CIFAR-10.


def on_cifar(root: Path, parts: list[Part]) -> Stream:
    return Stream(trained(root, "resnet20"), cifar(root, "train"), parts)


def fixed_order(order: str, root: Path, seed: int) -> Stream:
    rows = np.load(root / "cifar10/orders.npz")[order]
    files = {name: f"corrupted/{name}" for name in CORRUPTIONS} if len(rows) > 1 else {"clean": "test"}
    return on_cifar(root, [Part(n, cifar(root, f).take(r)) for (n, f), r in zip(files.items(), rows, strict=True)])


def odd_ones(root: Path, seed: int) -> Stream:
    every = cifar(root, "test").shuffled(seed)
    rows = every.labels[:4000].argsort(stable=True)
    replaced = torch.rand(len(rows), generator=seeded(seed)) < 0.05
    rows[replaced] = 4000 + torch.arange(int(replaced.sum()))
    return on_cifar(root, [Part("odd ones", every.take(rows), replaced)])


def interrupted(light: Tensor, scenes: int, root: Path, seed: int) -> Stream:
    """A still camera on one scene, whose light goes and comes back. Only the last 50 frames count."""
    light, shots = torch.cat([torch.ones(50), light, torch.ones(50)]), cifar(root, "test").shuffled(seed, scenes)
    after = torch.arange(len(light)) >= len(light) - 50
    return on_cifar(root, [Part("after", film(shots.take([row]), light, seed), after, True) for row in range(scenes)])


def static(root: Path, seed: int) -> Stream:
    """Low contrast, with a frame of static or a white flash after each 200 images."""
    shown = cifar(root, "corrupted/contrast").shuffled(seed)
    rows = torch.arange(len(shown.labels))
    shown.pixels[200::200] = torch.randint(256, shown.pixels[200::200].shape, generator=seeded(seed)).byte()
    shown.pixels[400::400] = 255 - shown.pixels[400::400] // 32
    return on_cifar(root, [Part("contrast", shown, (rows % 200 > 0) & (rows > 200))])


def filmed(names: tuple[str, ...], root: Path, seed: int) -> Stream:
    shots = {name: cifar(root, name).shuffled(seed, 160 // len(names)) for name in names}
    return on_cifar(root, [Part(name, film(each, torch.ones(20), seed)) for name, each in shots.items()])


def with_camera_faults(shown: Images, seed: int) -> dict[str, Images]:
    x, draws = shown.pixels / 255, seeded(seed)
    rows, phases = torch.arange(x.shape[2])[:, None], 6.28 * torch.rand(len(x), 1, 1, 1, generator=draws)
    night = 0.35 * x**1.8 * torch.tensor([1.0, 0.85, 1.2]).view(3, 1, 1) + 0.025 * torch.randn(x.shape, generator=draws)
    faulty = {
        "night": night,
        "sodium lamp": x.mean(1, keepdim=True) * torch.tensor([0.9, 0.55, 0.1]).view(3, 1, 1) + 0.05,
        "interference": x + 0.2 * torch.sin(2.2 * rows + phases),
        "shake": sum(x.roll((step, step), (2, 3)) for step in range(-2, 3)) / 5,
        "clean again": x,
    }
    return {name: Images(as_pixels(255 * each), shown.labels) for name, each in faulty.items()}


def camera_faults(order: Callable[[Images, int], Images] | None, root: Path, seed: int) -> Stream:
    faulty = with_camera_faults(cifar(root, "test").take(slice(1500, None)).shuffled(seed, 600), seed)
    return on_cifar(root, [Part(name, order(each, seed) if order else each) for name, each in faulty.items()])


def with_overlay(kind: str, shown: Images, seed: int) -> Images:
    x, draws = shown.pixels.clone(), seeded(seed)
    place = torch.arange(32) - 15.5
    if kind == "bars":
        x[:, :, place.abs() > 13] = 0
    elif kind == "corners":
        x[:, :, place[:, None].hypot(place) > 16] = 0
    elif kind == "clock":
        digits = (torch.rand(1, 1, 2, 10, generator=draws) > 0.5).repeat(len(x), 1, 1, 1)
        digits[..., -2:] = torch.rand(len(x), 1, 2, 2, generator=draws) > 0.5
        x[:, :, 1:3, 1:11].masked_fill_(digits, 255)
    elif kind == "logo":
        x[:, :, -6:-2, -8:-2] = torch.tensor([230, 20, 40]).byte().view(3, 1, 1)
    elif kind == "letterbox":
        for image, width in zip(x, torch.randint(-4, 5, (len(x),), generator=draws), strict=True):
            (image if width > 0 else image.mT)[:, place.abs() > 16 - width.abs()] = 0
    return Images(x, shown.labels)


def overlaid(kind: str, light: str, root: Path, seed: int) -> Stream:
    """300 images in poor light, with an overlay that the source images lack. Any other `kind` is none."""
    shown = cifar(root, "corrupted/contrast" if light == "contrast" else "test").shuffled(seed, 300)
    gain, offset = {"contrast": (1, 0), "haze": (0.25, 153), "night": (0.15, 0)}[light]
    shown = Images(as_pixels(gain * shown.pixels.float() + offset), shown.labels)
    return on_cifar(root, [Part(light, with_overlay(kind, shown, seed))])


def mixed(root: Path, seed: int) -> Stream:
    parts = [cifar(root, f"corrupted/{name}").shuffled(seed + i, 150) for i, name in enumerate(CORRUPTIONS)]
    return on_cifar(root, [Part("all at once", joined(parts).shuffled(seed))])


# Fine-tuned and published ResNets.


def camvid(root: Path, seed: int) -> Stream:
    drives = [Part(name, images(root, "camvid", name, 64)) for name in ("0016E5", "0006R0", "0001TP", "Seq05VD")]
    return Stream(trained(root, "camvid"), drives[0].images, drives[1:])


def pacs(root: Path, seed: int) -> Stream:
    photos, *others = (Part(name, images(root, "pacs", name, 96).shuffled(seed)) for name in DOMAINS["pacs"])
    learnt = np.random.RandomState(2020).permutation(len(photos.images.labels))[:1503]
    return Stream(trained(root, "pacs"), images(root, "pacs", "photo", 96).take(learnt), others)


def imagenet(backbone: str, corruptions: tuple[str, ...], root: Path, seed: int) -> Stream:
    """A thousand classes, and 200 source images."""
    shown = {name: images(root, "photos/labels.csv", None, 128, name) for name in corruptions}
    parts = [Part(name, each.take(slice(200, None)).shuffled(seed)) for name, each in shown.items()]
    source = images(root, "photos/labels.csv", None, 128).take(slice(200))
    return Stream(trained(root, f"timm:{TIMM_NAMES[backbone]}"), source, parts)


# Probes: a new head on a frozen backbone.


def probed(
    data: str,
    home: str,
    backbone: str,
    root: Path,
    seed: int,
    order: Callable[[Images, int], Images] | None = None,
    sources: int = 600,
    unshifted: bool = False,
) -> Stream:
    own = images(root, data, home).shuffled(0)
    source = own.take(slice(sources))
    others = {name: images(root, data, name) for name in DOMAINS[data] if name != home}
    shown = {home: own.take(slice(sources, None))} if unshifted else others
    count = 2 * PER_DOMAIN if len(shown) == 1 else PER_DOMAIN
    if order is few_classes:
        shown, order = {name: few_classes(each, seed) for name, each in shown.items()}, None
    cut = {name: each.shuffled(seed, count) for name, each in shown.items()}
    parts = [Part(name, order(each, seed) if order else each) for name, each in cut.items()]
    return Stream(probe(root, backbone, source, f"{data}-{home}-{sources}"), source, parts)


def many_classes(only: int | None, root: Path, seed: int) -> Stream:
    """108 classes: the 27 of three data sets, each in four rotations. There are 8 source images of each."""

    def turned(office: str, pacs: str, small: str, each: int) -> Images:
        tiny = cifar(root, small).take(slice(1500))
        tiny = Images(as_pixels(F.interpolate(tiny.pixels.float(), PROBE_SIZE, mode="bicubic")), tiny.labels)
        sets = zip((0, 10, 17), (images(root, "office", office), images(root, "pacs", pacs), tiny), strict=True)
        upright = joined(Images(own.pixels, own.labels + first) for first, own in sets).shuffled(0)
        upright = upright.take(torch.cat([(upright.labels == k).nonzero()[:each, 0] for k in range(27)]))
        return joined(Images(upright.pixels.rot90(turn, (2, 3)), upright.labels + 27 * turn) for turn in range(4))

    source, shown = turned("amazon", "photo", "train", 8), turned("caltech", "art_painting", "test", 100)
    shown = few_classes(shown, seed, only) if only else shown
    return Stream(probe(root, "resnet18", source, "108"), source, [Part("shifted", shown.shuffled(seed, 800))])


_DUSK = torch.linspace(1, 0, 30)
_ORDERS = ("corrupted_shuffled", "corrupted_bursty", "clean_shuffled", "clean_bursty", "clean_skewed")

FIRST = {name: partial(fixed_order, name) for name in _ORDERS} | {"camvid": camvid, "pacs": pacs}
WIDE = {
    "office_amazon": partial(probed, "office", "amazon", "resnet18"),
    "office_webcam": partial(probed, "office", "webcam", "resnet18"),
    "office_amazon_dino": partial(probed, "office", "amazon", "dino"),
    "pacs_cartoon": partial(probed, "pacs", "cartoon", "resnet18"),
    "pacs_photo_dino": partial(probed, "pacs", "photo", "dino"),
    "solar_mono": partial(probed, "solar", "mono", "resnet18"),
    "solar_poly": partial(probed, "solar", "poly", "resnet18"),
    "odd_ones": odd_ones,
    "blackout": partial(interrupted, torch.zeros(40), 12),
    "night": partial(interrupted, torch.cat([_DUSK, torch.zeros(200), _DUSK.flip(0)]), 8),
    "static": static,
    "office_unshifted": partial(probed, "office", "amazon", "resnet18", unshifted=True),
    "office_in_runs": partial(probed, "office", "amazon", "resnet18", order=in_runs),
    "office_50_sources": partial(probed, "office", "amazon", "resnet18", sources=50),
    "classes_108": partial(many_classes, None),
    "classes_5_of_108": partial(many_classes, 5),
    "filmed": partial(filmed, ("test", "corrupted/fog", "corrupted/pixelate", "corrupted/jpeg_compression")),
    "corrupted_one_class": partial(one_class, FIRST["corrupted_shuffled"], 200),
    "pacs_one_class": partial(one_class, pacs, 120),
    "cartoon_one_class": partial(one_class, partial(probed, "pacs", "cartoon", "resnet18"), 100),
    "office_caltech": partial(probed, "office", "caltech", "resnet18"),
    "office_caltech_3_classes": partial(probed, "office", "caltech", "resnet18", order=few_classes),
    "office_dslr_resnet50": partial(probed, "office", "dslr", "resnet50"),
    "pacs_art_in_runs": partial(probed, "pacs", "art_painting", "resnet18", order=in_runs),
    "pacs_art_unshifted": partial(probed, "pacs", "art_painting", "resnet18", unshifted=True),
    "pacs_sketch_35_sources": partial(probed, "pacs", "sketch", "resnet18", sources=35),
    "solar_poly_dino": partial(probed, "solar", "poly", "dino"),
    "solar_unshifted": partial(probed, "solar", "poly", "resnet18", unshifted=True),
    "imagenet": partial(imagenet, "resnet18", ("gaussian_noise:3", "jpeg_compression", "clean")),
    "camera_faults": partial(camera_faults, None),
    "camera_faults_in_runs": partial(camera_faults, in_runs),
    "corruptions_mixed": mixed,
}
OVERLAYS = {
    f"{light}_{kind}": partial(overlaid, kind, light)
    for light, kinds in (("contrast", ("bars", "letterbox")), ("haze", ("corners",)), ("night", ("clock", "logo")))
    for kind in ("plain", *kinds)
}
# Other backbones. Do not tune on these. docs/auto.md and docs/assess.md each name one rule that rests on them.
SET_ASIDE = {
    "office_webcam_mobilenet": partial(probed, "office", "webcam", "mobilenet"),
    "office_amazon_vit": partial(probed, "office", "amazon", "vit"),
    "office_dslr_efficientnet_3_classes": partial(probed, "office", "dslr", "efficientnet", order=few_classes),
    "pacs_art_efficientnet": partial(probed, "pacs", "art_painting", "efficientnet"),
    "pacs_cartoon_convnext": partial(probed, "pacs", "cartoon", "convnext"),
    "pacs_photo_vit_in_runs": partial(probed, "pacs", "photo", "vit", order=in_runs),
    "pacs_sketch_mobilenet_unshifted": partial(probed, "pacs", "sketch", "mobilenet", unshifted=True),
    "solar_mono_efficientnet": partial(probed, "solar", "mono", "efficientnet"),
    "solar_poly_mobilenet": partial(probed, "solar", "poly", "mobilenet"),
    "imagenet_mobilenet": partial(imagenet, "mobilenet", ("contrast:3", "defocus_blur:2", "clean")),
}
STREAMS: dict[str, Callable[[Path, int], Stream]] = FIRST | WIDE | OVERLAYS | SET_ASIDE
