"""What `auto` measures on the source data: each statistic, and how far one image and one class move it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from driftwise.core.input.sampling import Spectrum
from driftwise.core.input.source import Source
from driftwise.methods.auto.aligned_layers import LayerStatistics
from driftwise.methods.auto.alignment import Alignment
from driftwise.methods.auto.layer_moments import difference, distance, floor_for, image_distance, image_moments, merged
from driftwise.methods.auto.source_groups import Groups
from driftwise.methods.auto.stage import SourceSummary
from driftwise.methods.auto.stream_screen import StreamScreen

_SOURCE_IMAGES, _DENSE_SOURCE_IMAGES = 2000, 100
"""More would hardly sharpen the statistics, and would slow the start."""
_BATCH = 25

Run = Callable[[Tensor, LayerStatistics | None], tuple[Any, ...]]


@torch.no_grad()
def measure_source(
    source: Source, run: Run, screen: StreamScreen, alignment: Alignment | None
) -> tuple[SourceSummary, Groups]:
    """One pass over a sample of the source data, which also calibrates the layers. `run` gives logits and features."""
    dense = source.task.dense
    rows = source.shuffled(_DENSE_SOURCE_IMAGES if dense else _SOURCE_IMAGES)
    parts = rows.split(1) if dense else rows.tensor_split(max(len(rows) // _BATCH, 1))
    # The model knows its source images, so its answers can stand for their labels. A dense task needs none.
    guesses = [
        screen.last_frame.new_zeros(len(part), 0).long() if dense else run(source.images(part), None)[0].argmax(-1)
        for part in (() if source.labelled else parts)
    ]
    listed = torch.cat(guesses) if guesses else source.labelled_rows()[1]
    groups = Groups(listed, len(rows) / len(listed))
    layers = LayerCalibration(alignment) if alignment else None
    batches = []
    for index, part in enumerate(parts):
        x, labels = source.load(part)
        labels = guesses[index] if guesses else labels
        overlay = screen.overlay
        x, contrasts = (overlay.without_given(x), overlay.contrasts(x)) if overlay else (x, x.new_zeros(1, 0))
        members = groups.members(labels)
        if layers:
            layers.members = members
        # A dense model's answers tell nothing here, so it runs only for its layers.
        outputs = run(x, layers)[:2] if layers or not dense else ()
        spectrum = (sampler := screen.sampler_for(x)) and sampler.analyse(sampler.sample(x))
        outputs = (x.new_zeros(1, 0),) * 2 if dense else outputs
        batches.append([labels, members, *outputs, contrasts, *(spectrum or ())])
    labels, members, logits, features, contrasts, *spectra = map(torch.cat, zip(*batches, strict=True))
    if layers:
        layers.finish(len(groups.known))
    return SourceSummary(labels, members, logits, features, contrasts, Spectrum(*spectra) if spectra else None), groups


class LayerCalibration:
    """Serves the layers their stored statistics, and records what they see. Set `members` before each batch."""

    members: Tensor
    """(images, groups): whether each image is in each group. The first group is that of all images."""

    def __init__(self, alignment: Alignment) -> None:
        self.alignment, self.stored = alignment, alignment.serving(alignment.original)
        self.groups: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self.image_distances: list[list[Tensor]] = [[] for _ in alignment.widths]

    def __call__(self, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        if (by_image := self.alignment.layers.call.by_image(x)) is not None:
            with torch.autocast(x.device.type, enabled=False):
                self._record(index, *image_moments(by_image))
        return self.stored(index, x)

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
