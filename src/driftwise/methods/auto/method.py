"""The adapter that puts the parts together."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from driftwise.core import Adapter, Network, captured, settings
from driftwise.core.input.source import Source
from driftwise.core.model.probing import Shapes
from driftwise.methods.auto.aligned_layers import AlignedBatchNorm, AlignedOutput, has_scale_and_shift
from driftwise.methods.auto.alignment import Alignment, Pass
from driftwise.methods.auto.evidence import ClassMix, Evidence
from driftwise.methods.auto.folding import fold_filter
from driftwise.methods.auto.label_memory import LabelMemory
from driftwise.methods.auto.novelty import Novelty, layout
from driftwise.methods.auto.source_groups import Groups
from driftwise.methods.auto.spectrum import Basis, InputFilter, describe, is_picture
from driftwise.methods.auto.window import Window, describe_any
from driftwise.tasks import MultiLabel

_MOST_SOURCE_IMAGES = 2000
_SOURCE_BATCH = 25


class Auto(Adapter):
    """Undoes as much of a shift as neither chance nor the mix of classes explains. It trains nothing."""

    name = "auto"
    uses_source = True
    handles_multilabel = True

    @dataclass(frozen=True, kw_only=True)
    class Settings(settings.Settings):
        label_memory: bool = True

    settings: Settings

    def build(self, model: nn.Module) -> Network:
        self.shared = Pass()
        self.network = Network(model, partial(AlignedBatchNorm, shared=self.shared, calibrated=self.has_source))
        self.outputs = nn.ModuleList()
        for name, layer in self.network.model.named_modules():
            if self.has_source and has_scale_and_shift(layer):
                self.outputs.append(output := AlignedOutput(name, layer, self.network.call, self.shared))
                self.network.patch(output.patched, output.forward)
        return self.network

    def allocate(self, shapes: Shapes) -> None:
        example = shapes.zeros(1, *shapes.input)
        size = (shapes.outputs, 2) if isinstance(self.task, MultiLabel) else (shapes.classes,)
        self.basis = Basis(example) if is_picture(shapes.input) else None
        self.novelty = Novelty(shapes) if self.basis else None
        self.filter = InputFilter(shapes) if self.basis and self.has_source else None
        described = describe(*self.basis.analyse(example)[::2]) if self.basis else describe_any(example)
        self.window = Window(described.shape[1], shapes)
        self.mix = ClassMix(size, shapes)
        self.memory = LabelMemory(size, shapes) if self.settings.label_memory else None

    @torch.no_grad()
    def prepare(self, source: Source) -> None:
        rows = source.shuffled(_MOST_SOURCE_IMAGES)
        listed = source.labelled_rows()[1]
        groups = Groups(listed, len(rows) / len(listed))
        members, probabilities, colours, powers, layouts = [], [], [], [], []
        for part in rows.tensor_split(max(len(rows) // _SOURCE_BATCH, 1)):
            x, labels = source.load(part)
            members.append(groups.members(labels))
            self.shared.members = members[-1]
            probabilities.append(self.network(x).softmax(-1))
            if self.basis:
                colour, waves, power = self._basis_for(x).analyse(x)
                colours.append(colour)
                powers.append(power)
                layouts.append(layout(waves))
        self.shared.members = None
        self.mix.calibrate(torch.cat(probabilities), groups.known)
        for layer in self._alignments():
            layer.finish_calibration(len(groups.known))
        if self.novelty:
            self.novelty.calibrate(torch.cat(layouts))
        if self.filter:
            self.filter.calibrate(torch.cat(colours), torch.cat(powers), torch.cat(members))

    def _alignments(self) -> list[Alignment]:
        return [layer.alignment for layer in (*self.network.norms, *self.outputs)]

    def _basis_for(self, x: Tensor) -> Basis:
        return self.basis if self.basis and self.basis.size == x.shape[1:] else Basis(x)

    @captured
    @torch.no_grad()
    def step(self, x: Tensor) -> Tensor:
        if self.basis:
            basis = self._basis_for(x)
            colour, waves, power = basis.analyse(x)
        descriptions = describe(colour, power) if self.basis else describe_any(x)
        novelty = self.novelty(layout(waves)) if self.novelty else descriptions.new_ones(len(x))
        rate = self.window.advance(descriptions, novelty)
        evidence = self.mix.weigh(rate, novelty.sum(), self.window.chance)
        if self.filter:
            self.filter.observe(colour, power, evidence)
            x = x + self.filter.change(waves, basis)
        self.shared.evidence = self._for_layers(evidence)
        try:
            logits = self.network(x)
        finally:
            self.shared.evidence = None
        self.mix.observe(logits.softmax(-1), rate, self.window.chance)
        return self.memory(logits) if self.memory else logits

    def _for_layers(self, evidence: Evidence) -> Evidence:
        if not (layers := self._alignments()):
            return evidence
        adjust = self.mix.for_layers if self.has_source else self.mix.for_stored_statistics
        distances = torch.stack([layer.distance for layer in layers])
        return adjust(evidence, distances, torch.stack([layer.spreads for layer in layers]))

    def export_notes(self) -> list[str]:
        notes = []
        if self._filters():
            notes.append(
                "auto's input filter is folded into the first convolution only as far as that kernel reaches, and not "
                "at all if the model starts otherwise. Check the exported model's accuracy."
            )
        if self.shapes and self.memory and self.memory.trust.any():
            notes.append("auto's label memory is in use, and an exported model predicts each image on its own.")
        return notes

    @torch.no_grad()
    def exported(self) -> nn.Module:
        model = self.network.export()
        for output in cast(Iterable[AlignedOutput], self.outputs):
            output.fold_into(model)
        if self._filters() and self.filter and self.basis:
            fold_filter(model, self.filter, self.basis)
        return model

    def _filters(self) -> bool:
        return bool(self.shapes and self.filter and (self.filter.log_gain.any() or self.filter.offset.any()))
