"""Assessing a folder, a manifest, a video or a camera."""

import copy
import io
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from driftwise.data import Unlabelled
from driftwise.data.camera import Camera, is_camera
from driftwise.data.images import to_pil
from driftwise.data.readers.manifest import MANIFEST_SUFFIXES
from driftwise.data.stream import check_batch_size
from driftwise.deploy.adaptation import Adaptation, adapter_arguments
from driftwise.deploy.assess.comparison import Comparison
from driftwise.deploy.assess.conclusion import conclude
from driftwise.deploy.assess.field_images import folder_of, in_class_folders, without_class_order
from driftwise.deploy.assess.folder import Record, picture_name
from driftwise.deploy.assess.orders import over_orders
from driftwise.errors import DriftwiseError
from driftwise.models import Classifier
from driftwise.runs.overlays import with_overlay
from driftwise.runs.samples import Progress
from driftwise.runs.spreadsheet import storable
from driftwise.tasks.placement import Placement

_PICTURE_SIZE = (320, 320)
_MAGENTA = torch.tensor([1.0, 0.0, 1.0])[:, None, None]


def open_images(data: str, source: str | None, columns: str | None, out: Path, frames: int) -> Unlabelled | Camera:
    columns = None if source and not data.lower().endswith(MANIFEST_SUFFIXES) else columns
    images = Camera(data, frames) if is_camera(data) else Unlabelled(data, columns=columns)
    for flag, given in (("--data", data), ("--source", source)):
        if given and out.resolve().is_relative_to(Path(given).expanduser().resolve()):
            raise DriftwiseError(f"--out lies within {flag}, where its pictures would be read next time. Move it out.")
    return images


def assess_files(
    model: Classifier,
    images: Unlabelled | Camera,
    how: Adaptation,
    *,
    batch_size: int | None = None,
    label_count: int = 50,
    shuffle: bool = False,
    progress: Progress | None = None,
) -> tuple[Record, dict[str, bytes]]:
    """The record, and the examples' pictures by their names in its folder."""
    check_batch_size(batch_size := (1 if model.dense else 10) if batch_size is None else batch_size)
    if shuffle and images.items is None:
        raise DriftwiseError("A video's frames cannot be shuffled. Leave out --shuffle.")
    kind, options, labelled = adapter_arguments(model, how)
    matched = labelled and labelled.for_model(model.classes, model.num_classes)
    names = model.classes or (matched and matched.classes) or tuple(map(str, range(max(model.num_classes, 2))))
    notes = [*images.notes, *(matched.notes if matched else ())]

    images = copy.copy(images)
    # Numbered folders are as often cameras or days, so they count only if the source's classes are so named too.
    known = (*(model.classes or ()), *((labelled and labelled.classes) or ()))
    by_class = not model.dense and in_class_folders(images.items or (), known)
    if images.items and by_class:
        images.items = without_class_order(images.items, options["seed"])
        notes.append("The images lie in folders named after classes. Those were ignored, and the images shuffled.")
    if images.items and shuffle:
        images.items = np.random.default_rng(options["seed"]).permutation(np.array(images.items, object)).tolist()

    comparison = Comparison(model.module, kind, label_count=label_count, progress=progress, **options)
    folders: list[str] = []
    errors: list[str] = []
    done = 0
    with closing(images.batches(batch_size, model.preprocessing)) as batches:
        for batch in batches:
            items = [storable(item) for item in batch.items]
            used = comparison.add(model.preprocessing.normalize(batch.images), range(done, done + len(items)), items)
            folders += [folder_of(items[row], by_class) for row in used]
            errors = errors or [error for error in batch.errors if error]
            done += len(items)
            if progress:
                progress("Comparing", done, len(images.items or ()))
    if errors and not folders:
        raise DriftwiseError(f"No image could be read. The first error: {errors[0]}")
    if errors:
        notes.append(f"{comparison.left_out:,} of {done:,} images could not be read. The first error: {errors[0]}")
    if comparison.overlay:
        share = float(comparison.overlay[1].float().mean())
        notes.append(f"{share:.1%} of the frame was left out as bars, a clock or a logo. The page shows where.")
    result, pictures = conclude(comparison, folders), _pictures(comparison, tuple(map(storable, names)))
    record = Record(
        assessment=result if images.items is None else over_orders(result, comparison, batch_size),
        model=storable(model.spec),
        data=storable(images.name),
        class_names=tuple(map(storable, names)),
        switch_on=_adapt_line(kind.name, comparison, options),
        notes=tuple(map(storable, notes)),
    )
    return record, pictures


def _adapt_line(method: str, comparison: Comparison, options: dict[str, Any]) -> str:
    mean, std = (tuple(round(value, 4) for value in values) for values in options["normalization"])
    settings = comparison.adapter.settings
    arguments = [
        "model",
        *([repr(method)] if method != "auto" else []),
        *(["source=source"] if comparison.adapter.has_source else []),
        *([f"normalization=({mean}, {std})"] if set(mean) != {0} or set(std) != {1} else []),
        *(f"{name}={options[name]!r}" for name in ("features", "multilabel") if options[name]),
        *(f"{name}={getattr(settings, name)!r}" for name in options if hasattr(settings, name)),
    ]
    return f"adapter = driftwise.adapt({', '.join(arguments)})"


def _pictures(comparison: Comparison, classes: tuple[str, ...]) -> dict[str, bytes]:
    pictures, intake = {}, comparison.adapter.intake
    if comparison.overlay:
        image, mask = comparison.overlay
        shown = intake.to_unit(image[None].to(intake.mean))[0, :3].cpu().expand(3, -1, -1)
        for suffix, each in (("-frame", shown), ("-overlay", shown.where(~mask, _MAGENTA))):
            pictures[picture_name(0, suffix)] = _jpeg(ImageOps.contain(to_pil(each), (480, 480)))
    for number, (_, image, answers) in enumerate(comparison.kept, 1):
        picture = to_pil(intake.to_unit(image[None].to(intake.mean))[0].cpu())
        size = (picture.height, picture.width)
        picture = ImageOps.contain(picture, _PICTURE_SIZE, Image.Resampling.LANCZOS)
        if not answers:
            pictures[picture_name(number)] = _jpeg(picture)
        for suffix, answer in zip(("-frozen", "-adapted"), answers, strict=False):
            found = comparison.task.located(answer, Placement(size, size, size))
            drawn = with_overlay(picture, found, picture.height / size[0], dict(enumerate(classes)))
            pictures[picture_name(number, suffix)] = _jpeg(drawn)
    return pictures


def _jpeg(picture: Image.Image) -> bytes:
    picture.save(buffer := io.BytesIO(), "JPEG", quality=88)
    return buffer.getvalue()
