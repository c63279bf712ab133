"""From a batch of unlabelled images to their rows."""

import warnings
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from driftwise.core import Adapter
from driftwise.data.unlabelled import UnlabelledBatch
from driftwise.deploy.rows import RowOptions, health_fields, plain
from driftwise.errors import DriftwiseError, DriftwiseWarning, UnfitSize
from driftwise.methods import Frozen
from driftwise.models import Classifier


def readable(model: Classifier, batch: UnlabelledBatch) -> Tensor:
    return model.preprocessing.normalize(batch.images[[error is None for error in batch.errors]])


def try_model(model: Classifier, batch: UnlabelledBatch, adapter: Adapter) -> None:
    """Raises if the model cannot be used on such images at all."""
    if len(images := readable(model, batch)):
        try:
            Frozen(model.module, normalization=(model.preprocessing.mean, model.preprocessing.std))(images[:1])
        except UnfitSize as error:
            if adapter.shapes is None:
                cause = str(error).rpartition("). ")[0]
                raise DriftwiseError(f"{cause}). Give the --size and --channels that it was trained on.") from error


def label(adapter: Adapter, model: Classifier, batch: UnlabelledBatch, form: RowOptions) -> list[dict[str, Any]]:
    images, placements = readable(model, batch), batch.placements
    try:
        answer = adapter(images) if len(images) else None
    except UnfitSize:
        if adapter.shapes is None:
            raise
        height, width = size = adapter.shapes.input[-2:]
        message = f"The model fails on the size of some images, so they are resized to {width}×{height}. See --size."
        warnings.warn(message, DriftwiseWarning, stacklevel=1)
        answer = adapter(F.interpolate(images, size, mode="bilinear", antialias=True))
        placements = tuple(each and each._replace(input=(height, width), scaled=(height, width)) for each in placements)
    answers = (adapter.task.take(answer, [row], len(images)) for row in range(len(images)))
    health, rows = health_fields(adapter), []
    for item, seconds, failure, placement in zip(batch.items, batch.seconds, batch.errors, placements, strict=True):
        found = placement and form.row(adapter.task, next(answers), model.classes, placement)
        if not (found or failure):
            failure = "The model's output is not finite. Lower the learning rate, or turn on --guard."
        rows.append(plain({"item": item, "seconds": seconds, "error": failure, **health, **(found or {})}))
    return rows
