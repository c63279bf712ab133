"""A fixed memory of labelled source images, for replay."""

import torch
from torch import Tensor, nn

from driftwise.core.input.intake import Intake
from driftwise.core.input.source import Source
from driftwise.core.learning.image_ops import resize
from driftwise.core.learning.random import Random
from driftwise.core.state import Constant, Stored


class Memory(Constant):
    """Exemplars on the adapter's device. They are held as bytes, a quarter of the size, where that loses nothing."""

    stored = Stored(constant=("images", "labels"))

    def __init__(self, intake: Intake, random: Random) -> None:
        super().__init__()
        self._shared = (intake, random)
        self.images: Tensor = nn.Buffer(torch.empty(0))
        self.labels: Tensor = nn.Buffer(torch.empty(0, dtype=torch.long))

    def fill(self, source: Source, size: int, balanced: bool = True) -> None:
        """Store up to `size` source images with their labels, by default as many of each class."""
        self.store(source, self._balanced_rows(source, size) if balanced else source.shuffled(size))

    def store(self, source: Source, rows: Tensor) -> None:
        source.require_labels()
        intake, _ = self._shared
        images, labels = [], []
        for part in rows.split(256):
            x, y = source.load(part)
            levels = intake.to_unit(x) * 255
            as_bytes = levels.round().clamp(0, 255)
            images.append(as_bytes.byte() if (levels - as_bytes).abs().max() < 1e-3 else x)
            labels.append(y)
        if any(part.is_floating_point() for part in images):
            images = [self._decoded(part) for part in images]
        self.images, self.labels = torch.cat(images), torch.cat(labels)

    def _balanced_rows(self, source: Source, size: int) -> Tensor:
        _, random = self._shared
        rows, labels = source.labelled_rows()
        if labels.ndim > 1:
            return source.shuffled(size)
        present = labels.unique().tolist()
        share, spare = divmod(size, len(present))
        by_class = [rows[labels == label] for label in present]
        return torch.cat([own[random.indices(share + (rank < spare), len(own))] for rank, own in enumerate(by_class)])

    def _decoded(self, images: Tensor) -> Tensor:
        intake, _ = self._shared
        return images if images.is_floating_point() else intake.from_unit(images.to(intake.mean.dtype) / 255)

    def take(self, rows: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """The exemplars in `rows`, at the size of the images in `like`."""
        images = self._decoded(self.images[rows])
        if images.ndim == 5:  # clips, whose frames and channels can be resized as so many channels
            return resize(images.flatten(1, 2), like.shape[3:]).unflatten(1, images.shape[1:3]), self.labels[rows]
        return resize(images, like.shape[2:]), self.labels[rows]

    def draw(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """As many random exemplars as `like` has images."""
        _, random = self._shared
        return self.take(random.indices(len(like), len(self.images)), like)
