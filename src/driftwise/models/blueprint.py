"""What every kind of model name leads to: a way to build the network, and what is known about its input and output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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
    """

    build: Callable[[int | None], nn.Module]
    pretrained: Callable[[], nn.Module] | None = None
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] | None = None
    needs_weights: bool = False
    translate: Callable[[State, nn.Module], State] | None = None


@contextmanager
def fetching(spec: str, remedy: str = "or give a file with --weights") -> Iterator[None]:
    """Each hub has errors of its own for a wrong name, a refusal and a missing network."""
    try:
        yield
    except DriftwiseError:
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise DriftwiseError(f"Cannot load {spec}: {cause}. Check the name and the connection, {remedy}.") from error
