"""Looking at a run's images apart from the stream: trying them beforehand, and keeping samples for the report."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from driftwise.core.files import atomic_write
from driftwise.data import Domain, Preprocessing
from driftwise.data.images import size_of, to_pil
from driftwise.data.stream import in_background
from driftwise.runs.results import SAMPLES_FOLDER
from driftwise.runs.setup import Setup

Progress = Callable[[str, int, int], None]
"""Called with a title, the number of images done and their total."""

MOST_TRIED = 20_000
_SAMPLES_PER_DOMAIN = 6
_MOST_SAMPLED_DOMAINS = 40
_SAMPLE_SIZE = (160, 160)


def try_images(setup: Setup, progress: Progress) -> str | None:
    """Decode each image once (past `MOST_TRIED`, an even sample), so that a bad file stops a run before it starts.

    For masks and boxes, returns a note of how much is not scored, in which a misreading shows.
    """
    # Corrupted copies of a domain share its files.
    domains = {each.load: each for each in (*setup.data.domains, setup.data.source, setup.probe) if each is not None}
    share = min(1, MOST_TRIED / sum(map(len, domains.values())))
    counts = {
        domain: min(setup.run.data.limit or len(domain), round(share * len(domain))) for domain in domains.values()
    }
    chunks = [
        (domain, rows)
        for domain, count in counts.items()
        for rows in np.array_split(_spaced(domain, count), 1 + count // 32)
    ]
    totals = np.zeros(3, np.int64)
    with closing(in_background(partial(_decode, *chunk) for chunk in chunks)) as decoded:
        for found in decoded:
            totals += found
            progress("Checking images", int(totals[0]), sum(counts.values()))
    _, unscored, every = totals.tolist()
    if not unscored:
        return None
    if setup.model.task == "detection":
        return f"{unscored:,} of {every:,} boxes ({unscored / every:.1%}) go unscored: ignored, crowds or difficult."
    return f"{unscored / every:.1%} of the masks' pixels go unscored: ignored classes, or 255."


def write_samples(folder: Path, domains: Iterable[Domain], preprocessing: Preprocessing) -> list[dict[str, Any]]:
    """Save a few images of each domain as the model gets them, and list them."""
    samples: list[dict[str, Any]] = []
    for domain in list(domains)[:_MOST_SAMPLED_DOMAINS]:
        for index in _spaced(domain, _SAMPLES_PER_DOMAIN).tolist():
            picture = to_pil(domain.image(index, preprocessing))
            filter_ = Image.Resampling.NEAREST if max(picture.size) < 64 else Image.Resampling.LANCZOS
            name = f"{len(samples):03d}.jpg"
            with atomic_write(folder / SAMPLES_FOLDER / name) as temporary:
                ImageOps.contain(picture, _SAMPLE_SIZE, filter_).save(temporary, "JPEG", quality=85)
            label = int(domain.labels[index])
            samples.append({"file": name, "domain": domain.name, "item": domain.items[index], "label": label})
    return samples


def _spaced(domain: Domain, count: int) -> np.ndarray:
    return np.linspace(0, len(domain) - 1, min(count, len(domain))).round().astype(int)


def _decode(domain: Domain, rows: np.ndarray) -> np.ndarray:
    """The number of images, of their pixels or boxes that are not scored, and of all."""
    totals = np.array([len(rows), 0, 0])
    for row in rows.tolist():
        picture = domain.load(row)
        if domain.annotations is not None:
            totals[1:] += domain.annotations[row].unscored(domain.annotations[row].read(size_of(picture)))
    return totals
