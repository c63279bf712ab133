"""Turning what a request carries into the model's input."""

import math
from collections.abc import Sequence
from io import BytesIO

import torch
from PIL import Image
from torch import Tensor

from driftwise.data.image_files import open_image, stored_size
from driftwise.data.preprocessing import Preprocessing
from driftwise.deploy.serve.limits import Limits, Refusal
from driftwise.tasks.placement import Placement

Payload = Sequence[bytes] | Tensor
"""Image files, or a batch that the client has preprocessed."""


def model_input(payload: Payload, preprocessing: Preprocessing, limits: Limits) -> tuple[Tensor, list[Placement]]:
    """The batch, and where each image lies in it."""
    if isinstance(payload, Tensor):
        batch = _checked(payload, preprocessing, limits)
        size = batch.shape[2], batch.shape[3]
        return batch, [Placement(size, size, size)] * len(batch)
    limits.check_pixels(sum(_pixels(file, preprocessing) for file in payload))
    pictures = [open_image(BytesIO(file), "in the request") for file in payload]
    images = list(map(preprocessing, pictures))
    if len({image.shape for image in images}) > 1:
        raise Refusal(400, "The images of one request differ in size. Send each in a request of its own.")
    return preprocessing.normalize(torch.stack(images)), list(map(preprocessing.placement, pictures))


def input_shape(preprocessing: Preprocessing) -> list[int]:
    """Of a preprocessed batch, with -1 where any size will do."""
    return [-1, preprocessing.channels, *(preprocessing.input_size or (-1, -1))]


def _pixels(file: bytes, preprocessing: Preprocessing) -> int:
    """From the header alone, since a small file can unpack, or be resized, to a huge image."""
    try:
        return max(map(math.prod, preprocessing.placement_of(stored_size(file))))
    except Image.DecompressionBombError as error:
        raise Refusal(413, "The image is far past the limit on pixels. Scale it down.") from error
    except Exception as error:  # Pillow's readers raise many kinds on damaged files.
        raise Refusal(
            400,
            f"The {len(file):,} bytes sent are no image, or its header is damaged. Send the bytes of a JPEG, PNG or "
            "other image file as they are, not as a form or as text: curl --data-binary @frame.jpg.",
        ) from error


def _checked(batch: Tensor, preprocessing: Preprocessing, limits: Limits) -> Tensor:
    wanted = input_shape(preprocessing)
    if batch.ndim != 4 or any(size not in (-1, has) for size, has in zip(wanted, batch.shape, strict=True)):
        raise Refusal(400, f"The images have the shape {list(batch.shape)}. Send {wanted}, where -1 is any size.")
    limits.check_pixels(batch[:, 0].numel())
    if not batch.isfinite().all():
        raise Refusal(400, "The images have NaN or infinite values. Leave such frames out.")
    return batch
