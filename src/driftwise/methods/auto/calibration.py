"""What `auto` measures on the source data: each statistic, and how far one image and one class move it."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from driftwise.core.health.source_features import IMAGES_A_CLASS, can_vote
from driftwise.core.input.source import Source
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
from driftwise.methods.auto.constants import constants_for
from driftwise.methods.auto.novelty import layout
from driftwise.methods.auto.source_groups import Groups

if TYPE_CHECKING:
    from driftwise.methods.auto.method import Auto

_BATCH = 25


@torch.no_grad()
def learn_source(auto: "Auto", source: Source) -> None:
    """One pass over a sample of the source data, which calibrates every part."""
    dense = auto.task.dense
    rows = source.shuffled(constants_for(dense).source_images)
    parts = rows.split(1) if dense else rows.tensor_split(max(len(rows) // _BATCH, 1))
    guesses = [] if source.labelled else [_guess(auto, source, part) for part in parts]
    listed = torch.cat(guesses) if guesses else source.labelled_rows()[1]
    groups = Groups(listed, len(rows) / len(listed))
    layers = LayerCalibration(auto.alignment, auto.network.call) if auto.alignment else None
    batches = []
    for index, part in enumerate(parts):
        x, labels = source.load(part)
        labels = guesses[index] if guesses else labels
        members = groups.members(labels)
        if layers:
            layers.members = members
        logits, features = auto._pass(x, layers)
        auto.blackout(x)
        batches.append([labels, members, logits.flatten(1, -2).mean(1) if dense else logits, features])
        if auto.basis:
            colour, coefficients, power = auto._basis_for(x).analyse(x)
            batches[-1] += [colour, power, layout(coefficients)]

    labels, members, logits, features, *of_pictures = map(torch.cat, zip(*batches, strict=True))
    auto.mix.calibrate(logits.softmax(-1), groups.known)
    if layers:
        layers.finish(len(groups.known))
    if auto.novelty and auto.filter:
        colours, powers, layouts = of_pictures
        auto.novelty.calibrate(layouts)
        auto.filter.calibrate(colours, powers, members)
    if auto.memory:
        auto.memory.calibrate(logits)
    if can_vote(labels):
        auto.audit.source.fill(features, labels)
        auto.class_means.calibrate(features, labels)
    elif auto.audit.needs_vote:
        auto.warn_idle(
            "with two classes, a correction is judged by source images of both, so only runs of one class can help",
            f"Pass at least {IMAGES_A_CLASS} of each as source=.",
        )


def _guess(auto: "Auto", source: Source, rows: Tensor) -> Tensor:
    """The model knows its source images, so its answers can stand for their labels. A dense task needs none."""
    if auto.task.dense:
        return auto.window.mean.new_zeros(len(rows), 0, dtype=torch.long)
    return auto.network(source.images(rows), "stored").argmax(-1)


class LayerCalibration:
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
