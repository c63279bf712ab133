"""A stream as sweeps and studies describe it: the model, the images and the protocol, without a method."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from driftwise.core.settings import suggestion
from driftwise.data.class_files import class_file
from driftwise.data.text import split_names
from driftwise.errors import DriftwiseError
from driftwise.runs.spec import FROZEN, DataSpec, ModelSpec, Protocol, Run

_MODEL_FAMILIES = ("timm:", "torchvision:", "hf:", "builtin:")
_ORDER_FILE = re.compile(r"(?:file:)?(.+\.np[yz](?::.+)?)", re.IGNORECASE)


def _listed(value: Any) -> Any:
    return split_names(str(value)) if isinstance(value, str | int) else value


# 10 may be written "10", but true is not 1.
Whole = Annotated[int, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Commas = Annotated[str, BeforeValidator(lambda value: ",".join(map(str, value)) if isinstance(value, list) else value)]
Seeds = Annotated[tuple[Whole, ...], BeforeValidator(_listed)]


class Checked(BaseModel):
    """A table of a TOML file."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


C = TypeVar("C", bound=Checked)


def parse(kind: type[C], values: Any, place: str) -> C:
    """Check a table. `place` says in an error where it stands."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and is the better thing to report.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        key, valid = ".".join(map(str, problem["loc"])), list(kind.model_fields)
        if problem["type"] == "extra_forbidden":
            message = f"there is no key '{key}'. {suggestion(key, valid)}The keys are: {', '.join(valid)}."
        elif problem["type"] == "missing":
            message = f"the key '{key}' is missing. Add it."
        else:
            message = f"{key or 'this'} cannot be {problem['input']!r}. {problem['msg']}."
        raise DriftwiseError(f"{place}: {message}") from None


class StreamSpec(Checked):
    """`{seed}` in `model` or `weights` stands for the run's seed, where each seed has a source model of its own."""

    model: str
    weights: str | None = None
    classes: tuple[str, ...] | str | None = None
    preprocessing: dict[str, Any] = {}
    features: str | None = None
    stages: tuple[Commas, ...] = ()
    """The model's stages from input to output, each as a value of the setting `layers`."""

    data: Annotated[str, Field(min_length=1)]
    domains: Names = ()
    source: str | None = None
    source_domains: Names = ()
    probe: str | None = None
    corruptions: Commas | None = None
    night: Names = ()
    options: dict[str, Any] = {}
    limit: Whole | None = None

    order: str | None = None
    protocol: Protocol = "continual"
    epochs: Whole = 1
    batch_size: Whole = 10
    seeds: Annotated[Seeds, Field(min_length=1)] = (0,)
    preset: str | None = None
    """Given to each method that has a preset of this name."""
    settings: dict[str, dict[str, Any]] = {}
    """Each method's settings on this stream."""

    device: str = "auto"
    fast: bool = False
    graph: bool = False
    guard: bool = False
    monitor: bool = False
    keep_probabilities: bool = False

    def changed(self, changes: Mapping[str, Any], place: str = "The options") -> Self:
        return parse(type(self), {**self.model_dump(), **changes}, place)

    def run(self, seed: int) -> Run:
        """The frozen model's run."""
        model = ModelSpec(
            name=self.model.replace("{seed}", str(seed)),
            weights=self.weights and self.weights.replace("{seed}", str(seed)),
            classes=self.classes,
            preprocessing=self.preprocessing,
        )
        data = DataSpec(path=self.data, **self._shared_with(DataSpec))
        shared: dict[str, Any] = self._shared_with(Run) | {"model": model, "data": data, "settings": {}}
        return Run(method=FROZEN, seed=seed, **shared)

    def _shared_with(self, kind: Any) -> dict[str, Any]:
        return {name: value for name, value in self if name in kind.__dataclass_fields__}


def absolute(path: str, folder: Path) -> str:
    """Links are kept: a benchmark may be known by its folder's name."""
    return os.path.abspath(folder / Path(path).expanduser())  # noqa: PTH100


def anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A stream's keys with every path made absolute, so that a worker finds the same files from any folder."""

    def order(text: str) -> str:
        files = ((part, _ORDER_FILE.fullmatch(part)) for part in split_names(text))
        return ",".join(absolute(file[1], folder) if file else part for part, file in files)

    found = dict(values)
    for key, value in values.items():
        if key == "options" and isinstance(value, Mapping):
            found[key] = anchored(value, folder)
        if not isinstance(value, str) or not value:
            continue
        if key == "order":
            found[key] = order(value)
        elif (
            key in ("data", "weights", "source", "probe", "subset", "masks")
            or (key == "model" and not value.startswith(_MODEL_FAMILIES))
            or (key == "method" and ".py:" in value)
            or (key in ("classes", "mask_classes") and class_file(value, folder))
        ):
            found[key] = absolute(value, folder)
    return found
