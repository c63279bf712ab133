"""The pieces of `auto`'s step. Each takes and returns tensors, so it can be compiled, replayed or exported."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from driftwise.core import Adapter, Network, captured
from driftwise.core.health.monitor import Status
from driftwise.core.input.padding import picture_lines
from driftwise.core.model.features import output_and_features
from driftwise.methods.auto.aligned_layers import Layers, LayerStatistics
from driftwise.methods.auto.alignment import Alignment, Update
from driftwise.methods.auto.audit import Audit
from driftwise.methods.auto.block import Block
from driftwise.methods.auto.candidates import Candidates
from driftwise.methods.auto.evidence import ClassMix
from driftwise.methods.auto.input_shift import InputShift
from driftwise.methods.auto.overlay import Overlay
from driftwise.methods.auto.schedule import Schedule
from driftwise.methods.auto.stage import AnswerStage, InputStage, Stage
from driftwise.methods.auto.stream_screen import StreamScreen
from driftwise.methods.auto.taught_labels import TaughtLabels
from driftwise.methods.auto.window import Pool

STATUSES: tuple[Status, ...] = ("steady", "adapting", "holding back")
_INFINITE_LOGIT = 100.0
_OTHERWISE_CORRECTED = 0.25


class Pass(NamedTuple):
    """What one forward pass gives."""

    logits: Tensor
    features: Tensor
    output: Any = None
    """The model's own, if it holds more than the logits."""
    moments: tuple[Tensor, ...] = ()
    """What the monitor measures drift on, if that was asked for."""

    @classmethod
    def of(cls, logits: Tensor, features: Tensor, *rest: Any) -> "Pass":
        """From a piece's results, which are flat."""
        if rest and isinstance(rest[0], tuple):
            return cls(logits, features, rest[0][0], rest[1:])
        return cls(logits, features, None, rest)


class Pieces(Adapter):
    """`Auto` makes the parts, and `plan.py` says which piece runs when."""

    network: Network
    layers: Layers
    head: str | None
    _screen: StreamScreen
    stages: nn.ModuleDict
    all_stages: list[Stage]
    input_stages: list[InputStage]
    answer_stages: list[AnswerStage]
    input_shift: InputShift | None
    mix: ClassMix
    learnt: Pool
    candidates: Candidates
    audit: Audit
    schedule: Schedule
    answers: Block | None

    @property
    def alignment(self) -> Alignment | None:
        return getattr(self.stages, Alignment.name, None)

    @property
    def taught(self) -> TaughtLabels | None:
        return getattr(self.stages, TaughtLabels.name, None)

    @property
    def learns_from_passes(self) -> bool:
        return bool(self.alignment or (self.input_stages and not self.task.dense))

    # Watching the input.

    @property
    def overlay(self) -> Overlay | None:
        return self._screen.overlay if self.shapes else None

    @captured
    def learn_overlay(self, x: Tensor) -> tuple[()]:
        assert self.overlay
        self.overlay.learn(x, self._screen.reference_share())
        return ()

    @captured
    def without_overlay(self, x: Tensor) -> tuple[Tensor]:
        assert self.overlay
        return (self.overlay(x),)

    @captured
    def judge(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._screen.judge(x))

    @captured
    def hold_frames(self, *columns: Tensor) -> tuple[()]:
        self._screen.block.hold(*columns)
        return ()

    @captured
    def learn_frames(self, restart: Tensor, *columns: Tensor) -> tuple[Tensor]:
        """Move the window over a block and forget what a change has outdated. Returns whether to `retune`."""
        block, window = self._screen.block, self._screen.window
        block.drop(restart)
        novelty, familiar, colour, power, description = block.close(*columns)
        rate, kept = window.advance(description, novelty, restart)
        self.learnt.length.mul_(kept)
        self.audit.forget(kept * (-novelty.sum() / (2 * window.longest)).exp())
        for stage in self.all_stages:
            stage.forget(kept)
        if self.answers:
            self.answers.drop(restart)
        if self.input_shift:
            # In a fixed scene there is no content to average out, so the latest block shows the light.
            rate = rate.maximum(self._screen.is_fixed * familiar.amax(0))
            self.input_shift.observe(colour, power, familiar, rate)
        return (self.schedule.is_stale(rate + 1 - kept),)

    @captured
    def retune(self) -> tuple[()]:
        """Set the input stages to what the window asks for, and choose anew."""
        if self.overlay:
            self.overlay.is_due.fill_(True)
        if self.input_shift:
            shift = self.input_shift(self.mix.allowance(self._screen.window.chance), self.mix.imbalance)
            for stage in self.input_stages:
                stage.learn(shift)
        self.derive_candidates()
        self.choose()
        return ()

    def derive_candidates(self) -> None:
        self.candidates.derive([stage.acts for stage in (*self.input_stages, self.alignment) if stage])

    def choose(self) -> None:
        candidates, numbers = self.candidates, self.candidates.numbers
        presumed = numbers < 0
        for number, stage in enumerate(self.input_stages, 1):
            presumed = presumed | (numbers == number) & stage.is_plainly_needed()
        self.audit.choose(presumed)
        candidates.follow(self.audit.choice)
        # The frozen model is audited even while it is followed, since the monitor measures drift on those passes.
        audited = (candidates.simplest == numbers) & ((numbers != candidates.followed) | (numbers == 0))
        learns = (numbers == candidates.last) & self.learns_from_passes
        is_free = (candidates.simplest[-1] == candidates.followed) & (candidates.followed > len(self.input_stages))
        self.schedule.set_rates(self._screen.window.length, audited, self.audit.undecided, learns, is_free)

    @captured
    def earn(self, novelty: Tensor, familiar: Tensor, foreign: Tensor, closes: Tensor) -> tuple[Tensor, Tensor]:
        """Whether any pass is due, and whether the batch needs more than the followed candidate's."""
        is_due = self.schedule.earn(novelty, familiar, closes)
        return is_due, is_due | foreign.any()

    def status_number(self) -> tuple[Tensor]:
        """Its place in `STATUSES`."""
        corrects = self.candidates.followed > 0
        for stage in (*(each for each in self.answer_stages if not each.gives_context), self.taught):
            corrects = corrects | stage.acts if stage else corrects
        return (torch.where(corrects, 1, 2 * self.candidates.simplest[-1].sign()),)

    # Forward passes.

    def parts_of(self, candidate: Tensor) -> tuple[Tensor, ...]:
        return self.candidates.parts.index_select(0, candidate[None])[0].unbind()

    def gets_picture(self, candidate: Tensor) -> tuple[Tensor]:
        """Whether there is an overlay to keep from the candidate. The frozen model gets the frames as they come."""
        assert self.overlay
        return (self.overlay.acts & (self.candidates.simplest.index_select(0, candidate[None])[0] > 0),)

    @captured
    def correct_input(self, stage: int, x: Tensor, colour: Tensor) -> tuple[Tensor]:
        corrected = self.input_stages[stage](x, colour)
        if (sampler := self._screen.sampler) and sampler.skips_padding:
            rows, columns = picture_lines(x)
            return (corrected.lerp_(x, 1 - rows[:, None, :, None] * columns[:, None, None]),)
        return (corrected,)

    @captured
    def plain_pass(self, x: Tensor, watched: bool = False) -> tuple[Any, ...]:
        return self.run(x, None, watched)

    @captured
    def aligned_pass(self, x: Tensor, whole: Tensor) -> tuple[Any, ...]:
        return self.run(x, self.alignment.serving(self.alignment.table(whole)) if self.alignment else None)

    @captured
    def learning_pass(self, x: Tensor, novelty: Tensor, familiar: Tensor, watched: bool) -> tuple[Any, ...]:
        """A pass under the whole correction, which updates it. Familiar images take the places of the others."""
        x = x[torch.where(familiar > 0, torch.arange(x.shape[0], device=x.device), novelty.argmax())]
        rate = self.learnt.add(count := novelty.sum())
        update = self.alignment and Update(self.alignment, self.mix, rate, count, self.learnt.chance)
        results = self.run(x, update, watched)
        if update:
            update.commit()
            self.derive_candidates()
            self.candidates.follow(self.audit.choice)
        if not self.task.dense:
            self.mix.observe(_finite(results[0]), rate, self.learnt.chance)
        return results

    def run(self, x: Tensor, statistics: LayerStatistics | None, watched: bool = False) -> tuple[Any, ...]:
        """What `Pass.of` takes."""
        watching: AbstractContextManager[list[Tensor]] = nullcontext([])
        if watched and self.monitor:
            watching = self.monitor.watching(self.network, x)
        with watching as moments, self.layers.using(statistics):
            output, logits, features = output_and_features(
                self.network, self.head, x, "observe" if statistics else "stored"
            )
        return logits, features, *([(output,)] if self.task.carries_more else []), *moments

    # Auditing.

    @captured
    def take_due(self, is_due: Tensor, novelty: Tensor, familiar: Tensor) -> tuple[Tensor, Tensor]:
        """The candidates to audit, and whether to learn."""
        due = self.schedule.take(is_due, novelty, familiar, self.candidates.simplest == self.candidates.followed)
        return due, due[-1] & (novelty.sum() > 0) & self.learns_from_passes

    @captured
    def needed(self, due: Tensor, learnt: Tensor, familiar: Tensor, foreign: Tensor) -> tuple[Tensor, ...]:
        """The candidates whose output is needed, the one whose the learning pass gave, and the followed one."""
        candidates, numbers = self.candidates, self.candidates.numbers
        wanted = due | (numbers == candidates.followed) | ((numbers == 0) & foreign.any())
        given = torch.where(learnt & (familiar.amin(0) > 0), candidates.simplest[-1], -1)
        return candidates.passes_for(wanted), given, candidates.followed.clone(), due.any(), foreign.any()

    def which_pass(self, candidate: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        return candidate == given, candidate == 0

    def scored(self, logits: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        return _finite(self.task.sampled(logits)), features.nan_to_num(0, 0, 0)

    @captured
    def compare(
        self, ran: Tensor, logits: Tensor, features: Tensor, novelty: Tensor, familiar: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the candidate that answers, and the batch's share of what is known of the frozen model."""
        simplest, before = self.candidates.simplest, self.candidates.followed.clone()
        outputs = (part.index_select(0, simplest) for part in (ran, logits, features))
        rates = self.audit.observe(self.task, tuple(outputs), familiar, novelty.sum().clamp(min=1))
        self.choose()
        after = self.candidates.followed
        return torch.where(ran.index_select(0, after[None])[0], after, before), rates[0, 0]

    def where_foreign(self, foreign: Tensor, frozen: Tensor, corrected: Tensor) -> tuple[Tensor]:
        return (torch.where(foreign.view(-1, *[1] * (frozen.ndim - 1)), frozen, corrected),)

    # A classifier's answers.

    def to_answer(self, logits: Tensor, features: Tensor, familiar: Tensor, foreign: Tensor) -> tuple[Tensor, ...]:
        return *self.scored(logits, features), familiar + foreign

    @captured
    def learn_answers(self, stage: int, *columns: Tensor) -> tuple[()]:
        """From the held rows, and then from these novelties, usable rows, features and logits."""
        held = self.answers.columns() if self.answers else []
        novelty, usable, features, logits = map(torch.cat, zip((*held[:3], held[3 + stage]), columns, strict=True))
        self.answer_stages[stage].learn(logits, features, novelty, usable)
        return ()

    @captured
    def move_answers(self, stage: int, *arguments: Tensor) -> tuple[Tensor]:
        return (self.answer_stages[stage](*arguments),)

    def label_weights(self) -> Tensor:
        """How far each taught label still holds: its image is of the recent kind, and was corrected as they are."""
        assert self.taught
        descriptions, was_corrected = self.taught.conditions[:, :-1], self.taught.conditions[:, -1] > 0
        is_alike = was_corrected == (self.candidates.followed > 0)
        return self._screen.kinship(descriptions) * torch.where(is_alike, 1, _OTHERWISE_CORRECTED)

    def move_taught(self, logits: Tensor, features: Tensor, usable: Tensor, foreign: Tensor) -> tuple[Tensor]:
        """Not captured, since the stage's tensors grow."""
        assert self.taught
        return (self.taught(logits, features, usable * ~foreign, self.label_weights()),)

    @captured
    def hold_answers(self, closes: bool, *columns: Tensor) -> tuple[Tensor, ...]:
        assert self.answers
        if closes:
            return tuple(self.answers.close(*columns))
        self.answers.hold(*columns)
        return ()

    def moved_by(self, logits: Tensor, before: Tensor, after: Tensor) -> tuple[Tensor]:
        """A logit that was not finite stays as it was."""
        return (logits + (after - before),)


def _finite(logits: Tensor) -> Tensor:
    return logits.nan_to_num(0.0, _INFINITE_LOGIT, -_INFINITE_LOGIT)
