"""Methods' settings: frozen dataclasses, checked and converted from keyword arguments or text."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from driftwise.errors import DriftwiseError


def _split_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


Share = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
OptimizerName = Literal["sgd", "adam"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of every method's settings."""


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    """Settings of a method that trains. `layers` limits training to the modules or parameters so named."""

    lr: NonNegative = 1e-3
    optimizer: OptimizerName = "adam"
    momentum: Share = 0.9
    nesterov: bool = False
    weight_decay: NonNegative = 0.0
    layers: Names = ()


S = TypeVar("S", bound=Settings)
_validator = cache(TypeAdapter)


def parse_settings(method: str, kind: type[S], presets: Mapping[str, Mapping[str, Any]], given: Mapping[str, Any]) -> S:
    """Build `kind` from its defaults, then the preset that `given` may name, then the rest of `given`."""
    values = dict(given)
    valid = sorted([field.name for field in fields(kind)] + (["preset"] if presets else []))
    for name in values:
        if name not in valid:
            listing = f"Its settings are: {', '.join(valid)}." if valid else "It has no settings."
            raise DriftwiseError(f"{method} has no setting '{name}'. {suggestion(name, valid)}{listing}")
    if (preset := values.pop("preset", None)) is not None:
        if preset not in presets:
            raise DriftwiseError(f"{method} has no preset '{preset}'. Choose one of: {', '.join(presets)}.")
        values = {**presets[preset], **values}
    try:
        return _validator(kind).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join([method, *map(str, problem["loc"][:1])])
        raise DriftwiseError(f"The setting {name} cannot be {problem['input']!r}. {problem['msg']}.") from None


def suggestion(name: str, valid: list[str]) -> str:
    close = difflib.get_close_matches(name.lower(), valid, n=1)
    return f"Did you mean '{close[0]}'? " if close else ""
