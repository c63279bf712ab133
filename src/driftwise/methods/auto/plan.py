"""Which pieces of `auto` run for a batch, and in which order. torch runs this plan, and the ONNX export records it."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from driftwise.core.execution.flow import Flow
from driftwise.core.step import FrozenPass, Grounds, Step
from driftwise.methods.auto.pieces import Pass, Pieces
from driftwise.methods.auto.stage import AnswerStage
from driftwise.methods.auto.stream_screen import Frames
from driftwise.methods.auto.taught_labels import TaughtLabels


class Watched(NamedTuple):
    """What is known of a batch before the model has seen it."""

    picture: Tensor
    """The frames without their overlay."""
    frames: Frames
    is_due: Tensor
    is_busy: Tensor
    """Whether it needs more than the one pass that answers it."""


class Scored(NamedTuple):
    logits: Tensor
    features: Tensor
    whole: Pass


@dataclass(frozen=True)
class Plan:
    auto: Pieces
    flow: Flow

    def watch(self, x: Tensor) -> Watched:
        auto, flow = self.auto, self.flow
        if overlay := auto.overlay:
            flow.when(overlay.is_due, partial(flow, auto.learn_overlay, x))
            (x,) = flow.either(overlay.acts, partial(flow, auto.without_overlay, x), partial(tuple, [x]))
        frames = Frames(*flow(auto.judge, x))
        columns = frames.novelty, frames.familiar, frames.colour, frames.power, frames.description
        flow.when(frames.holds, lambda: flow(auto.hold_frames, *columns))

        def learn() -> None:
            (is_stale,) = flow(auto.learn_frames, frames.restart, *columns)
            flow.when(is_stale, lambda: flow(auto.retune))

        flow.when(frames.closes, learn)
        return Watched(x, frames, *flow(auto.earn, frames.novelty, frames.familiar, frames.foreign, frames.closes))

    def respond(self, x: Tensor, watched: Watched, ready: Pass | None = None) -> Step:
        """`ready` is the followed candidate's pass, if that has been made together with other streams'."""
        auto, flow, frames = self.auto, self.flow, watched.frames
        chosen, frozen = flow.either(
            watched.is_busy,
            lambda: self._busy(x, watched),
            lambda: (ready or self.candidate_pass(x, watched.picture, frames.colour, auto.candidates.followed), None),
        )
        logits, grounds, block = self._answer(chosen, frames) if auto.answers else (chosen.logits, None, None)
        return Step(logits, chosen.output, frozen=frozen, grounds=grounds, block=block)

    def corrected_input(self, x: Tensor, picture: Tensor, colour: Tensor, candidate: Tensor) -> tuple[Tensor, ...]:
        """The candidate's input, and whether it moves any layer's statistics, and those of all."""
        *used, aligned, whole = self.flow(self.auto.parts_of, candidate)
        if self.auto.overlay and picture is not x:
            gets_picture = self.flow(self.auto.gets_picture, candidate)[0]
            (x,) = self.flow.either(gets_picture, partial(tuple, [picture]), partial(tuple, [x]))
        for stage, is_used in enumerate(used):
            correct = partial(self.flow, self.auto.correct_input, stage, x, colour)
            (x,) = self.flow.either(is_used, correct, partial(tuple, [x]))
        return x, aligned, whole

    def candidate_pass(self, x: Tensor, picture: Tensor, colour: Tensor, candidate: Tensor) -> Pass:
        auto, flow = self.auto, self.flow
        x, aligned, whole = self.corrected_input(x, picture, colour, candidate)
        plain = partial(flow, auto.plain_pass, x)
        return Pass.of(
            *(flow.either(aligned, partial(flow, auto.aligned_pass, x, whole), plain) if auto.alignment else plain())
        )

    def _busy(self, x: Tensor, watched: Watched) -> tuple[Pass, FrozenPass | None]:
        """Learn and audit as far as is due. The correction does not fit foreign images, which get the frozen answer."""
        auto, flow, frames = self.auto, self.flow, watched.frames
        due, learns = flow(auto.take_due, watched.is_due, frames.novelty, frames.familiar)

        def learn() -> Pass:
            corrected, *_ = self.corrected_input(x, watched.picture, frames.colour, auto.candidates.last)
            # While it corrects nothing, it is also the frozen model's pass, which the monitor watches.
            monitored = bool(auto.monitor and due[0] and not auto.candidates.simplest[-1])
            return Pass.of(*flow(auto.learning_pass, corrected, frames.novelty, frames.familiar, monitored))

        learnt = flow.when(learns, learn) if auto.learns_from_passes else None
        needed, given, followed, audits, any_foreign = flow(auto.needed, due, learns, frames.familiar, frames.foreign)

        def output(candidate: Tensor) -> Scored:
            is_given, is_frozen = flow(auto.which_pass, candidate, given)
            run = partial(self.candidate_pass, x, watched.picture, frames.colour, candidate)
            if auto.monitor:
                run = partial(flow.either, is_frozen, lambda: Pass.of(*flow(auto.plain_pass, x, True)), run)
            whole = flow.either(is_given, lambda: learnt, run) if learnt else run()
            return Scored(*flow(auto.scored, whole.logits, whole.features), whole)

        outputs = flow.each(needed, output)

        def compare() -> tuple[Tensor, Tensor]:
            logits, features = (flow.stack(outputs, needed, field) for field in ("logits", "features"))
            return flow(auto.compare, needed, logits, features, frames.novelty, frames.familiar)

        compared = flow.when(audits, compare)
        chosen, frozen = flow.take(outputs, flow.either(audits, lambda: compared[0], lambda: followed)), None
        if auto.monitor and audits and 0 in outputs and outputs[0].whole.moments:
            frozen = FrozenPass(outputs[0].logits, chosen.logits, outputs[0].whole.moments, compared[1])

        def with_foreign() -> Pass:
            return self._where_foreign(frames.foreign, flow.take(outputs, auto.candidates.first).whole, chosen.whole)

        return flow.either(any_foreign, with_foreign, lambda: chosen.whole), frozen

    def _where_foreign(self, foreign: Tensor, frozen: Pass, corrected: Pass) -> Pass:
        task, output = self.auto.task, None

        def mixed(*pair: Tensor) -> Tensor:
            return self.flow(self.auto.where_foreign, foreign, *pair)[0]

        logits, features = mixed(frozen.logits, corrected.logits), mixed(frozen.features, corrected.features)
        if task.carries_more and self.flow.is_recorded:
            output = tuple(map(mixed, frozen.output, corrected.output))
        elif task.carries_more:
            sources = [(frozen if is_foreign else corrected).output for is_foreign in foreign.tolist()]
            output = task.join([task.take(source, [row], len(sources)) for row, source in enumerate(sources)])
        return Pass(logits, features, output)

    def _answer(self, chosen: Pass, frames: Frames) -> tuple[Tensor, Grounds, Grounds | None]:
        """A stage learns from a block before it answers its last images, unless it reads the images in order."""
        auto, flow = self.auto, self.flow
        logits, features, usable = flow(auto.to_answer, chosen.logits, chosen.features, frames.familiar, frames.foreign)
        shared, each = (frames.novelty, usable, features), [logits]
        number = 0
        for stage in auto.all_stages:
            if isinstance(stage, TaughtLabels) and stage.count:
                (each[-1],) = flow(auto.move_taught, each[-1], features, usable, frames.foreign)
            if not isinstance(stage, AnswerStage):
                continue
            learn = partial(flow.when, frames.closes, partial(flow, auto.learn_answers, number, *shared, each[-1]))
            move = partial(flow, auto.move_answers, number, each[-1], features, usable, frames.foreign)
            if not stage.gives_context:
                learn()
            each += flow.either(stage.acts, move, partial(tuple, each[-1:]))
            if stage.gives_context:
                learn()
            number += 1
        flow.when(frames.holds, lambda: flow(auto.hold_answers, False, *shared, *each))
        block = flow.when(frames.closes, lambda: flow(auto.hold_answers, True, *shared, *each))
        (answers,) = flow(auto.moved_by, chosen.logits, logits, each[-1])
        block = block and self._grounds(*block)
        if block and auto.monitor and auto.taught and auto.taught.count:
            # The estimate of accuracy rests on the source, and would take every taught answer for a mistake.
            block = block._replace(answers=block.logits + block.context, out_of_context=block.logits)
        return answers, self._grounds(*shared, *each), block

    def _grounds(self, novelty: Tensor, usable: Tensor, features: Tensor, *each: Tensor) -> Grounds:
        without_context = sum(not stage.gives_context for stage in self.auto.answer_stages)
        return Grounds(each[0], features, each[-1], each[without_context], novelty, usable)
