"""From a run's description to its model, data and method, checked against each other."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from driftwise.core import Adapter
from driftwise.data import Data, Domain, Preprocessing, read, read_class_names
from driftwise.data.readers.common import existing
from driftwise.data.reading import read_beside, read_source_images
from driftwise.errors import DriftwiseError, require
from driftwise.evaluation.protocols import Pass, passes
from driftwise.methods import Frozen, resolve
from driftwise.models import Classifier, load_model
from driftwise.models.huggingface import REDUCES_LABELS
from driftwise.runs.spec import DataSpec, ModelSpec, Run
from driftwise.runs.spreadsheet import storable

T = TypeVar("T")
_READ_OPTIONS = ("domain_field", "severity", "subset", "columns", "masks", "mask_classes", "ignore", "reduce_labels")
_GEOMETRY = ("size", "crop_fraction", "resize", "mode", "interpolation", "antialias")
_MOST_CACHED = 8


@dataclass(frozen=True)
class Setup:
    """All that a run needs."""

    run: Run
    method: type[Adapter]
    model: Classifier
    device: torch.device
    preprocessing: Preprocessing
    data: Data
    probe: Domain | None
    night: tuple[str, ...]

    @property
    def order(self) -> str:
        return self.run.order or ("shuffled" if self.run.probes else self.data.order)

    def passes(self) -> Iterator[Pass]:
        run = self.run
        limit = f",first:{run.data.limit}" if run.data.limit else ""
        probe = None if self.probe is None else Data((self.probe,)).stream("shuffled" + limit, run.seed)
        resets = run.protocol == "reset"
        return passes(self.data, self.order + limit, probe, epochs=run.epochs, resets=resets, seed=run.seed)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The description, and what it came to: a stored run is the same one only if both agree."""
        own_file = Path(self.run.method.rpartition(":")[0]).expanduser() if ".py:" in self.run.method else None
        inputs = {
            "weights_hash": self.model.weights_hash,
            "data_hash": self._data_hash(),
            "method_hash": own_file and hashlib.sha256(own_file.read_bytes()).hexdigest(),
            "preprocessing": asdict(self.preprocessing),
            "settings": asdict(self.method.configure(**self.run.settings)),
        }
        # Relative paths in the description start from `directory`.
        identity = {"run": self.run.to_dict(), "inputs": inputs, "directory": Path.cwd()}
        return json.loads(json.dumps(identity, default=str))

    def adapter(self) -> Adapter:
        # The monitor takes its reference from source data too, even for a method that uses none.
        wanted = self.method.uses_source or self.run.monitor or self.run.guard
        source = self.data.source.dataset(self.preprocessing) if wanted and self.data.source is not None else None
        return self._build(self.method, source=source, monitor=self.run.monitor, guard=self.run.guard)

    def check(self) -> None:
        """Raise now whatever the pair of model and images, or of model and method, would raise later."""
        with warnings.catch_warnings(action="ignore"):
            frozen = Frozen(self.model.module.to(self.device), normalization=self._normalization)
            for domain in filter(None, (self.data.domains[0], self.data.source, self.probe)):
                image = self.preprocessing.normalize(domain.image(0, self.preprocessing))
                try:
                    frozen(image[None])
                except DriftwiseError as error:
                    raise DriftwiseError(f"{domain.items[0]}: {error} See --size and --channels.") from error
            self._build(self.method, _had_source=self.data.source is not None)
        if self.model.task == "detection":
            require("pycocotools", "detection")

    @property
    def _normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.preprocessing.mean, self.preprocessing.std

    def _build(self, method: type[Adapter], **options: Any) -> Adapter:
        run = self.run
        options |= {"seed": run.seed, "features": run.features, "fast": run.fast, "graph": run.graph}
        options["task"] = self.model.task if self.model.dense else None
        return method(self.model.module.to(self.device), normalization=self._normalization, **options, **run.settings)

    def _data_hash(self) -> str:
        """Of the names, the labels, the order and each domain's first image."""
        digest = hashlib.sha256()
        for domain in (*self.data.domains, self.data.source, self.probe):
            if domain is not None:
                digest.update(ascii(domain.name).encode() + domain.labels.tobytes())
                digest.update(np.asarray(domain.load(0)).tobytes())
                for item in domain.items:
                    digest.update(ascii(item).encode())
                for annotation in domain.annotations or ():
                    digest.update(annotation.fingerprint())
                for annotation in (domain.annotations or ())[:1]:
                    digest.update(ascii(annotation.legend.outputs).encode())
        for segment in next(each for each in self.passes() if not each.probe).stream.segments:
            digest.update(segment.rows.astype(np.int64).tobytes())
        return digest.hexdigest()


class Loader:
    """Loads runs' models and data, and keeps the latest few. Their files must not change while it is in use."""

    def __init__(self) -> None:
        self._cache: dict[str, Any] = {}

    def model(self, spec: ModelSpec) -> Classifier:
        def load() -> Classifier:
            classes = read_class_names(spec.classes) if spec.classes else None
            return load_model(
                spec.name, spec.weights, classes=classes, preprocessing=spec.preprocessing, scores=spec.scores
            )

        return self._cached(spec, load)

    def check(self, run: Run) -> Setup:
        """Raise if the run could not start."""
        setup = self.setup(run)
        setup.check()
        return setup

    def setup(self, run: Run) -> Setup:
        method = resolve(run.method)
        method.configure(**run.settings)
        device = find_device(run.device)
        existing(run.data.path)  # Before a download. What is read there depends on the model's task.
        model = self.model(run.model)
        if model.dense and run.keep_probabilities:
            raise DriftwiseError(f"Probabilities are not kept for {model.task}. Leave out --keep-probabilities.")
        found = self._cached(("read", run.data, model.task), partial(_read, run.data, model.task))
        data = self._cached((run.model, run.data), partial(_matched, found, run.data, model))
        data, probe = _with_probe(data, run, model) if run.probes else (data, None)
        night = _night(data, run.data)
        if run.data.corruptions:
            clean, data = data, data.corrupted(run.data.corruptions, run.seed)
            dark = [domain.load for domain in clean.domains if domain.name in night]
            night = tuple(domain.name for domain in data.domains if domain.load in dark)
        setup = Setup(run, method, model, device, _preprocessing(model, run.model, data), data, probe, night)
        next(each for each in setup.passes() if not each.probe)
        return setup

    def _cached(self, key: object, make: Callable[[], T]) -> T:
        value = self._cache.pop(repr(key)) if repr(key) in self._cache else make()
        self._cache[repr(key)] = value
        if len(self._cache) > _MOST_CACHED:
            del self._cache[next(iter(self._cache))]
        return value


def find_device(name: str) -> torch.device:
    """The device so named, if this machine has it. "auto" is CUDA where there is one."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.zeros(1, device=name.lower()).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DriftwiseError(
            f"Cannot use the device '{name}': {str(error).splitlines()[0][:120]}. Give --device cpu, or a GPU that "
            "torch finds on this machine, such as cuda:0."
        ) from error
    return torch.device(name.lower())


def _read(spec: DataSpec, task: str) -> Data:
    if unknown := [name for name in spec.options if name not in _READ_OPTIONS]:
        raise DriftwiseError(f"Data has no option '{unknown[0]}'. Its options are: {', '.join(_READ_OPTIONS)}.")
    source_domains = None if spec.source else spec.source_domains
    data = read(spec.path, domains=spec.domains, source_domains=source_domains, task=task, **spec.options)
    return replace(data, domains=tuple(replace(domain, name=storable(domain.name)) for domain in data.domains))


def _matched(data: Data, spec: DataSpec, model: Classifier) -> Data:
    """With the model's class numbers, and the source data that `spec` asks for."""
    if spec.source:
        data = replace(data, source=None, validation=None)
    data = data.for_model(model.classes, model.num_classes)
    if (model.config or {}).get(REDUCES_LABELS) and not spec.options.keys() & {"reduce_labels", "mask_classes"}:
        data = data.noting(
            "The model's processor says do_reduce_labels, so its masks were numbered from 1, with 0 for unlabelled. "
            "If yours are too, pass --reduce-labels: without it, every class is off by one."
        )
    if spec.source:
        field = spec.options.get("domain_field") if spec.source_domains else None
        if model.dense:
            return replace(data, source=read_source_images(spec.source, spec.source_domains, field))
        source = read_beside(spec.source, spec.options.get("columns"), domains=spec.source_domains, domain_field=field)
        data = replace(data, source=source.for_model(data.classes, model.num_classes).joined())
    return data


def _with_probe(data: Data, run: Run, model: Classifier) -> tuple[Data, Domain]:
    if run.data.probe:
        shared = {name: run.data.options.get(name) for name in ("mask_classes", "ignore", "reduce_labels")}
        given = read_beside(run.data.probe, run.data.options.get("columns"), task=model.task, **shared)
        return data, given.for_model(data.classes, model.num_classes).joined()
    if data.validation is not None:
        return data, data.validation
    if model.dense and run.data.source:
        raise DriftwiseError(
            f"The protocol {run.protocol} measures forgetting, and the masks or boxes of --source are not read. Give "
            "--probe with held-out annotated images."
        )
    if data.source is None:
        raise DriftwiseError(
            f"The protocol {run.protocol} measures forgetting on source images. Give --probe with held-out ones, or "
            "--source or --source-domains, of which a tenth is then held out."
        )
    source, probe = data.source.split(run.seed)
    return replace(data, source=source), probe


def _night(data: Data, spec: DataSpec) -> tuple[str, ...]:
    if spec.night:
        return tuple(domain.name for domain in data.named(spec.night))
    marked = (domain for domain in data.domains if "night" in (domain.group or domain.name).lower())
    return tuple(domain.name for domain in marked)


def _preprocessing(model: Classifier, spec: ModelSpec, data: Data) -> Preprocessing:
    """The model's own, but cropped as a benchmark's paper crops, if that gives the model's size and no flag differs."""
    own, papers = model.preprocessing, data.preprocessing
    if papers is None or own.size not in (None, papers.size) or spec.preprocessing.keys() & set(_GEOMETRY):
        return own
    return replace(own, **{name: getattr(papers, name) for name in _GEOMETRY})
