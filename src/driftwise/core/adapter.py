"""The adapter contract. A method says what it is made of and what one step does; all else follows from its state."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from driftwise.core import settings as base
from driftwise.core.execution import Executor, has_bfloat16
from driftwise.core.health.guard import COLLAPSED_ABOVE, Guard
from driftwise.core.health.monitor import Health, Monitor
from driftwise.core.input.intake import Intake, Normalization
from driftwise.core.input.source import Source, SourceData
from driftwise.core.learning.augmentation import cotta_views
from driftwise.core.learning.random import Random
from driftwise.core.model.cloning import clone, unwrap
from driftwise.core.model.network import HALF_PRECISION, Network, Running
from driftwise.core.model.probing import Shapes, placement, probe
from driftwise.core.state import Snapshot, State, assign, changing_state_of, restore, snapshot, state_of
from driftwise.core.state.storage import weights_by_digest, write_state
from driftwise.errors import DriftwiseError, DriftwiseWarning

Augmentation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Description:
    """What an adapter changes in the model."""

    method: str
    statistics_layers: tuple[str, ...]
    trained_layers: tuple[str, ...]
    trained_parameters: int
    total_parameters: int

    def __str__(self) -> str:
        return (
            f"{self.method} adapts the statistics of {len(self.statistics_layers)} layers, and trains "
            f"{self.trained_parameters:,} of {self.total_parameters:,} parameters in {len(self.trained_layers)} layers."
        )


class _Lock:
    """A lock of which each copy of an adapter gets a new one."""

    def __init__(self) -> None:
        self.held = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Lock, ()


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
    settings: Any

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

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

    # What follows from that.

    @classmethod
    def configure(cls, **settings: Any) -> Any:
        """Check `settings`, which may be text, and return them with their defaults."""
        return base.parse_settings(cls.name, cls.Settings, cls.presets, settings)

    def __init__(
        self,
        model: nn.Module,
        *,
        source: SourceData | None = None,
        seed: int | Random = 0,
        normalization: Normalization | None = None,
        features: str | None = None,
        multilabel: bool = False,
        augmentation: Augmentation | None = None,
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
        device, self._dtype = placement(model)
        if not (isinstance(seed, Random) or (isinstance(seed, Integral) and 0 <= int(seed) < 2**63)):
            raise DriftwiseError(f"The seed cannot be {seed!r}. Give a whole number, 0 or more.")
        if multilabel and not self.handles_multilabel:
            raise DriftwiseError(f"{self.name} assumes one class an image. For a multi-label head use auto or tent.")
        if not self.has_source:
            self.without_source()
        if augmentation is not None:
            self.executor.give_up("a custom augmentation would draw its random numbers only once")
        # In a tuple, so that a transform which is a module is not taken for state.
        self._augmentation = (augmentation,)
        self._lock = _Lock()
        self._checked_sizes: set[torch.Size] = set()
        self._initial: State = {}
        self._running = Running(features=features, multilabel=multilabel)
        self._fast = fast
        with self._exclusive(device), _own_draws(seed):
            self.random = seed if isinstance(seed, Random) else Random(int(seed))
            self._model_digests = frozenset(weights_by_digest(unwrap(model)))
            self.intake = Intake(normalization, self.needs_images(), torch.promote_types(self._dtype, torch.float32))
            self._predictor = (self.build(model),)
            trains = any(parameter.requires_grad for parameter in self.parameters())
            self.monitor = Monitor(self.predictor, trains, model) if monitor or guard else None
            self.guard = Guard() if guard else None
            self.to(device)
            if self.uses_features or features:
                self.predictor.feature_layers()
            if source is not None:
                self._learn_source(Source(source, self.intake, self.random, multilabel))
            self._initial = snapshot(changing_state_of(self))

    @property
    def predictor(self) -> Network:
        return self._predictor[0]

    def forward(self, batch: Tensor) -> Tensor:
        """Predict the batch, and learn from it. An image with NaN or infinite values gets a row of NaN."""
        with self._exclusive():
            x = self.intake.convert(batch)
            finite, idle, last_frame = self.intake.inspect(x) if len(x) else ([], False, -1)
            shapes = self._accept(x)
            if finite and all(finite):
                logits = self._predict(x, idle, last_frame)
            else:
                logits = x.new_full((len(x), shapes.outputs), torch.nan)
                if any(finite):
                    logits[finite] = self._predict(x[finite], idle, last_frame)
                self._report_rejected([row for row, good in enumerate(finite) if not good])
            return logits.to(self._dtype)

    def augment(self, x: Tensor, default: Callable[..., Tensor] = cotta_views, **options: Any) -> Tensor:
        """`x` augmented as [0,1] images: by the user's function, or else by `default(images, random, **options)`."""
        images, (custom,) = self.intake.to_unit(x), self._augmentation
        if custom is None:
            return self.intake.from_unit(default(images, self.random, **options))
        return self.intake.from_unit(torch.cat([custom(images) for _ in range(options.get("views", 1))]))

    def reset(self) -> None:
        """Become equal to a newly made adapter."""
        with self._exclusive():
            restore(self, self._initial)
            if self.guard:
                self.guard.healthy = {}

    def copy(self) -> Self:
        """An independent adapter in the same state."""
        with self._exclusive():
            return clone(self)

    def save(self, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Write, atomically, all that `driftwise.load` needs to go on exactly. `extra` comes back as `.extra`."""
        with self._exclusive():
            options = {
                "seed": self.random.seed,
                "normalization": self.intake.normalization,
                "features": self._running.features,
                "multilabel": self._running.multilabel,
                "monitor": self.monitor is not None,
                "guard": self.guard is not None,
            }
            description = {
                "method": self.name,
                "settings": asdict(self.settings),
                "options": options,
                "had_source": self.has_source,
                "custom_augmentation": self._augmentation[0] is not None,
                "input_size": self.shapes and self.shapes.input,
                "extra": self.extra if extra is None else dict(extra),
            }
            healthy = self.guard.healthy if self.guard else {}
            groups = {"current": state_of(self), "initial": self._initial, "healthy": healthy}
            write_state(path, description, groups, self._model_digests)

    def export(self) -> nn.Module:
        """An ordinary frozen module of the model's own class, with the adapted weights and statistics."""
        with self._exclusive():
            for note in self.export_notes():
                warnings.warn(note, DriftwiseWarning, stacklevel=2)
            return self.exported()

    def exported(self) -> nn.Module:
        """The module that `export` returns. Override it to fold more of a method's state into ordinary layers."""
        return self.predictor.export()

    def describe(self) -> Description:
        """Which layers, and how many parameters, this adapter changes."""
        networks = [part for part in self.children() if isinstance(part, Network)]
        trained = {name: p.numel() for net in networks for name, p in net.model.named_parameters() if p.requires_grad}
        return Description(
            self.name,
            tuple(self.predictor.patched_layers),
            tuple(dict.fromkeys(name.rpartition(".")[0] for name in trained)),
            sum(trained.values()),
            sum(parameter.numel() for parameter in self.predictor.model.parameters()),
        )

    @property
    def health(self) -> Health:
        """Drift, strength of adaptation and collapse, measured without labels."""
        if self.monitor is None:
            raise DriftwiseError("This adapter is not monitored. Make it with monitor=True or guard=True.")
        with self._exclusive():
            return self.monitor.health(int(self.intake.rejected))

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
        super()._apply(fn, recurse)
        self.executor.forget()
        device, dtype = self.intake.mean.device, self.intake.mean.dtype
        reduced = self._fast and dtype == torch.float32 and has_bfloat16(device)
        self._running.autocast = self._dtype if self._dtype in HALF_PRECISION else torch.bfloat16 if reduced else None
        self._running.channels_last = self._fast
        self._checked_sizes.clear()
        for part in self.modules():
            if isinstance(part, Network):
                part.running = self._running
        return self

    @contextmanager
    def _exclusive(self, device: torch.device | None = None) -> Iterator[None]:
        """One thread at a time, and free of the caller's no_grad, inference_mode and autocast."""
        kind = (device or self.intake.mean.device).type
        with self._lock.held, torch.inference_mode(False), torch.enable_grad(), torch.autocast(kind, enabled=False):
            yield

    def _learn_source(self, source: Source) -> None:
        source.classes = self._accept(source.load(torch.tensor([0]))[0]).classes
        if self.monitor is not None:
            # Evenly spaced rows use no random draw, so a monitor does not change what the method does.
            rows = torch.linspace(0, len(source) - 1, min(len(source), 256)).long()
            self.monitor.take_reference([source.load(part)[0] for part in rows.split(32)])
        self.prepare(source)

    def _accept(self, x: Tensor) -> Shapes:
        """Make sure that the model takes images of this size, and have the state allocated for the first."""
        if self.shapes is not None and (x.shape[1:] in self._checked_sizes or not len(x)):
            return self.shapes
        if not len(x):
            return Shapes.unknown(self.predictor, x)
        shapes = probe(self.predictor, x, self.uses_features)
        if len(self._checked_sizes) > 1000:
            self._checked_sizes.clear()
        self._checked_sizes.add(x.shape[1:])
        if self.shapes is None:
            with _own_draws(self.random):
                self.allocate(shapes)
            if self.monitor is not None:
                self.monitor.allocate(shapes.zeros(2, *shapes.input))
            self.shapes = shapes
            self._initial = snapshot(changing_state_of(self))
        return self.shapes

    def _predict(self, x: Tensor, idle: bool, last_frame: int) -> Tensor:
        if idle:
            # Hours of a black or stuck camera would otherwise be learnt as the new domain.
            before = {name: tensor.clone() for name, tensor in changing_state_of(self).items()}
            logits = self.step(x).detach().clone()
            restore(self, before)
        else:
            logits = self.step(x).detach() if self.monitor is None else self._watched_step(x, self.monitor)
        self.intake.last_frame.fill_(last_frame)
        assert self.shapes is not None
        return self.shapes.as_model_logits(logits)

    def _watched_step(self, x: Tensor, monitor: Monitor) -> Tensor:
        guard, logits = self.guard, self.step(x).detach()
        if guard and not logits.isfinite().all():
            # No window needs to fill to see that this state is lost, and the caller still gets an answer.
            guard.roll_back(self, self._initial)
            monitor.note_rollback()
            logits = self.step(x).detach()
        monitor.observe(x, logits)
        if guard and monitor.collapse > COLLAPSED_ABOVE:
            guard.roll_back(self, self._initial)
            monitor.note_rollback()
        elif guard:
            guard.keep_if_healthy(self, monitor.collapse, len(x))
        return logits

    def _report_rejected(self, rows: list[int]) -> None:
        if rows:
            self.intake.rejected.add_(len(rows))
            message = f"Rows {rows} of the batch have NaN or infinite values. They were left out; their logits are NaN."
            warnings.warn(message, DriftwiseWarning, stacklevel=5)

    def _resume(self, description: Mapping[str, Any], groups: Mapping[str, State]) -> None:
        """Take on a saved state, in place of preparing from source data."""
        with self._exclusive():
            if description["input_size"] is not None:
                self._accept(self.intake.mean.new_zeros(1, *description["input_size"]))
            assign(self, groups["current"])
            self._initial, self.extra = Snapshot(groups["initial"]), description["extra"]
            if self.guard:
                self.guard.healthy = Snapshot(groups["healthy"])


@contextmanager
def _own_draws(seed: int | Random) -> Iterator[None]:
    """New layers and data loaders draw from torch's global generator: seed it for them, then put it back."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed.seed if isinstance(seed, Random) else int(seed))
        yield
