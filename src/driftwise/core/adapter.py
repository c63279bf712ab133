"""The adapter contract. A method says what it is made of and what one step does; all else follows from its state."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from driftwise.core import settings as base
from driftwise.core.execution import Executor, has_bfloat16
from driftwise.core.execution.context import Lock, own_draws
from driftwise.core.health.guard import Guard
from driftwise.core.health.monitor import Health, Monitor, Status
from driftwise.core.input.feeding import Feeder
from driftwise.core.input.intake import Intake, Normalization, as_mask
from driftwise.core.input.notices import Notices
from driftwise.core.input.recent import Recent
from driftwise.core.input.screen import Screen
from driftwise.core.input.source import Source, SourceData
from driftwise.core.learning.augmentation import cotta_views
from driftwise.core.learning.random import Random
from driftwise.core.model.black_box import BlackBox
from driftwise.core.model.cloning import aliases, clone, plain_copy, unwrap
from driftwise.core.model.description import Description
from driftwise.core.model.fidelity import UsersModel
from driftwise.core.model.forms import Model, as_module
from driftwise.core.model.network import Network, Running
from driftwise.core.model.normalization import BatchStatistics
from driftwise.core.model.passes import output_for, recorded_outputs
from driftwise.core.model.probing import Shapes, placement, probe
from driftwise.core.model.weights import HALF_PRECISION, lay_out, named_tensors, once_for_each_memory, shareable_copy
from driftwise.core.named_streams import Streams
from driftwise.core.state import Layout, Scope, Stored
from driftwise.core.state.saving import Origin, StateFiles
from driftwise.core.state.storage import weights_by_digest
from driftwise.core.state.streams import States
from driftwise.core.step import Step
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.tasks import Detection, MultiLabel, SingleLabel, Task, nested
from driftwise.tasks.recognition import Expectation, Scores
from driftwise.tasks.zero_shot import PROMPT, Classes, ZeroShotClassifier, tokenize

Augmentation = Callable[[Tensor], Tensor]


class Adapter(nn.Module):
    """Predicts, and learns from each batch. See `driftwise.adapt` for the arguments.

    A method overrides `build` and `step`, and if need be `allocate` and `prepare`. Whatever it changes must be a
    parameter or buffer (`self.count = nn.Buffer(...)`), changed in place.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[base.Settings]] = base.Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    uses_source: ClassVar[bool] = False
    """Whether some setting makes the method use source data."""
    uses_features: ClassVar[bool] = False
    handles_multilabel: ClassVar[bool] = False
    dense_tasks: ClassVar[tuple[str, ...]] = ()
    """Which of "segmentation" and "detection" the method can do. A model of another dense task is refused."""
    audits_itself: ClassVar[bool] = False
    """Whether the method compares its answers with the frozen model's, and so feeds the monitor and needs no guard."""
    takes_overlay: ClassVar[bool] = False
    shares_weights: ClassVar[bool] = False
    """A promise to write only to weights that came from `trainable` or `follow`, so that the rest can be held once.
    It is not inherited, since a subclass may write to any."""
    stored: ClassVar[Stored] = Stored("random", "intake", "screen", "monitor", "guard", at={"screen": "_screen"})
    settings: Any

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()
        if "shares_weights" not in vars(cls):
            cls.shares_weights = cls.__module__.startswith("driftwise.methods.")

    # What a method defines.

    def build(self, model: nn.Module) -> Network:
        """Make the networks and other parts, and return the network that predicts."""
        raise NotImplementedError

    def allocate(self, shapes: Shapes) -> None:
        """Declare the state whose size depends on the data. Called once, before `prepare` and the first step."""

    def prepare(self, source: Source) -> None:
        """Learn from source data, if there is any. Not called on loading, so the outcome must go into the state."""

    def step(self, x: Tensor) -> Tensor:
        """Return the logits for a batch of finite images, and learn from it."""
        raise NotImplementedError

    def without_source(self) -> None:
        """Called before `build` if there is no source data: raise, or replace `self.settings`, if that matters."""

    def needs_images(self) -> bool:
        """Whether the method calls `augment`, and so must know its input as [0,1] images."""
        return False

    def export_notes(self) -> list[str]:
        """What an exported model cannot carry over, besides going on adapting."""
        return []

    def prefers_channels_last(self) -> bool:
        """Whether to run in that layout on a CPU even without `fast`. It is quicker, and rounds differently."""
        return False

    def status(self) -> Status | None:
        """What a method that `audits_itself` is doing. For the others, the monitor tells."""
        return None

    @property
    def uses_batch_statistics(self) -> bool:
        """Whether an image's answer rests on the rest of its batch, so that small or one-class batches do harm."""
        return any(isinstance(norm, BatchStatistics) for norm in self.predictor.norms)

    # What follows from that.

    def warn_idle(self, cause: str, remedy: str) -> None:
        """Say, once, that the method can do nothing for this model or input. Call it outside captured pieces."""
        self._notices.once(f"{self.name} can do nothing here: {cause}. {remedy}")

    @classmethod
    def configure(cls, **settings: Any) -> Any:
        """Check `settings`, which may be text, and return them with their defaults."""
        return base.parse_settings(cls.name, cls.Settings, cls.presets, settings)

    def __init__(
        self,
        model: Model,
        *,
        source: SourceData | None = None,
        seed: int | Random = 0,
        normalization: Normalization | None = None,
        features: str | None = None,
        multilabel: bool = False,
        task: str | None = None,
        scores: Scores = None,
        classes: Classes | None = None,
        tokenizer: Callable[..., Any] | None = None,
        prompt: str = PROMPT,
        augmentation: Augmentation | None = None,
        overlay: Any = None,
        fast: bool = False,
        graph: bool = False,
        monitor: bool = False,
        guard: bool = False,
        _had_source: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.settings = self.configure(**settings)
        self.has_source = source is not None or _had_source
        self.extra: dict[str, Any] = {}
        self.shapes: Shapes | None = None
        self.executor = Executor(compile=fast, graph=graph)
        model = as_module(model)
        device, self.model_dtype = placement(model)
        if box := model if isinstance(model, BlackBox) else None:
            self.executor.give_up("the model runs outside torch")
            normalization = (0.0, 1.0) if box.takes_bytes and normalization is None else normalization
        if not (isinstance(seed, Random) or (isinstance(seed, Integral) and 0 <= int(seed) < 2**63)):
            raise DriftwiseError(f"The seed cannot be {seed!r}. Give a whole number, 0 or more.")
        expected = Expectation.of(unwrap(model), task, multilabel, scores, classes is not None)
        self._require_task(expected.kind or SingleLabel)
        tokens = None if classes is None else tokenize(unwrap(model), classes, tokenizer, prompt)
        if not self.has_source:
            self.without_source()
        if augmentation is not None:
            self.executor.give_up("a custom augmentation would draw its random numbers only once")
        # In a tuple, so that a transform which is a module is not taken for state.
        self._augmentation = (augmentation,)
        self._lock = Lock()
        if overlay is not None and not self.takes_overlay:
            raise DriftwiseError(f"{self.name} cannot leave an overlay out. Use auto, or give no overlay.")
        self._overlay = None if overlay is None else as_mask(overlay)
        self._checked_sizes: set[torch.Size] = set()
        self._running = Running(features=features, expected=expected)
        self._notices, self._recent = Notices(), Recent()
        self._fast = fast and not box
        self.stream_states = States(Layout(self, trusting=self.shares_weights))
        self.random = seed if isinstance(seed, Random) else Random(int(seed))
        options: dict[str, Any] = {
            "seed": self.random.seed,
            "features": features,
            "multilabel": expected.kind is MultiLabel,
            "task": task,
            "scores": expected.scores is not None,
            "scores_at": expected.choice,
            "classes": tokens,
            "monitor": monitor or guard,
            "guard": guard,
        }
        self._origin = Origin(self.name, asdict(self.settings), options, self.has_source, augmentation is not None)
        with self._lock.on(device), own_draws(self.random.seed):
            self._model_digests = frozenset(weights_by_digest(unwrap(model)))
            self._users_model = UsersModel(unwrap(model), () if tokens else self._model_digests)
            if tokens:
                model = ZeroShotClassifier(plain_copy(model), tokens)
            self._original = (shareable_copy(model),)
            parts_from = self._original[0] if self.shares_weights else model
            volumes = any(isinstance(part, nn.Conv3d) for part in model.modules())
            precise = torch.promote_types(self.model_dtype, torch.float32)
            self.intake = Intake(normalization, self.needs_images(), precise, volumes, bool(box and box.channels_last))
            options["normalization"] = self.intake.normalization
            self._predictor = (self.build(parts_from),)
            trains = any(parameter.requires_grad for parameter in self.parameters())
            self.monitor = Monitor(self.predictor, trains, parts_from) if monitor or guard else None
            self.guard = Guard() if guard else None
            self.to(device)
            if self.uses_features or features:
                self.predictor.feature_layers()
            if source is not None:
                self._learn_source(Source(source, self.intake, self.random))
            self._start_here()

    @property
    def predictor(self) -> Network:
        return self._predictor[0]

    @property
    def task(self) -> Task:
        """The kind of output. If only an image can show it, it is taken for single-label until the first."""
        return self._running.known_task

    @property
    def streams(self) -> Streams:
        """The named streams. `adapter.streams["yard"]` has `health`, `reset`, `save` and `export`."""
        return Streams(self, self.state_files)

    @property
    def state_files(self) -> StateFiles:
        def allocate(size: tuple[int, ...]) -> None:
            self.try_input_size(self.intake.mean.new_zeros(1, *size))

        model = self._original[0], self._model_digests
        return StateFiles(self._origin, self.stream_states, *model, self._exclusive, allocate, self._refresh)

    def forward(self, batch: Tensor | Sequence[Tensor], stream: str | Sequence[str] | None = None) -> Any:
        """Predict the batch, and learn from it. An image with NaN or infinite values gets a row of NaN.

        A classifier's answer is a tensor; a segmenter's or detector's has the form of the model's own output.
        `stream` names the batch's stream, or each image's. Each stream adapts as if it had the adapter to itself.
        """
        answer = self.forward_with_step(batch, stream)[0]
        return nested.map_tensors(lambda part: part.to(self.model_dtype) if part.is_floating_point() else part, answer)

    def forward_with_step(
        self, batch: Tensor | Sequence[Tensor], stream: str | Sequence[str] | None = None
    ) -> tuple[Any, Step | None]:
        """As `forward`. For finite images of one stream, the step's whole record comes with the answer."""
        parts = self.intake, self.stream_states, self.predictor, self._checked_sizes
        with self._exclusive():
            return Feeder(*parts, self.try_input_size, self._begin_together, self._watched_step, self._reject)(
                batch, stream
            )

    def teach(self, images: Tensor | Sequence[Tensor], labels: Any, stream: str | Sequence[str] | None = None) -> None:
        """Learn from images of the stream and their class numbers, at any time. It trains no weight of the model.

        Only `auto` can be taught, and only around a single-label classifier. Input that is refused changes nothing.
        """
        raise DriftwiseError(
            f"{self.name} cannot be taught. Use auto, which takes labels for a single-label classifier."
        )

    def augment(self, x: Tensor, default: Callable[..., Tensor] = cotta_views, **options: Any) -> Tensor:
        """`x` augmented as [0,1] images: by the user's function, or else by `default(images, random, **options)`."""
        (custom,) = self._augmentation

        def change(images: Tensor) -> Tensor:
            if custom is None:
                return default(images, self.random, **options)
            return torch.cat([custom(images) for _ in range(options.get("views", 1))])

        return self.intake.from_unit(self.intake.on_frames(change, self.intake.to_unit(x)))

    def reset(self) -> None:
        """Become equal to a newly made adapter, which has no named streams."""
        with self._exclusive():
            self.stream_states.reset()
            self._recent = Recent()

    def copy(self) -> Self:
        """An independent adapter in the same state. What never changes is shared, not copied."""
        with self._exclusive():
            unchanging = [
                tensor for _, tensor in self.stream_states.layout.find(Scope.WEIGHTS, Scope.CONSTANT).values()
            ]
            return clone(self, aliases([*unchanging, *self._weights()]))

    def save(self, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Write, atomically, all that `driftwise.load` needs to go on exactly. `extra` comes back as `.extra`."""
        self.state_files.save(path, self.extra if extra is None else extra)

    def export(self) -> nn.Module:
        """An ordinary frozen module of the model's own class, with the adapted weights and statistics."""
        model, notes = self.export_with_notes()
        for note in notes:
            warnings.warn(note, DriftwiseWarning, stacklevel=2)
        return model

    def export_with_notes(self, trial: Sequence[Tensor] = ()) -> tuple[nn.Module, list[str]]:
        """What the export loses is measured on the `trial` batches, if any are given, and nothing is learnt."""
        if isinstance(self.predictor.model, BlackBox):
            raise DriftwiseError(
                "A correction cannot be folded into an ONNX file or a function, whose layers are closed. "
                "For a file, use driftwise export --adaptive."
            )
        with self._exclusive():
            going_on = self.copy() if trial else self
            for batch in trial:
                going_on(batch)
            model, notes, active = self.exported(), self.export_notes(), self.stream_states.active
            if notes:
                notes[-1] += " " + going_on._recent.export_note(active, self.predictor, self._original[0], model)
        return model, notes

    def exported(self) -> nn.Module:
        """The module that `export` returns. Override it to fold more of a method's state into ordinary layers."""
        return self.predictor.export()

    def describe(self) -> Description:
        """Which layers, and how many parameters, this adapter changes."""
        networks = [part for part in self.children() if isinstance(part, Network)]
        return Description.of(self.name, self.predictor, networks)

    @property
    def health(self) -> Health:
        """A status in a word, the estimated accuracy, drift, strength and collapse, all measured without labels."""
        if self.monitor is None:
            raise DriftwiseError("This adapter is not monitored. Make it with monitor=True or guard=True.")
        with self._exclusive():
            return self.monitor.health(int(self.intake.rejected), self.status(), self.guard is not None)

    def train(self, mode: bool = True) -> Self:
        """An adapter has one mode, whatever an enclosing module is switched to."""
        return self

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in asdict(self.settings).items())
        return f"{type(self).__name__}({settings})"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`: tensors move, so captured steps are void and the precision is chosen anew."""
        if fn(self.intake.mean).dtype != self.intake.mean.dtype:
            raise DriftwiseError("An adapter's type cannot change. Convert the model, and make an adapter from that.")
        fn = once_for_each_memory(fn)
        super()._apply(fn, recurse)
        self._original[0]._apply(fn)
        self.stream_states.convert(fn)
        self._recent.convert(fn)
        self.executor.forget()
        self._choose_precision()
        self._running.channels_last = self._fast or (
            self.intake.mean.device.type == "cpu" and self.prefers_channels_last()
        )
        self._checked_sizes.clear()
        for part in self.modules():
            if isinstance(part, Network):
                part.running = self._running
        return self

    def _choose_precision(self) -> None:
        like = self.intake.mean
        # In bfloat16, a box's corner would be off by several pixels.
        reduced = self._fast and like.dtype == torch.float32 and not isinstance(self.task, Detection)
        self._running.autocast = torch.bfloat16 if reduced and has_bfloat16(like.device) else None
        if self.model_dtype in HALF_PRECISION:
            self._running.autocast = self.model_dtype

    # What a method that audits itself replaces.

    def _new_screen(self, shapes: Shapes) -> Screen:
        return Screen(shapes, self.intake)

    def _begin_together(self, batches: Mapping[str, Tensor]) -> Mapping[str, Any]:
        """For those of the named streams that can share a forward pass, what `_respond` goes on from."""
        return {}

    def _respond(self, x: Tensor, begun: Any) -> Step:
        dead, noise, _ = self._screen(x)
        is_dead, is_noise = torch.stack([dead.all(), (dead | noise).all()]).tolist()
        if not (is_dead or (is_noise and self.guard)):
            return Step(self.step(x).detach(), usable=not is_noise)
        # Hours of a black or stuck camera would otherwise be learnt as the new domain.
        before = self.stream_states.copy_of_current()
        logits = self.step(x).detach().clone()
        self.stream_states.layout.restore(before)
        return Step(logits, usable=False, learnt=False)

    def _refresh(self, migrated: bool) -> None:
        """Compute anew what follows from the rest of a state that has been loaded."""
        if self.shapes:
            self._screen.refresh()

    # The rest is the adapter's own.

    def _watched_step(self, x: Tensor, begun: Any) -> Step:
        task = self.task
        if self.uses_batch_statistics and not task.dense:
            self._notices.note_batch_size(self.name, len(x))
        with ExitStack() as hooks:
            outputs = (
                hooks.enter_context(recorded_outputs(self)) if task.carries_more and not self.audits_itself else []
            )
            step = self._respond(x, begun)
            step = self._monitored(x, step, self.monitor) if self.monitor else step
        self._note_size(x)
        self._notices.note_use(step.learnt)
        if step.learnt:
            self._recent.note(self.stream_states.active, x, step.logits)
        if step.answer is None:
            output = output_for(step.logits, outputs, task) if task.carries_more else None
            return step._replace(answer=task.answer(step.logits, output))
        return step

    def _monitored(self, x: Tensor, step: Step, monitor: Monitor) -> Step:
        monitor.unusable.fill_(not step.usable)
        if not step.learnt:
            return step
        if self.guard and not step.logits.amax(-1).isfinite().all():
            # No window needs to fill to see that this state is lost, and the caller still gets an answer.
            self.guard.roll_back(self.stream_states, monitor)
            step = self._respond(x, None) if self.audits_itself else Step(self.step(x).detach())
        if self.audits_itself:
            monitor.read(self.task, x, step)
            return step
        frozen = monitor.observe(self.task, x, step.logits, guarded=self.guard is not None)
        if not self.guard:
            return step
        self.guard.review(self.stream_states, monitor, len(x))
        return Step(frozen) if monitor.harm.found else step

    def _reject(self, images: int, all_of_them: bool) -> None:
        self.intake.rejected.add_(images)
        if self.monitor and all_of_them:
            self.monitor.unusable.fill_(True)

    def _exclusive(self) -> AbstractContextManager[None]:
        return self._lock.on(self.intake.mean.device)

    def _start_here(self) -> None:
        """Make the present state the one that `reset` returns to, and that new streams begin with."""
        self.stream_states.start_from(self.stream_states.current(), self._weights())

    def _weights(self) -> list[Tensor]:
        return [tensor for _, tensor in named_tensors(self._original[0])]

    def _require_task(self, kind: type[Task]) -> None:
        if kind is MultiLabel and not self.handles_multilabel:
            raise DriftwiseError(f"{self.name} assumes one class an image. For a multi-label head use auto or tent.")
        if kind.dense and kind.name not in self.dense_tasks:
            raise DriftwiseError(
                f"{self.name} cannot adapt a model for {kind.name}. Use auto, norm or dua, which work for every task."
            )

    def _learn_source(self, source: Source) -> None:
        source.classes = self.try_input_size(source.images(torch.tensor([0]))).classes
        source.task = self.task
        source.load(torch.tensor([0]))  # labels of the wrong form show now, whether or not the method uses them
        self._origin.source_digest = source.digest()
        if self.monitor is not None:
            self.monitor.learn_source(source)
        try:
            self.prepare(source)
        except (TypeError, AttributeError):
            # A method that takes labels for granted has met None in their place.
            if not self.task.dense:
                source.require_labels()
            raise

    def _note_size(self, x: Tensor) -> None:
        if len(self._checked_sizes) > 1000:
            self._checked_sizes.clear()
        self._checked_sizes.add(x.shape[1:])

    def try_input_size(self, x: Tensor) -> Shapes:
        """Make sure that the model takes images of this size, and have the state allocated for the first."""
        if self.shapes is not None and (x.shape[1:] in self._checked_sizes or not len(x)):
            return self.shapes
        if self.shapes is not None and self.task.dense and x.shape[1:-2] == self.shapes.input[:-2]:
            # Every image may have a size of its own, and trying each one first would triple the cost.
            return self.shapes
        if not len(x):
            return Shapes.unknown(self.predictor, x, self._users_model)
        shapes = probe(self.predictor, x, self.uses_features, self._users_model)
        self._require_task(type(self.task))
        self._note_size(x)
        if self.shapes is None:
            self._choose_precision()
            if self.task.carries_more:
                self.executor.give_up("the model's output holds more than its class scores")
            if self.predictor.patched_layers and not self.predictor.layers_in_use:
                self.warn_idle(
                    "the model never calls the normalisation layers that it adapts",
                    "If they have been fused into other layers, pass the model as it was before that.",
                )
            if self._running.channels_last and self.prefers_channels_last():
                # Otherwise each pass would reorder them.
                lay_out([self, *self._original], torch.channels_last)
            self._screen = self._new_screen(shapes)
            with own_draws(self.random.seed):
                self.allocate(shapes)
            if self.monitor is not None:
                self.monitor.allocate(shapes, self.has_source)
            self.shapes, self._origin.input_size = shapes, shapes.input
            self._start_here()
            for name in self.stream_states.named:  # These came from unused adapters' files, and lack the new tensors.
                self.stream_states.start(name)
        return self.shapes
