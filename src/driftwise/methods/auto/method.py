"""The adapter that puts the parts together."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from driftwise.core import Adapter, Network, captured, settings
from driftwise.core.health.blackout import Blackout, is_picture
from driftwise.core.health.monitor import Status
from driftwise.core.input.source import Source
from driftwise.core.model.features import find_head, logits_and_features
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.aligned_layers import (
    AlignedBatchNorm,
    AlignedOutput,
    LayerStatistics,
    Pass,
    has_scale_and_shift,
)
from driftwise.methods.auto.alignment import Alignment, Update
from driftwise.methods.auto.audit import Audit, Candidate
from driftwise.methods.auto.calibration import Calibration
from driftwise.methods.auto.class_means import ClassMeans
from driftwise.methods.auto.constants import CONSTANTS
from driftwise.methods.auto.evidence import ClassMix
from driftwise.methods.auto.folding import fold_filter
from driftwise.methods.auto.label_memory import LabelMemory
from driftwise.methods.auto.novelty import Novelty, layout
from driftwise.methods.auto.source_groups import Groups
from driftwise.methods.auto.spectrum import Basis, InputFilter, describe
from driftwise.methods.auto.window import Sample, Window, describe_any
from driftwise.tasks import MultiLabel

_SOURCE_BATCH = 25
Output = tuple[Tensor, Tensor]
"""The logits and the features of one forward pass."""


class Batch(NamedTuple):
    """What `watch` made of a batch."""

    coefficients: Tensor
    """Of its cosine transform."""
    weights: Tensor
    """How far each image counts: 0 if it is a repeat, foreign, or plain noise."""
    foreign: Tensor
    usable: Tensor
    kept: Tensor
    """The share of earlier evidence that still holds."""
    due: Tensor
    """Whether to learn the layers' statistics from it, whether to audit on it, and whether any image is foreign."""


class Auto(Adapter):
    """Undoes a shift that neither chance nor the mix of classes explains, where an audit finds that this helps.

    It trains nothing.
    """

    name = "auto"
    uses_source = True
    handles_multilabel = True
    dense_tasks = ("segmentation", "detection")
    audits_itself = True
    stored = Stored(
        *("network", "alignment", "blackout", "novelty", "filter", "window", "learnt", "mix", "audit"),
        *("class_means", "memory"),
    )

    @dataclass(frozen=True, kw_only=True)
    class Settings(settings.Settings):
        label_memory: bool = True

    settings: Settings

    def build(self, model: nn.Module) -> Network:
        self.shared = Pass()
        self.network = Network(model, partial(AlignedBatchNorm, shared=self.shared))
        self.outputs = nn.ModuleList()
        names = self.network.patched_layers
        for name, layer in self.network.model.named_modules():
            if self.has_source and has_scale_and_shift(layer):
                self.outputs.append(output := AlignedOutput(name, layer, self.network.call, self.shared))
                self.network.patch(output.patched, output.forward)
                names.append(name)
        in_order = [name for name, _ in self.network.model.named_modules() if name in names]
        early = [in_order.index(name) < len(names) / 2 for name in names]
        self.alignment = Alignment(self.shared.stored, early, self.has_source) if names else None
        self.shared.stored.clear()
        return self.network

    def allocate(self, shapes: Shapes) -> None:
        example, dense = shapes.zeros(1, *shapes.input), self.task.dense
        size = (shapes.outputs, 2) if isinstance(self.task, MultiLabel) else (shapes.classes,)
        self.head = find_head(self.network, shapes)
        self.basis = Basis(example) if is_picture(shapes.input) else None
        self.blackout = Blackout().to(example)
        self.novelty = Novelty(shapes) if self.basis else None
        self.filter = InputFilter(shapes) if self.basis and self.has_source else None
        described = describe(*self.basis.analyse(example)[::2]) if self.basis else describe_any(example)
        self.window, self.learnt = Window(described.shape[1], shapes), Sample(shapes)
        self.mix = ClassMix(size, shapes, dense)
        self.audit, self.class_means = Audit(shapes, dense), ClassMeans(shapes)
        self.memory = LabelMemory(size, shapes) if self.settings.label_memory and not dense else None
        if not (self.has_source or self.alignment):
            self.warn_idle(
                "the model stores no statistics to compare the stream with, so only runs of one class can help",
                "Pass source=, even images without labels.",
            )

    @torch.no_grad()
    def prepare(self, source: Source) -> None:
        dense = self.task.dense
        rows = source.shuffled(CONSTANTS.dense_source_images if dense else CONSTANTS.source_images)
        parts = rows.split(1) if dense else rows.tensor_split(max(len(rows) // _SOURCE_BATCH, 1))
        guessed = None
        if not source.labelled:
            # The model knows its source images, so its answers can stand for their labels.
            guessed = [part[:, None][:, :0] if dense else self._guess(source.images(part)) for part in parts]
        listed = torch.cat(guessed).to(self.window.mean.device) if guessed else source.labelled_rows()[1]
        groups = Groups(listed, len(rows) / len(listed))
        calibration = Calibration(self.alignment, self.network.call) if self.alignment else None
        batches = []
        for index, part in enumerate(parts):
            x, labels = source.load(part)
            labels = guessed[index].to(x.device) if guessed else labels
            members = groups.members(labels)
            if calibration:
                calibration.members = members
            logits, features = self._pass(x, calibration)
            self.blackout(x)
            seen = [labels, members, logits.flatten(1, -2).mean(1) if dense else logits, features]
            if self.basis:
                colour, coefficients, power = self._basis_for(x).analyse(x)
                seen += [colour, power, layout(coefficients)]
            batches.append(seen)
        labels, members, logits, features, *pictures = map(torch.cat, zip(*batches, strict=True))
        self.mix.calibrate(logits.softmax(-1), groups.known)
        if calibration:
            calibration.finish(len(groups.known))
        if self.novelty and self.filter:
            colours, powers, layouts = pictures
            self.novelty.calibrate(layouts)
            self.filter.calibrate(colours, powers, members)
        if self.memory:
            self.memory.calibrate(logits)
        if (
            labels.ndim == 1
            and _covers_classes(labels)
        ):
            self.audit.source.fill(features, labels)
            self.class_means.calibrate(features, labels)

    def _guess(self, x: Tensor) -> Tensor:
        return self.network(x, "stored").argmax(-1)

    @torch.no_grad()
    def step(self, x: Tensor) -> Tensor:
        batch = Batch(*self.watch(x))
        learn, audit, any_foreign = batch.due.tolist()
        filtered = self.filtered(x, batch.coefficients) if self._filters() else x
        outputs: dict[int, Output] = {}
        if learn:
            learnt = self.learn(filtered, batch.weights, batch.usable & ~batch.foreign)
        # A candidate that adds nothing to the one before it needs no pass of its own.
        simplest = self.simplest().tolist()
        if learn and simplest[-1] + (not audit) and bool(batch.usable.all()) and not any_foreign:
            outputs[simplest[-1]] = learnt

        def output(candidate: int) -> Output:
            if (candidate := simplest[candidate]) not in outputs:
                outputs[candidate] = self.corrected(filtered, x.new_tensor(candidate)) if candidate else self.frozen(x)
            return outputs[candidate]

        if audit:
            logits, features, *moments = self.frozen(x, self.monitor is not None)
            outputs[Candidate.FROZEN] = logits, features
            tensors = [tensor for candidate in Candidate for tensor in output(candidate)]
            rate = self.compare(batch.weights, batch.usable & ~batch.foreign, *tensors)
        logits, features = output(int(self.audit.choice))
        if any_foreign:
            logits, features = self.where_foreign(batch.foreign, *output(Candidate.FROZEN), logits, features)
        self.features = features
        logits = self.finish(logits, features, batch.weights, batch.foreign, batch.usable, batch.kept)
        if monitor := self.monitor:
            monitor.unusable.logical_or_(~batch.usable.any())
            if not monitor.has_reference:
                monitor.observe(self.task, x, logits)
            elif audit:
                monitor.compare(self.task, logits, outputs[Candidate.FROZEN][0], moments, rate)
        return logits

    @captured
    @torch.no_grad()
    def watch(self, x: Tensor) -> tuple[Tensor, ...]:
        """Look at the raw input: move the window, update the filter, and say what else is due. Returns a `Batch`."""
        usable = ~self.blackout(x)
        if self.basis and self.novelty:
            colour, coefficients, power = self._basis_for(x).analyse(x)
            descriptions, novelty = describe(colour, power), self.novelty(layout(coefficients), usable)
        else:
            coefficients, descriptions, novelty = x.new_zeros(0), describe_any(x), usable.to(x.dtype)
        weights, foreign, rate, kept = self.window.advance(descriptions, novelty, usable)
        count, familiar = weights.sum(), (usable & ~foreign).to(x.dtype)
        if self.filter:
            self.filter.observe(colour, power, familiar, self.mix.weigh(rate, count, self.window.chance))
        audited = weights.maximum(CONSTANTS.repeat_weight * familiar).sum()
        audit = self.audit.is_due(audited, self.window.length, kept)
        learn = self.learnt.is_due(count, CONSTANTS.learnt_images, self.window.length, kept)
        due = torch.stack([(learn | audit) & (count > 0), audit & (audited > 0), foreign.any()])
        return coefficients, weights, foreign, usable, kept, due

    @captured
    @torch.no_grad()
    def filtered(self, x: Tensor, coefficients: Tensor) -> Tensor:
        return x + self.filter.change(coefficients, self._basis_for(x)) if self.filter else x

    @captured
    @torch.no_grad()
    def learn(self, filtered: Tensor, weights: Tensor, familiar: Tensor) -> Output:
        """A pass under the whole correction, which updates it. Familiar images take the places of the others."""
        rows = torch.arange(filtered.shape[0], device=filtered.device)
        filtered = filtered[torch.where(familiar, rows, weights.argmax())]
        count = weights.sum()
        evidence = self.mix.weigh(self.learnt.add(count, CONSTANTS.longest_layer_pool), count, self.learnt.chance)
        update = None
        if layers := self.alignment:
            for_layers = self.mix.for_layers(evidence, layers.distances, layers.spreads, layers.calibrated)
            update = Update(layers, for_layers, self.network.call)
        logits, features = self._pass(filtered, update)
        if update:
            update.commit()
        self.mix.observe(logits, evidence, self.learnt.chance)
        return logits, features

    @captured
    @torch.no_grad()
    def frozen(self, x: Tensor, for_monitor: bool = False) -> tuple[Tensor, ...]:
        """The `Output` of the model as it came and then, if asked, what the monitor measures drift on."""
        if not (for_monitor and self.monitor):
            return logits_and_features(self.network, self.head, x, "stored")
        with self.monitor.watching(self.network, x) as moments:
            output = logits_and_features(self.network, self.head, x, "stored")
        return *output, *moments

    @captured
    @torch.no_grad()
    def corrected(self, filtered: Tensor, candidate: Tensor) -> Output:
        if self.alignment is None:
            return self._pass(filtered, None)
        means, variances = (part.split(self.alignment.widths) for part in self._statistics(self.alignment, candidate))
        return self._pass(filtered, lambda index, _: (means[index], variances[index]))

    @captured
    @torch.no_grad()
    def compare(self, weights: Tensor, familiar: Tensor, *outputs: Tensor) -> Tensor:
        """Audit the candidates on their logits and features, which come in turns. Returns the batch's share."""
        pairs = list(zip(outputs[::2], outputs[1::2], strict=True))
        return self.audit.observe(self.task, pairs, weights.sum(), familiar)

    def where_foreign(self, foreign: Tensor, *outputs: Tensor) -> Output:
        """The first `Output` for foreign images, to which the correction does not apply, and the second for the rest."""
        logits, features = (
            torch.where(foreign.view(-1, *[1] * (frozen.ndim - 1)), frozen, corrected)
            for frozen, corrected in zip(outputs[:2], outputs[2:], strict=True)
        )
        return logits, features

    @captured
    @torch.no_grad()
    def finish(self, logits: Tensor, features: Tensor, weights: Tensor, foreign: Tensor, usable: Tensor, kept: Tensor) -> Tensor:
        if len(self.class_means.classes):
            logits = torch.where(foreign[:, None], logits, self.class_means(logits, features, weights, kept))
        return self.memory(logits, usable) if self.memory else logits

    def simplest(self) -> Tensor:
        """For each candidate, the first that does the same."""
        no = self.window.length.new_zeros(1, dtype=torch.bool)
        filters = self.filter.acts()[None] if self.filter else no
        adds = torch.cat([no, filters, self.alignment.acts() if self.alignment else no.expand(2)])
        return (adds * torch.arange(len(Candidate), device=adds.device)).cummax(0).values

    def status(self) -> Status:
        simplest = self.simplest().tolist() if self.shapes else [0]
        if self.shapes and (simplest[int(self.audit.choice)] or self.class_means.weight > 0):
            return "adapting"
        return "holding back" if simplest[-1] else "steady"

    def _pass(self, x: Tensor, statistics: LayerStatistics | None) -> Output:
        with self.shared.using(statistics):
            return logits_and_features(self.network, self.head, x)

    @staticmethod
    def _statistics(alignment: Alignment, candidate: Tensor) -> tuple[Tensor, Tensor]:
        early, late = (candidate >= int(least) for least in (Candidate.EARLY_LAYERS, Candidate.ALL_LAYERS))
        return alignment.statistics(early.to(candidate.dtype), late.to(candidate.dtype))

    def _basis_for(self, x: Tensor) -> Basis:
        return self.basis if self.basis and self.basis.size == x.shape[1:] else Basis(x)

    def _filters(self) -> bool:
        return bool(self.shapes and self.filter and self.filter.acts())

    def export_notes(self) -> list[str]:
        notes = []
        if self._filters() and self.audit.choice:
            notes.append(
                "auto's input filter is folded into the first convolution only as far as that kernel reaches, and not "
                "at all if the model has no such layer. `driftwise export --adaptive` keeps all of it."
            )
        if self.shapes and self.class_means.weight > 0:
            notes.append("auto's class means are folded into the last linear layer only roughly, if it has a bias.")
        if self.shapes and self.memory and self.memory.trust.any():
            notes.append("auto's label memory is in use, and an exported model predicts each image on its own.")
        return notes

    @torch.no_grad()
    def exported(self) -> nn.Module:
        if not (self.shapes and self.alignment):
            model = self.network.export()
        else:
            statistics = self._statistics(self.alignment, self.audit.choice)
            means, variances = (part.split(self.alignment.widths) for part in statistics)
            for norm in cast(Iterable[AlignedBatchNorm], self.network.norms):
                norm.keep(means[norm.index], variances[norm.index])
            model = self.network.export()
            for output in cast(Iterable[AlignedOutput], self.outputs):
                output.fold_into(model, means[output.index], variances[output.index])
        if self._filters() and self.audit.choice and self.filter and self.basis:
            fold_filter(model, self.filter, self.basis)
        if self.shapes and self.head and self.class_means.weight > 0:
            self.class_means.fold_into(model.get_submodule(self.head), self.shapes.classes)
        return model


def _covers_classes(labels: Tensor) -> bool:
    """Whether these source images can tell their classes apart."""
    classes = len(labels.unique())
    return classes > 1 and len(labels) >= CONSTANTS.images_a_class * classes
