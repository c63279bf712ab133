"""The description of one run, in plain values that JSON and TOML can hold. Importing it does not import torch."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self, get_args

from driftwise.errors import DriftwiseError

Protocol = Literal["continual", "reset", "short_term", "long_term"]
FROZEN = "source"
MOST_EPOCHS = 10_000
_NO_UNKNOWN_KEYS = {"extra": "forbid"}


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model as `load_model` takes it. `preprocessing` holds the fields that replace what the weights bring."""

    __pydantic_config__ = _NO_UNKNOWN_KEYS

    name: str
    weights: str | None = None
    classes: tuple[str, ...] | str | None = None
    """The names, or the path of a file that lists them."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    scores: int | str | None = None


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """The images of a stream, and the source data."""

    __pydantic_config__ = _NO_UNKNOWN_KEYS

    path: str
    domains: tuple[str, ...] = ()
    """The target domains, in stream order. Empty: all that are not source domains."""
    source: str | None = None
    """A path to labelled source images. None: `source_domains`, or else the benchmark's own, if it has any."""
    source_domains: tuple[str, ...] = ()
    """Domains of `source` (or, without it, of `path`) that are the source data."""
    probe: str | None = None
    """The images on which forgetting is measured. None: a seeded tenth of the source data, held out."""
    corruptions: str | None = None
    """Corruptions to apply to the images, each of which makes a domain."""
    limit: int | None = None
    """Keep only the first images of each domain, after ordering."""
    night: tuple[str, ...] = ()
    """The domains of the night mean. Empty: those that the data marks, or that have "night" in their names."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of `driftwise.data.read`."""

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise DriftwiseError(f"The limit cannot be {self.limit}. Give 1 or more images a domain.")


@dataclass(frozen=True, kw_only=True)
class Run:
    """One method with one seed on one stream."""

    __pydantic_config__ = _NO_UNKNOWN_KEYS

    model: ModelSpec
    data: DataSpec
    method: str = "auto"
    """A method's name, or `file.py:Class`."""
    settings: dict[str, Any] = field(default_factory=dict)
    label: str | None = None
    """What tables call the method, to tell apart two settings of one."""
    order: str | None = None
    """None: shuffled for the protocols with probes, and else the data's own order."""
    protocol: Protocol = "continual"
    epochs: int = 1
    seed: int = 0
    batch_size: int = 10
    device: str = "cpu"
    """A torch device, or "auto" for CUDA where there is one."""
    features: str | None = None
    fast: bool = False
    graph: bool = False
    guard: bool = False
    monitor: bool = False
    keep_probabilities: bool = False

    def __post_init__(self) -> None:
        if self.protocol not in get_args(Protocol):
            raise DriftwiseError(f"There is no protocol '{self.protocol}'. Choose: {', '.join(get_args(Protocol))}.")
        if self.batch_size < 1:
            raise DriftwiseError(f"The batch size cannot be {self.batch_size}. Give 1 or more.")
        if not 0 <= self.seed < 2**32:
            raise DriftwiseError(f"The seed cannot be {self.seed}. Give a whole number from 0 to {2**32 - 1}.")
        if not 1 <= self.epochs <= MOST_EPOCHS:
            raise DriftwiseError(f"The number of epochs cannot be {self.epochs}. Give 1 to {MOST_EPOCHS:,}.")
        if self.epochs > 1 and self.protocol != "long_term":
            raise DriftwiseError("Epochs belong to the long_term protocol. Choose it, or repeat with the order laps:N.")

    @property
    def name(self) -> str:
        """The label, or else the method's name, or the name of a user's class."""
        return self.label or self.method.rpartition(":")[2]

    @property
    def key(self) -> str:
        """A name for this run's folder."""
        return f"{re.sub(r'[^A-Za-z0-9_+=-]+', '_', self.name)[:80]}-seed{self.seed}"

    @property
    def probes(self) -> bool:
        """Whether the protocol measures forgetting."""
        return self.protocol in ("short_term", "long_term")

    def frozen(self) -> Self:
        """The frozen model on the same stream."""
        return replace(self, method=FROZEN, settings={}, label=None, guard=False)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`, with every key and type checked."""
        from pydantic import TypeAdapter, ValidationError

        try:
            return TypeAdapter(cls).validate_python(values)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem.get("ctx", {}).get("error")
            place = ".".join(map(str, problem["loc"]))
            raise DriftwiseError(str(cause or f"'{place}' is wrong in a run: {problem['msg']}.")) from None
