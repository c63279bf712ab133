"""Measuring what a method's step costs, in turns with the plain model so that both meet the same machine."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from driftwise.core import Adapter
from driftwise.data import Domain, Preprocessing
from driftwise.errors import DriftwiseError
from driftwise.methods import Frozen, resolve
from driftwise.models import Classifier
from driftwise.runs.peak_memory import PeakMemory

MODES: dict[str, dict[str, Any]] = {
    "exact": {},
    "fast": {"fast": True},
    "graph": {"graph": True},
    "fast+graph": {"fast": True, "graph": True},
}
MOST_STEPS, LARGEST_BATCH = 100_000, 4096
_IMAGES = 256
# Enough for a CUDA graph to be recorded and replayed.
_WARM_UP_STEPS = 5
# CoTTA is timed at its worst, with all its views on every batch; RMT's warm-up is no part of a step.
_BENCH_SETTINGS: dict[str, dict[str, Any]] = {"cotta": {"confidence_threshold": 1.0}, "rmt": {"warmup_steps": 0}}


@dataclass(frozen=True)
class Candidate:
    label: str
    method: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Timing:
    """One method in one mode at one batch size."""

    method: str
    mode: str
    batch_size: int
    median_ms: float
    p99_ms: float
    images_per_second: float
    over_plain: float
    """The median step over the median eager float32 forward pass."""
    over_frozen: float
    """The median step over that of the frozen model in the same mode: the price of adapting."""
    peak_mb: float
    """Beyond what was in use before the adapter was made."""
    startup_s: float
    """Making the adapter and its first steps, compilation included."""


def choose_modes(names: Sequence[str], device: torch.device) -> list[str]:
    possible = [mode for mode in MODES if device.type == "cuda" or "graph" not in mode]
    if wrong := [name for name in names if name.lower() not in possible]:
        raise DriftwiseError(f"There is no mode '{wrong[0]}' on {device}. Choose from: {', '.join(possible)}.")
    return list(dict.fromkeys(name.lower() for name in names)) or possible


def sample_images(model: Classifier, domain: Domain | None) -> tuple[Tensor, Tensor]:
    """Normalised images with labels: some of `domain`, or else smooth random ones, which cost a step the same."""
    preprocessing: Preprocessing = model.preprocessing
    draws = torch.Generator().manual_seed(0)
    if domain is not None:
        rows = torch.randperm(len(domain), generator=draws)[:_IMAGES].tolist()
        images = torch.stack([domain.image(row, preprocessing) for row in rows])
        return preprocessing.normalize(images), torch.as_tensor(domain.labels[rows])
    if preprocessing.size is None:
        raise DriftwiseError("The model brings no input size. Give --size, or some images with --data.")
    coarse = torch.rand(_IMAGES, preprocessing.channels, 8, 8, generator=draws)
    images = (F.interpolate(coarse, preprocessing.size, mode="bilinear") * 255).round() / 255
    return preprocessing.normalize(images), torch.arange(_IMAGES) % max(model.num_classes, 2)


class Bench:
    def __init__(self, model: Classifier, images: tuple[Tensor, Tensor], device: torch.device, steps: int) -> None:
        if not 1 <= steps <= MOST_STEPS:
            raise DriftwiseError(f"--steps cannot be {steps}. Give 1 to {MOST_STEPS:,}.")
        self.module, self.device, self.steps = model.module.to(device), device, steps
        self.normalization = (model.preprocessing.mean, model.preprocessing.std)
        self.source = images
        self.images = images[0].to(device)

    def measure(self, candidates: Sequence[Candidate], modes: Sequence[str], sizes: Sequence[int]) -> Iterator[Timing]:
        if not sizes or not all(1 <= size <= LARGEST_BATCH for size in sizes):
            raise DriftwiseError(f"--batch-sizes must be from 1 to {LARGEST_BATCH}, separated by commas.")
        for candidate in candidates:
            # A method that the model cannot take is refused before the first long measurement.
            with warnings.catch_warnings(action="ignore"):
                self._adapter(candidate, "exact", _had_source=True)
        for size, mode in itertools.product(sizes, modes):
            frozen = None
            for candidate in (Candidate(Frozen.name, Frozen.name, {}), *candidates):
                if frozen is None or candidate.method != Frozen.name:
                    timing, frozen = self._time(candidate, mode, size, frozen)
                    yield timing

    def _adapter(self, candidate: Candidate, mode: str, **options: Any) -> Adapter:
        kind = resolve(candidate.method)
        settings = {**_BENCH_SETTINGS.get(kind.name, {}), **candidate.settings}
        return kind(self.module, normalization=self.normalization, **MODES[mode], **options, **settings)

    def _time(self, candidate: Candidate, mode: str, size: int, frozen: Adapter | None) -> tuple[Timing, Adapter]:
        batches = (self.images[torch.arange(at, at + size) % len(self.images)] for at in itertools.count(0, size))
        with PeakMemory(self.device) as peak:
            before, start = peak.bytes, time.perf_counter()
            adapter = self._adapter(candidate, mode, source=self.source)
            for batch in itertools.islice(batches, _WARM_UP_STEPS):
                self._seconds(adapter, batch)
            startup, held = time.perf_counter() - start, peak.bytes - before

        plain = torch.no_grad()(self.module)
        runners = [plain, adapter] if frozen is None else [plain, adapter, frozen]
        plain(next(batches))
        turns = itertools.islice(batches, self.steps)
        seconds = np.array([[self._seconds(runner, batch) for runner in runners] for batch in turns])
        medians, own = np.median(seconds, 0), seconds[:, 1]
        timing = Timing(
            method=candidate.label,
            mode=mode,
            batch_size=size,
            median_ms=1e3 * medians[1],
            p99_ms=1e3 * np.percentile(own, 99),
            images_per_second=size / own.mean(),
            over_plain=medians[1] / medians[0],
            over_frozen=medians[1] / medians[-1],
            peak_mb=held / 2**20,
            startup_s=startup,
        )
        return timing, adapter if frozen is None else frozen

    def _seconds(self, runner: Callable[[Tensor], Any], batch: Tensor) -> float:
        self._wait()
        start = time.perf_counter()
        runner(batch)
        self._wait()
        return time.perf_counter() - start

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
