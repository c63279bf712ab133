"""Corruptions of clean images (Hendrycks and Dietterich, 2019), for those who have no shifted data yet."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from natsort import natsorted, ns
from PIL import Image

from driftwise.data.domain import Domain, generator
from driftwise.data.images import Picture, to_pil
from driftwise.data.text import name_key, split_names
from driftwise.errors import DriftwiseError, require

GROUPS = {
    "noise": ("gaussian_noise", "shot_noise", "impulse_noise"),
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    "weather": ("snow", "frost", "fog", "brightness"),
    "digital": ("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
}
CORRUPTIONS = tuple(name for group in GROUPS.values() for name in group)
EXTRA_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
_CHOICES = {"all": CORRUPTIONS, **GROUPS, **{name: (name,) for name in ("clean", *CORRUPTIONS, *EXTRA_CORRUPTIONS)}}
_SMALLEST_SIDE = 32


def in_usual_order(names: Iterable[str]) -> list[str]:
    """Domains' names: "clean" and corruptions in the papers' order, then the others in natural order."""
    rank = {name_key(name): index for index, name in enumerate(("clean", *CORRUPTIONS, *EXTRA_CORRUPTIONS))}
    ordered = natsorted(sorted(names), alg=ns.IGNORECASE)
    # "fog" and "snow" among "rain" and "sun" are weather, not the benchmark.
    if 2 * sum(name_key(name) in rank for name in ordered) <= len(ordered):
        return ordered
    return sorted(ordered, key=lambda name: rank.get(name_key(name), len(rank)))


def parse_corruptions(text: str | Sequence[str]) -> list[tuple[str, int]]:
    """(name, severity) pairs from text such as "all", "clean,fog,noise:3" or "snow:1-5"."""
    pairs = []
    for part in split_names(text):
        name, _, severity = part.partition(":")
        names = _CHOICES.get(name_key(name).replace(" ", "_"))
        if names is None:
            raise DriftwiseError(f"There is no corruption '{name}'. Choose from: {', '.join(_CHOICES)}.")
        if not (match := re.fullmatch(r"\s*([1-5])(?:-([1-5]))?", severity or "5")):
            raise DriftwiseError(f"'{part}': a severity is 1 to 5, as in {name}:3, or a range, as in {name}:1-5.")
        first, last = int(match[1]), int(match[2] or match[1])
        step = 1 if last >= first else -1
        pairs += [(name, level) for name in names for level in range(first, last + step, step)]
    if not pairs:
        raise DriftwiseError("No corruption is named. Write 'all', or names such as 'fog,snow:3'.")
    return pairs


def corrupt(domains: Sequence[Domain], text: str | Sequence[str], seed: int) -> tuple[Domain, ...]:
    """One domain for each clean domain and corruption."""
    pairs = parse_corruptions(text)
    require("imagecorruptions", "corruptions")
    severities = Counter(name for name, _ in set(pairs))
    visits: Counter[str] = Counter()
    corrupted = []
    for domain in domains:
        for name, severity in pairs:
            title = name if severities[name] == 1 else f"{name}-{severity}"
            title = title if len(domains) == 1 else f"{domain.name}/{title}"
            visits[title] += 1
            title = title if visits[title] == 1 else f"{title} ({visits[title]})"
            effect = domain.effect if name == "clean" else Corruption(name, severity, seed, domain.effect)
            corrupted.append(replace(domain, name=title, effect=effect))
    return tuple(corrupted)


@dataclass(frozen=True)
class Corruption:
    """Gives the same pixels for the same image and seed, whatever the order and whichever thread asks."""

    name: str
    severity: int
    seed: int
    after: Callable[[Picture, str], Picture] | None = None

    def __call__(self, picture: Picture, item: str) -> Picture:
        image = to_pil(self.after(picture, item) if self.after else picture)
        size = image.size
        if min(size) < _SMALLEST_SIDE:
            image = image.resize((max(size[0], _SMALLEST_SIDE), max(size[1], _SMALLEST_SIDE)))
        seed = int(generator(self.seed, self.name, self.severity, item).integers(2**31))
        own_seed = {"seed": seed} if self.name in ("impulse_noise", "glass_blur") else {}
        result = _with_own_generator(seed)[self.name](image, self.severity, **own_seed)
        return Image.fromarray(np.asarray(result).astype(np.uint8)).resize(size)


def _with_own_generator(seed: int) -> dict[str, Any]:
    """The package's functions, bound to a NumPy whose `random` is private.

    They draw from NumPy's global generator. Seeding and restoring that would race with the user's own draws,
    since images load in the background.
    """
    module = require("imagecorruptions.corruptions", "corruptions")
    namespace = {**vars(module), "np": SimpleNamespace(**{**vars(np), "random": np.random.RandomState(seed)})}
    for name, value in vars(module).items():
        if isinstance(value, FunctionType) and value.__module__ == module.__name__:
            namespace[name] = FunctionType(value.__code__, namespace, name, value.__defaults__)
    return namespace
