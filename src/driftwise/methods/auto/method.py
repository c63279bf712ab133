"""The adapter that puts the parts together."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from driftwise.core import Adapter, Network, captured, settings
from driftwise.core.execution.tracing import is_tracing
from driftwise.core.health.blackout import Blackout, is_picture
from driftwise.core.health.estimate import Grounds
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
from driftwise.methods.auto.calibration import learn_source
from driftwise.methods.auto.class_means import ClassMeans
from driftwise.methods.auto.constants import CONSTANTS, constants_for
from driftwise.methods.auto.evidence import ClassMix
from driftwise.methods.auto.folding import fold_filter
from driftwise.methods.auto.fusion import Fusion, find_pairs
from driftwise.methods.auto.label_memory import LabelMemory
from driftwise.methods.auto.novelty import Novelty, layout
from driftwise.methods.auto.spectrum import Basis, InputFilter, describe
from driftwise.methods.auto.window import Sample, Window, describe_any
from driftwise.tasks import MultiLabel

Output = tuple[Tensor, Tensor]
"""The logits and the features of one forward pass."""


class Batch(NamedTuple):
    """What `watch` made of a batch."""

    coefficients: Tensor
    """Of its cosine transform."""
    weights: Tensor
    """How far each image counts: 0 if it is a repeat, foreign, or plain noise."""
    foreign: Tensor
    """Whether each image is unlike those in the window."""
    familiar: Tensor
    """Whether it is neither that nor plain noise."""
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
        self.fusion = self._find_fusion(shapes.zeros(2, *shapes.input) + 0.5)
        self.basis = Basis(example) if is_picture(shapes.input) else None
        self.blackout = Blackout().to(example)
        self.novelty = Novelty(shapes) if self.basis else None
        self.filter = InputFilter(shapes) if self.basis and self.has_source else None
        described = describe(*self.basis.analyse(example)[::2]) if self.basis else describe_any(example)
        self.constants = constants_for(dense)
        self.window = Window(described.shape[1], shapes, self.constants.longest_window)
        self.learnt = Sample(shapes, self.constants.longest_layer_pool)
        self.mix = ClassMix(size, shapes, dense)
        self.audit, self.class_means = Audit(size, shapes, dense), ClassMeans(shapes)
        self.memory = LabelMemory(size, shapes) if self.settings.label_memory and not dense else None
        if not (self.has_source or self.alignment):
            self.warn_idle(
                "the model stores no statistics to compare the stream with, so only runs of one class can help",
                "Pass source=, even images without labels.",
            )
        elif self.audit.needs_vote and not self.has_source:
            self.warn_idle(
                "with two classes the stream alone cannot judge a correction, so only runs of one class can help",
                "Pass source=, even images without labels.",
            )

    def prepare(self, source: Source) -> None:
        learn_source(self, source)

    @torch.no_grad()
    def step(self, x: Tensor) -> Tensor:
        batch, ready = self.begun or (Batch(*self.watch(x)), None)
        learn, audit, any_foreign = batch.due.tolist()
        outputs: dict[int, Output] = {}
        filtered = learnt = None
        if learn:
            self.retune(self.window.chance)
            filtered = self._filtered_if_need_be(x, batch)
            learnt = self.learn(filtered, batch.weights, batch.familiar)
        # A candidate that adds nothing to the one before it needs no pass of its own.
        simplest = self.simplest().tolist()
        if learnt and batch.familiar.all():
            outputs[simplest[-1]] = learnt

        def output(candidate: int) -> Output:
            nonlocal filtered
            if (candidate := simplest[candidate]) not in outputs and candidate:
                filtered = self._filtered_if_need_be(x, batch) if filtered is None else filtered
                outputs[candidate] = self.corrected(filtered, x.new_tensor(candidate))
            elif candidate not in outputs:
                outputs[candidate] = cast(Output, self.frozen(x))
            return outputs[candidate]

        if audit:
            frozen, features, *moments = self.frozen(x, self.monitor is not None)
            outputs[Candidate.FROZEN] = frozen, features
            rate = self.compare(batch.weights, batch.familiar, *(part for each in Candidate for part in output(each)))
        logits, self.features = ready or output(int(self.audit.choice))
        if any_foreign:
            logits, self.features = self.where_foreign(batch.foreign, *output(Candidate.FROZEN), logits, self.features)
        plain = logits
        logits = self.finish(logits, self.features, batch.weights, batch.foreign, batch.familiar, batch.kept)
        if logits.ndim == 2:
            # A run of one class is evidence for an answer. The same picture again is not, nor is a move of class means.
            context = (logits - plain) * batch.weights[:, None] * (self.memory.trust if self.memory else 0)
            self.grounds = Grounds(plain, self.features, context.nan_to_num(0.0, 0.0, 0.0), batch.weights)
        if monitor := self.monitor:
            monitor.unusable.logical_or_(~(batch.familiar | batch.foreign).any())
            if not monitor.has_reference:
                monitor.observe(self.task, x, logits)
            elif audit:
                monitor.compare(self.task, logits, frozen, moments, rate)
        return logits

    def can_share_pass(self) -> bool:
        return self.shared.rows_are_images and not (self.executor.compile or self.executor.graph)

    @torch.no_grad()
    def begin(self, x: Tensor) -> tuple[Batch, tuple[Tensor, ...]]:
        """The batch and, if one plain pass is all that it needs, that pass's images and statistics."""
        batch = Batch(*self.watch(x))
        if batch.due.any():
            return batch, ()
        statistics = self._statistics(self.alignment, self.audit.choice) if self.alignment else ()
        images = self._filtered_if_need_be(x, batch) if self.audit.choice else x
        return batch, (images, *(part.expand(len(x), -1) for part in statistics))

    @torch.no_grad()
    def share_pass(self, begun: Sequence[Any]) -> list[Any]:
        waiting = [inputs for _, inputs in begun if inputs]
        outputs: Iterator[Output] = iter(())
        if waiting:
            images, *statistics = map(torch.cat, zip(*waiting, strict=True))
            output = self._pass(images, self._from_table(*statistics) if statistics else None)
            outputs = zip(*(part.split([len(inputs[0]) for inputs in waiting]) for part in output), strict=True)
        return [(batch, next(outputs) if inputs else None) for batch, inputs in begun]

    @captured
    @torch.no_grad()
    def watch(self, x: Tensor) -> tuple[Tensor, ...]:
        """Look at the raw input: move the window, update the filter, and say what else is due. Returns a `Batch`."""
        usable = ~self.blackout(x)
        if self.basis and self.novelty:
            colour, coefficients, power = self._basis_for(x).analyse(x)
            descriptions, novelty = describe(colour, power), self.novelty(layout(coefficients), usable)
            novelty = novelty.clamp(min=self.constants.least_novelty) * usable
        else:
            coefficients, descriptions, novelty = x.new_zeros(0), describe_any(x), usable.to(x.dtype)
        weights, foreign, rate, kept = self.window.advance(descriptions, novelty, usable)
        count, familiar = weights.sum(), usable & ~foreign
        if self.filter:
            self.filter.observe(colour, power, familiar.to(x.dtype), rate)
        audited = weights.maximum(CONSTANTS.repeat_weight * familiar).sum()
        audit = self.audit.is_due(audited, self.window.length, kept)
        is_followed = self.audit.choice == int(Candidate.ALL_LAYERS)
        wanted = torch.where(is_followed, self.constants.learnt_if_followed, self.constants.learnt_images)
        learn = self.learnt.is_due(count, wanted.to(x.dtype), self.window.length, kept)
        if self.task.dense:  # It learns from so few frames that the audit would judge a stale correction.
            learn = learn | audit
        due = torch.stack([learn & (count > 0), audit & (audited > 0), foreign.any()])
        return coefficients, weights, foreign, familiar, kept, due

    @captured
    @torch.no_grad()
    def retune(self, chance: Tensor) -> Tensor:
        """Set the filter anew, as is done before each pass that the layers learn from."""
        if self.filter:
            self.filter.retune(self.mix.allowance(chance), self.mix.imbalance)
        return chance.clone()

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
        evidence = self.mix.weigh(self.learnt.add(count), count, self.learnt.chance)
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
        if not self.alignment:
            return self._pass(filtered, None)
        statistics, running = self._statistics(self.alignment, candidate), self.network.running
        # Compilers and ONNX runtimes fuse for themselves.
        is_eager_on_cpu = not is_tracing() and filtered.is_cpu and running.channels_last and not running.autocast
        with self.fusion.using(*statistics) if self.fusion and is_eager_on_cpu else nullcontext():
            return self._pass(filtered, self._from_table(*statistics))

    @captured
    @torch.no_grad()
    def compare(self, weights: Tensor, familiar: Tensor, *outputs: Tensor) -> Tensor:
        """Audit the candidates on their logits and features, which come in turns. Returns the batch's share."""
        pairs = list(zip(outputs[::2], outputs[1::2], strict=True))
        return self.audit.observe(self.task, pairs, weights.sum(), familiar)

    def where_foreign(self, foreign: Tensor, *outputs: Tensor) -> Output:
        """The first `Output` for foreign images, which the correction does not fit, and the second for the rest."""
        logits, features = (
            torch.where(foreign.view(-1, *[1] * (frozen.ndim - 1)), frozen, corrected)
            for frozen, corrected in zip(outputs[:2], outputs[2:], strict=True)
        )
        return logits, features

    @captured
    @torch.no_grad()
    def finish(
        self, logits: Tensor, features: Tensor, weights: Tensor, foreign: Tensor, familiar: Tensor, kept: Tensor
    ) -> Tensor:
        if len(self.class_means.classes):
            logits = torch.where(foreign[:, None], logits, self.class_means(logits, features, weights, kept))
        return self.memory(logits, familiar | foreign) if self.memory else logits

    def simplest(self) -> Tensor:
        """For each candidate, the first that does the same."""
        no = self.window.length.new_zeros(1, dtype=torch.bool)
        filters = self.filter.acts()[None] if self.filter else no
        adds = torch.cat([no, filters, self.alignment.acts() if self.alignment else no.expand(2)])
        # A running maximum, for which ONNX has no operator.
        return (adds * torch.arange(len(Candidate), device=adds.device)).expand(len(Candidate), -1).tril().amax(1)

    def prefers_channels_last(self) -> bool:
        return len(self.network.norms) > len(self.outputs)

    def status(self) -> Status:
        simplest = self.simplest().tolist() if self.shapes else [0]
        if self.shapes and (simplest[int(self.audit.choice)] or self.class_means.weight > 0):
            return "adapting"
        return "holding back" if simplest[-1] else "steady"

    def _find_fusion(self, example: Tensor) -> Fusion | None:
        # An output with more than logits in it could hold a convolution's own.
        if not (self.alignment and self.network.norms) or self.task.carries_more:
            return None
        run = partial(logits_and_features, self.network, self.head, example, "stored")
        pairs = find_pairs(self.network.model, cast(Iterable[AlignedBatchNorm], self.network.norms), run)
        return Fusion(pairs, self.shared, self.alignment.widths)

    def _pass(self, x: Tensor, statistics: LayerStatistics | None) -> Output:
        with self.shared.using(statistics):
            return logits_and_features(self.network, self.head, x)

    def _from_table(self, mean: Tensor, var: Tensor) -> LayerStatistics:
        means, variances = (part.split(cast(Alignment, self.alignment).widths, -1) for part in (mean, var))
        return lambda index, _: (means[index], variances[index])

    def _filtered_if_need_be(self, x: Tensor, batch: Batch) -> Tensor:
        return self.filtered(x, batch.coefficients) if self._filters() else x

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
                "auto's input filter is folded only roughly, into the first convolution and the normalisation layers. "
                "`driftwise export --adaptive` keeps all of it."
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
