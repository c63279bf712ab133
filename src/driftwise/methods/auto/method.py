"""The adapter: it makes the parts, calibrates them, runs the plan, and exports what it has learnt."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core import Network, settings
from driftwise.core.execution.flow import Flow
from driftwise.core.health.monitor import Status
from driftwise.core.health.source_features import IMAGES_A_CLASS, can_vote
from driftwise.core.input.sampling import is_picture
from driftwise.core.input.source import Source
from driftwise.core.model.description import Description
from driftwise.core.model.features import find_head
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.core.step import Step
from driftwise.errors import DriftwiseError
from driftwise.methods.auto.aligned_layers import AlignedBatchNorm, AlignedOutput, Layers, has_scale_and_shift
from driftwise.methods.auto.audit import Audit
from driftwise.methods.auto.block import Block
from driftwise.methods.auto.calibration import measure_source
from driftwise.methods.auto.candidates import Candidates
from driftwise.methods.auto.evidence import ClassMix
from driftwise.methods.auto.folding import fold_input_stage
from driftwise.methods.auto.input_shift import InputShift
from driftwise.methods.auto.own_reference import OwnScreen, OwnShift
from driftwise.methods.auto.pieces import STATUSES, Pass
from driftwise.methods.auto.plan import Plan
from driftwise.methods.auto.schedule import Schedule
from driftwise.methods.auto.stage import AnswerStage, InputStage, Setting, Stage
from driftwise.methods.auto.stages import STAGES
from driftwise.methods.auto.stream_screen import StreamScreen
from driftwise.methods.auto.teaching import Teaching
from driftwise.methods.auto.window import Pool
from driftwise.tasks import MultiLabel

_LONGEST_POOL, _LONGEST_DENSE_POOL = 400, 4
"""Images that the layers' statistics rest on. A dense frame holds thousands of samples."""


class Auto(Teaching):
    """Undoes a shift that neither chance nor the mix of classes explains, where an audit finds that this helps.

    It trains nothing.
    """

    name = "auto"
    uses_source = True
    handles_multilabel = True
    dense_tasks = ("segmentation", "detection")
    audits_itself = True
    takes_overlay = True
    stored = Stored("network", "stages", "input_shift", "mix", "learnt", "candidates", "audit", "schedule", "answers")

    @dataclass(frozen=True, kw_only=True)
    class Settings(settings.Settings):
        label_memory: bool = True
        reference_frames: Annotated[int, Field(ge=0)] = 0

    settings: Settings

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # The audit knows nothing of what such a step does with the logits.
        cls.audits_itself = cls.audits_itself and "step" not in vars(cls)

    def build(self, model: nn.Module) -> Network:
        self.layers = Layers()
        self.network = Network(model, partial(AlignedBatchNorm, shared=self.layers))
        self.layers.call = self.network.call
        self.outputs = nn.ModuleList()
        names = self.network.patched_layers
        for norm, name in zip(self.network.norms, names, strict=True):
            cast(AlignedBatchNorm, norm).name = name
        for name, layer in self.network.model.named_modules():
            if self.has_source and has_scale_and_shift(layer):
                self.outputs.append(output := AlignedOutput(name, layer, self.network.call, self.layers))
                self.network.patch(output.patched, output.forward)
                names.append(name)
        in_order = [name for name, _ in self.network.model.named_modules() if name in names]
        self.layers.early = [in_order.index(name) < len(names) / 2 for name in names]
        return self.network

    def _new_screen(self, shapes: Shapes) -> StreamScreen:
        arguments, frames = (shapes, self.intake, self.task.dense, self._overlay), self.settings.reference_frames
        if not is_picture(shapes.input) and (frames or self._overlay is not None):
            raise DriftwiseError("reference_frames= and overlay= are for pictures of up to 4 channels. Leave them out.")
        return OwnScreen(*arguments, frames) if frames else StreamScreen(*arguments)

    @torch.no_grad()
    def allocate(self, shapes: Shapes) -> None:
        dense, frames = self.task.dense, self.settings.reference_frames
        knows_pictures = bool(self._screen.sampler and (self.has_source or frames))
        size = (shapes.outputs, 2) if isinstance(self.task, MultiLabel) else (shapes.classes,)
        self.head = find_head(self.network, shapes)
        setting = Setting(
            shapes, size, dense, self.has_source, knows_pictures, self.head, self.layers, self.settings.label_memory
        )
        self.all_stages = [kind(setting) for kind in STAGES if kind.suits(setting)]
        self.stages = nn.ModuleDict({stage.name: stage for stage in self.all_stages})
        self.input_stages = [stage for stage in self.all_stages if isinstance(stage, InputStage)]
        self.answer_stages = [stage for stage in self.all_stages if isinstance(stage, AnswerStage)]
        shift = OwnShift(shapes, dense, frames) if frames else InputShift(shapes, dense)
        self.input_shift = shift if self.input_stages else None
        self.mix = ClassMix(size, shapes, dense)
        self.mix.source_chance.fill_(frames and 1 / frames)
        self.learnt = Pool(shapes, _LONGEST_DENSE_POOL if dense else _LONGEST_POOL)
        self.candidates = Candidates(len(self.input_stages), self.alignment is not None, shapes)
        self.audit = Audit(self.candidates.count, setting)
        self.schedule = Schedule(self.candidates.count, shapes, dense)
        features = self._try_pass(shapes.zeros(2, *shapes.input) + 0.5)
        self.answers = None if dense else Block(shapes, features.shape[1:], *[size] * (len(self.answer_stages) + 1))
        if self.candidates.count == 1 and not self.has_source:
            self._warn_without_source("the model stores no statistics to compare the stream with")
        elif self.audit.needs_vote and not self.has_source:
            self._warn_without_source("with two classes the stream alone cannot judge a correction")

    def _try_pass(self, x: Tensor) -> Tensor:
        """Returns the features. Streams can share a pass only if every layer gets one row for each image."""
        rows: set[int] = set()

        def counting(index: int, values: Tensor) -> tuple[Tensor, Tensor]:
            rows.add(len(values))
            return self.layers.stored[index]

        features = Pass.of(*self.run(x, counting if self.alignment else None)).features
        self._can_share_pass = rows <= {len(x)} and not self.task.carries_more
        return features

    def _warn_without_source(self, cause: str) -> None:
        cause += "" if self.task.dense else ", so only runs of one class can help"
        remedy = "Pass source=. Frames from a good day will do, and need no labels."
        own = " Or set reference_frames=60, and each stream takes its own first frames."
        self.warn_idle(cause, remedy + own * (self._screen.sampler is not None and not self.audit.needs_vote))

    def prepare(self, source: Source) -> None:
        summary, groups = measure_source(source, self.run, self._screen, self.alignment)
        self.mix.calibrate(summary.logits.softmax(-1), groups.known, self.task.dense)
        if (spectrum := summary.spectrum) and self._screen.overlay:
            self._screen.calibrate(F.normalize(spectrum.layout).mean(0))
            self._screen.overlay.usual.copy_(summary.contrasts.mean(0))
        if spectrum and self.input_shift:
            self.input_shift.calibrate(spectrum.colour, spectrum.power, summary.members)
        if not self.task.dense and can_vote(summary.labels):
            self.audit.source.fill(summary.features, summary.labels)
        elif self.audit.needs_vote:
            self.warn_idle(
                "with two classes a correction is judged by source images of both, so only runs of one class can help",
                f"Give source= at least {IMAGES_A_CLASS} images of each class.",
            )
        for stage in self.all_stages:
            stage.calibrate(summary)

    def step(self, x: Tensor) -> Tensor:
        return self._planned_step(x, None).logits

    def _respond(self, x: Tensor, begun: Any) -> Step:
        return self._planned_step(x, begun) if self.audits_itself else Step(self.step(x).detach())

    @torch.no_grad()
    def _planned_step(self, x: Tensor, begun: Any) -> Step:
        plan = Plan(self, Flow())
        watched, ready = begun or (plan.watch(x), None)
        step = plan.respond(x, watched, ready)
        usable = bool(watched.frames.holds or watched.frames.closes)
        answer = None if step.answer is None else self.task.answer(step.logits, step.answer)
        return step._replace(answer=answer, usable=usable, learnt=usable)

    @torch.no_grad()
    def _begin_together(self, batches: Mapping[str, Tensor]) -> Mapping[str, Any]:
        if not (self._can_share_pass and self.audits_itself) or self.executor.compile or self.executor.graph:
            return {}
        plan, begun, images, tables = Plan(self, Flow()), {}, {}, []
        for name, x in batches.items():
            with self.stream_states.entered(name):
                begun[name] = (watched := plan.watch(x)), None
                if watched.is_busy:
                    continue
                images[name], aligned, whole = plan.corrected_input(
                    x, watched.picture, watched.frames.colour, self.candidates.followed
                )
                if own := self.alignment:
                    tables.append((own.table(whole) if aligned else own.original)[:, None].expand(-1, len(x), -1))
        if images:
            statistics = self.alignment.serving(torch.cat(tables, 1)) if self.alignment else None
            results = self.run(torch.cat(list(images.values())), statistics)
            parts = (result.split([len(x) for x in images.values()]) for result in results)
            begun |= {name: (begun[name][0], Pass(*own)) for name, *own in zip(images, *parts, strict=True)}
        return begun

    @torch.no_grad()
    def _refresh(self, migrated: bool) -> None:
        super()._refresh(migrated)
        if self.shapes and migrated:
            for stage in self.all_stages:
                stage.derive()
            self.derive_candidates()
            self.candidates.follow(self.audit.choice)

    def describe(self) -> Description:
        stages = [each for each in self.all_stages if each is not self.taught or each.acts] if self.shapes else []
        return replace(super().describe(), stages=tuple(stage.title for stage in stages))

    def prefers_channels_last(self) -> bool:
        return len(self.network.norms) > len(self.outputs)

    def _stages_in_use(self) -> list[Stage]:
        if not self.shapes:
            return []
        *used, aligned, _ = self.parts_of(self.candidates.followed)
        chosen = zip((*self.input_stages, self.alignment), (*used, aligned), strict=True)
        later = ((stage, stage and stage.acts) for stage in (*self.answer_stages, self.taught))
        return [stage for stage, acts in (*chosen, *later) if stage and acts]

    def status(self) -> Status:
        return STATUSES[int(self.status_number()[0])] if self.shapes else "steady"

    def export_notes(self) -> list[str]:
        return [stage.export_note for stage in self._stages_in_use() if stage.export_note]

    @torch.no_grad()
    def exported(self) -> nn.Module:
        model, stages = self.network.export(), self._stages_in_use()
        if self.shapes and (own := self.alignment) in stages:
            means, variances = (
                part.split(own.widths) for part in own.table(self.parts_of(self.candidates.followed)[-1])
            )
            for layer in (*self.network.norms, *self.outputs):
                layer.fold_into(model, means[layer.index], variances[layer.index])
        for stage in stages:
            if isinstance(stage, InputStage) and self.input_shift and self.shapes:
                fold_input_stage(model, stage, self.input_shift, self.shapes.input)
            elif isinstance(stage, AnswerStage):
                stage.fold_into(model)
        return model
