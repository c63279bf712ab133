"""What every kind of model name leads to: a way to build the network, and what is known about its input and output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from driftwise.core.state import State
from driftwise.data.preprocessing import Preprocessing
from driftwise.errors import DriftwiseError


@dataclass(frozen=True)
class Blueprint:
    """An architecture.

    Attributes:
        build: Makes it untrained, for that many classes or, given None, for its usual number.
        pretrained: Makes it with its published weights, if there are any to fetch.
        classes: The names of the usual classes.
        needs_weights: Whether `build` is known to give a network that is of no use without a file of weights.
        translate: Rewrites a checkpoint that is in another form than the module's own state dict.
        headless: Whether `build(None)` and `pretrained` give features, not class scores.
        auxiliary: Submodules that only training uses. Fine-tuning may have removed or resized them.
        config: The content of the config.json that it is built from, which a saved model keeps.
        assumption: A note on what `build` assumes that a state dict does not record.
        preprocessing_note: A note on why `preprocessing` may not be that of the user's own weights.
        preprocessing_fault: Why `preprocessing` could not be read, if it should have been there.
        knows_normalization: Whether the mean and std in `preprocessing` are more than a default.
    """

    build: Callable[[int | None], nn.Module]
    pretrained: Callable[[], nn.Module] | None = None
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] | None = None
    needs_weights: bool = False
    translate: Callable[[State, nn.Module], State] | None = None
    headless: bool = False
    auxiliary: tuple[str, ...] = ()
    config: Mapping[str, Any] | None = None
    assumption: str | None = None
    preprocessing_note: str | None = None
    preprocessing_fault: str | None = None
    knows_normalization: bool = True


def cause_of(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


@contextmanager
def fetching(spec: str, remedy: str = "or give a file with --weights") -> Iterator[None]:
    """Each hub has errors of its own for a wrong name, a refusal and a missing network."""
    try:
        yield
    except DriftwiseError:
        raise
    except Exception as error:
        cause = cause_of(error)
        raise DriftwiseError(f"Cannot load {spec}: {cause}. Check the name and the connection, {remedy}.") from error
