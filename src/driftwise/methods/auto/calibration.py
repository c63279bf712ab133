"""Measuring each layer on the source data: its statistics, and how far one image and one class move them."""

import torch
from torch import Tensor

from driftwise.core.model.normalization import Call
from driftwise.methods.auto.alignment import (
    Alignment,
    difference,
    distance,
    floor_for,
    image_distance,
    image_moments,
    merged,
)


class Calibration:
    """Serves the layers their stored statistics, and records what they see. Set `members` before each batch."""

    members: Tensor
    """(images, groups): whether each image is in each group. The first group is that of all images."""

    def __init__(self, alignment: Alignment, call: Call) -> None:
        self.alignment, self.call = alignment, call
        means, variances = (part.split(alignment.widths) for part in (alignment.stored_mean, alignment.stored_var))
        self.stored = list(zip(means, variances, strict=True))
        self.groups: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self.image_distances: list[list[Tensor]] = [[] for _ in self.stored]

    def __call__(self, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        if (by_image := self.call.by_image(x)) is not None:
            with torch.autocast(x.device.type, enabled=False):
                self._record(index, *image_moments(by_image))
        return self.stored[index]

    def _record(self, index: int, means: Tensor, variances: Tensor) -> None:
        counts = self.members.sum(0, dtype=means.dtype)[:, None]
        shares = self.members.T / counts.clamp(min=1)
        mean = shares @ means
        var = (shares @ (variances + (means - mean[0]).square()) - (mean - mean[0]).square()).clamp(min=0)
        totals, *before = self.groups.get(index, (torch.zeros_like(counts), mean, var))
        totals = totals + counts
        mean, var = merged(before[0], before[1], mean, var, counts / totals.clamp(min=1))
        self.groups[index] = totals, mean, var
        if totals[0] > 1:
            self.image_distances[index].append(image_distance(means, variances, mean[0], var[0], floor_for(var[0])))

    def finish(self, known_classes: int) -> None:
        """The first `known_classes` had enough images to show in which direction they move the statistics."""
        alignment = self.alignment
        alignment.class_differences = alignment.undone.new_zeros(known_classes, *alignment.undone.shape)
        # Nothing is known of a layer that never ran on several images, so its every distance counts as explained.
        alignment.spreads.fill_(1e30)
        tables = alignment.source_mean, alignment.source_std, alignment.class_differences
        layers = zip(*(table.split(alignment.widths, -1) for table in tables), strict=True)
        for index, (source_mean, source_std, class_differences) in enumerate(layers):
            if not self.image_distances[index]:
                continue
            totals, means, variances = self.groups[index]
            alignment.floors[index] = floor = floor_for(variances[0])
            source_mean.copy_(means[0])
            source_std.copy_((variances[0] + floor).sqrt())
            differences = difference(means, variances, source_mean, source_std, floor)
            class_differences.copy_(differences[1 : 1 + known_classes])
            of_image = torch.stack(self.image_distances[index]).mean()
            of_class = distance(differences)[totals[:, 0] > 0].max()
            alignment.spreads[index] = torch.stack(
                [of_image, of_class if known_classes > 1 else of_class.max(of_image)]
            )
