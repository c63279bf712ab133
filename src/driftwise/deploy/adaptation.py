"""Making an adapter from a command's flags, or going on from a state that agrees with them."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from driftwise.core import Adapter, Source
from driftwise.core.state.storage import UnfitState
from driftwise.data import Data, Preprocessing
from driftwise.data.domain import DomainDataset
from driftwise.data.image_files import open_image
from driftwise.data.reading import read_beside, read_source_images
from driftwise.data.text import name_key
from driftwise.deploy.state_files import load_adapter
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.methods import Auto, resolve
from driftwise.models import Classifier
from driftwise.tasks.score_choice import CHOICE_ATTRIBUTE


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """How to adapt. A state remembers all but `fast`, so only what contradicts it is refused."""

    method: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None
    source_domains: tuple[str, ...] = ()
    columns: str | None = None
    overlay: str | None = None
    seed: int | None = None
    features: str | None = None
    multilabel: bool = False
    monitor: bool = True
    guard: bool = False
    fast: bool = False
    afresh_if_changed: bool = False

    def __post_init__(self) -> None:
        if self.source_domains and not self.source:
            raise DriftwiseError("--source-domains chooses among the domains of --source. Give that too.")


def adapter_arguments(model: Classifier, how: Adaptation) -> tuple[type[Adapter], dict[str, Any], Data | None]:
    """The method, its settings and options for this model, and a classifier's source data as it was read."""
    kind = resolve(how.method or "auto")
    settings = _own_settings(kind, how.settings)
    kind.configure(**settings)
    source, labelled = _read_source(model, how.source, how) if how.source else (None, None)
    options = {
        "source": source,
        "normalization": (model.preprocessing.mean, model.preprocessing.std),
        "seed": how.seed or 0,
        "task": model.task if model.dense else None,
        "features": how.features,
        "multilabel": how.multilabel,
        "overlay": _read_overlay(model, how.overlay) if how.overlay else None,
    }
    return kind, options | settings, labelled


def create(model: Classifier, how: Adaptation) -> Adapter:
    """Its `extra` notes what `check_flags` needs. That is stored under "predict", whichever command it was."""
    kind, options, _ = adapter_arguments(model, how)
    adapter = kind(model.module, monitor=how.monitor, guard=how.guard, fast=how.fast, **options)
    content = how.source and _source_digest(options["source"], adapter)
    adapter.extra["predict"] = {"settings": _asked(kind, how.settings), "source": _source(how), "content": content}
    return adapter


def resume(model: Classifier, how: Adaptation, state: Path) -> Adapter:
    adapter = load_adapter(state, model, method=how.method, fast=how.fast)
    check_flags(adapter, model, how, state)
    return adapter


def check_flags(adapter: Adapter, model: Classifier, how: Adaptation, state: Path) -> None:
    """Refuse what contradicts the state. One from an earlier release gets its source's digest into its `extra`."""
    began, options = adapter.extra.get("predict", {}), adapter.state_files.origin.options
    # As they were asked for: a method without source data may have changed its own.
    first = _asked(type(adapter), asdict(adapter.settings)) | (began.get("settings") or {})
    now = _asked(type(adapter), how.settings)
    conflicts = [f"{name}={first.get(name)}" for name in now if how.settings and first.get(name) != now[name]]
    contradicted = {
        "no --guard": how.guard and adapter.guard is None,
        "no --multilabel": how.multilabel and not options["multilabel"],
        "the monitor on": not (how.monitor or how.guard) and adapter.monitor is not None,
        f"--seed {options['seed']}": how.seed not in (None, options["seed"]),
        f"--features {options['features']}" if options["features"] else "no --features": (
            how.features not in (None, options["features"])
        ),
        "another --overlay, or none": how.overlay and not _has_overlay(adapter, _read_overlay(model, how.overlay)),
        "another --scores": str(getattr(model.module, CHOICE_ATTRIBUTE, "")) not in ("", str(options["scores_at"])),
        "no --source": how.source and not adapter.has_source,
    }
    if conflicts := conflicts + [start for start, differs in contradicted.items() if differs]:
        cause = f"{state} was started with {', '.join(conflicts)}, which cannot change on the way"
        raise UnfitState(cause, "Leave out the flags that differ")
    if not how.source:
        return
    is_same_path = began.get("source") == _source(how)
    if not began.get("source") or (is_same_path and not Path(how.source).expanduser().exists()):
        warnings.warn(f"--source is not read: {state} has learnt from its source data already.", DriftwiseWarning, 3)
        return
    source, _ = _read_source(model, how.source, how)
    content = _source_digest(source, adapter)
    if "content" not in began and is_same_path:
        arguments: dict[str, Any] = {**options, **first, "source": source, "scores": None}
        del arguments["scores_at"]
        again = type(adapter)(model.module, **arguments)
        began["content"] = None if again.state_files.differs_in_source(adapter.state_files) else content
    if began.get("content") != content:
        cause = f"{state} was started with {'other images in ' if is_same_path else ''}--source {began['source']}"
        raise UnfitState(cause, "Leave out --source to go on with what it has learnt")


@contextmanager
def afresh_if_changed(how: Adaptation) -> Iterator[None]:
    """Around the opening of a state. One that does not fit is refused, or passed over if the flag says so."""
    try:
        yield
    except UnfitState as error:
        if not how.afresh_if_changed:
            remedy = "Or pass --afresh-if-changed, which starts afresh and keeps the old files."
            raise DriftwiseError(f"{error} {remedy}") from error
        warnings.warn(f"{error.cause}. Starting afresh, from this command's flags alone.", DriftwiseWarning, 1)


def _read_overlay(model: Classifier, path: str) -> Tensor:
    """Resized as the frames are. Only its white counts, and padding is none."""
    geometry = replace(model.preprocessing, mean=(0,), std=(1,), channels=1, value_range=None)
    picture = open_image(Path(path).expanduser())
    marked = (Preprocessing(channels=1)(picture) > 0.5).float().expand(3, -1, -1)
    mask = (geometry(marked) - geometry(0 * marked))[0] > 0.1
    if mask.all() or not mask.any():
        raise DriftwiseError(f"{path} marks all of the model's input, or none. Paint the overlay white, on black.")
    return mask


def _has_overlay(adapter: Adapter, mask: Tensor) -> bool:
    own = adapter.overlay if isinstance(adapter, Auto) else None
    return own is not None and torch.equal(own.given.cpu(), mask)


def _read_source(model: Classifier, path: str, how: Adaptation) -> tuple[DomainDataset, Data | None]:
    if model.dense:
        return read_source_images(path, how.source_domains).dataset(model.preprocessing), None
    labelled = read_beside(path, how.columns, domains=how.source_domains)
    return labelled.for_model(model.classes, model.num_classes).joined().dataset(model.preprocessing), labelled


def _source_digest(source: DomainDataset, adapter: Adapter) -> str:
    # Pixels are picked and not interpolated, since processors round that differently.
    exact = source.domain.dataset(replace(source.preprocessing, interpolation="nearest"), normalized=False)
    return Source(exact, adapter.intake, adapter.random).digest()


def _source(how: Adaptation) -> str | None:
    """The source data as a state remembers it, however its path was spelled."""
    domains = f" --source-domains {','.join(map(name_key, how.source_domains))}" if how.source_domains else ""
    return how.source and os.path.realpath(Path(how.source).expanduser()) + domains


def _own_settings(kind: type[Adapter], settings: Mapping[str, Any]) -> dict[str, Any]:
    """`tent.lr`, as `run` takes it, means `lr`."""
    return {name.removeprefix(f"{kind.name.lower()}."): value for name, value in settings.items()}


def _asked(kind: type[Adapter], settings: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(kind.configure(**_own_settings(kind, settings)))))
