"""The contract that every adapter keeps, as checks that run on any method, a user's own too."""

import tempfile
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.api import adapt, load
from driftwise.core import Adapter
from driftwise.core.execution import Executor
from driftwise.core.execution.tracing import bind, trace
from driftwise.core.state import snapshot, state_of
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.tasks import nested


@dataclass(frozen=True)
class Trial:
    """A method with its settings, and a small model and stream to try it on."""

    method: str | type[Adapter]
    options: dict[str, Any]
    model: nn.Module
    batches: Sequence[Tensor]

    def adapter(self) -> Adapter:
        return adapt(self.model, self.method, **self.options)

    def run(self, adapter: Adapter) -> Tensor:
        return torch.cat([_logits(adapter, batch) for batch in self.batches])

    def used_adapter(self) -> Adapter:
        self.run(adapter := self.adapter())
        return adapter


def _logits(adapter: Adapter, batch: Tensor, stream: Sequence[str] | None = None) -> Tensor:
    answer = adapter(batch, stream)
    return adapter.task.logits(answer) if adapter.task.dense else answer


def _expect(condition: bool | Tensor, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def _same(a: nn.Module, b: dict[str, Tensor]) -> bool:
    return all(torch.equal(tensor.cpu(), b[name].cpu()) for name, tensor in state_of(a).items())


def _reloaded(adapter: Adapter, trial: Trial) -> Adapter:
    with tempfile.TemporaryDirectory() as folder:
        adapter.save(path := Path(folder) / "state.safetensors")
        code: dict[str, Any] = {name: trial.options.get(name) for name in ("augmentation", "scores")}
        return load(path, trial.model, method=trial.method, **code)


def predicts(trial: Trial) -> None:
    adapter = trial.adapter()
    first = _logits(adapter, trial.batches[0])
    kept = first.clone()
    _expect(len(first) == len(trial.batches[0]) and not first.requires_grad, "logits must be detached, a row an image")
    _expect(trial.run(adapter).isfinite().all(), "logits must be finite")
    _expect(torch.equal(first, kept), "returned logits were overwritten by a later step")


def leaves_the_caller_alone(trial: Trial) -> None:
    weights, batch, draws = snapshot(state_of(trial.model)), trial.batches[0].clone(), torch.get_rng_state()
    trial.used_adapter().export()
    _expect(_same(trial.model, weights), "the caller's model changed; work on a Network")
    _expect(all(weight.grad is None for weight in trial.model.parameters()), "the caller's model got gradients")
    _expect(torch.equal(batch, trial.batches[0]), "the caller's batch changed")
    _expect(torch.equal(draws, torch.get_rng_state()), "torch's global generator was used; draw from self.random")


def resets(trial: Trial) -> None:
    adapter = trial.used_adapter()
    adapter.reset()
    _expect(torch.equal(trial.run(adapter), trial.run(trial.adapter())), "some state is not a parameter or buffer")


def resumes(trial: Trial) -> None:
    adapter = trial.used_adapter()
    loaded = _reloaded(adapter, trial)
    _expect(torch.equal(trial.run(loaded), trial.run(adapter)), "some state is not a parameter or buffer")
    loaded.reset()
    adapter.reset()
    _expect(torch.equal(trial.run(loaded), trial.run(adapter)), "a loaded adapter resets to another state")


def copies(trial: Trial) -> None:
    adapter = trial.used_adapter()
    _expect(torch.equal(trial.run(adapter.copy()), trial.run(adapter)), "a copy shares state with its original")


def keeps_streams_apart(trial: Trial) -> None:
    """Three streams, interleaved in each batch, against an adapter for each. Then through a file."""
    shared, names = trial.adapter(), ("yard", "door", "roof")
    alone = [trial.adapter() for _ in names]
    for turn, batch in enumerate(trial.batches):
        if turn == 2:
            shared = _reloaded(shared, trial)
        own = [batch, 0.5 * batch.flip(0), 1 - batch]
        together = _logits(shared, torch.stack(own, 1).flatten(0, 1), names * len(batch))
        apart = torch.stack([_logits(*pair) for pair in zip(alone, own, strict=True)], 1).flatten(0, 1)
        _expect(torch.allclose(together, apart, atol=1e-5), "some state is not a parameter or buffer")
    _expect(torch.equal(trial.run(shared), trial.run(trial.adapter())), "a named stream reached the unnamed one")


def ignores_the_callers_modes(trial: Trial) -> None:
    with torch.inference_mode(), torch.autocast(trial.batches[0].device.type, torch.bfloat16):
        adapter = trial.adapter()
        logits = torch.cat([_logits(adapter, batch.clone()) for batch in trial.batches])
    _expect(torch.equal(logits, trial.run(trial.adapter())), "inference_mode or autocast changed the result")


def takes_any_batch_size(trial: Trial) -> None:
    adapter = trial.adapter()
    for size in (1, 0, 3, 1, 2):
        answer = adapter(trial.batches[size % len(trial.batches)][:size])
        rows = len(answer if adapter.task.listed else adapter.task.scores(answer))
        finite = all(part.isfinite().all() for part in nested.tensors(answer))
        _expect(rows == size and finite, f"a batch of {size} gave no finite logits")


def leaves_out_bad_frames(trial: Trial) -> None:
    adapter, reference, good = trial.adapter(), trial.adapter(), trial.batches[0]
    logits = _logits(adapter, torch.cat([good[:1] * torch.nan, good, good[:1] + torch.inf]))
    bad = logits[[0, -1]]
    marked = adapter.task.confidence(bad) < 1e-3 if adapter.task.listed else bad.isnan().any(-1)
    _expect(marked.all(), "a non-finite image must get NaN logits, or no boxes")
    _expect(torch.equal(logits[1:-1], _logits(reference, good)), "a non-finite image spoilt its batch")
    _expect(torch.equal(trial.run(adapter), trial.run(reference)), "a non-finite image reached the state")


def survives_a_dead_camera(trial: Trial) -> None:
    adapter, reference, good = trial.adapter(), trial.adapter(), trial.batches[0]
    for batch in (torch.zeros_like(good), good[:1].expand_as(good)):
        _expect(_logits(adapter, batch).isfinite().all(), "black or stuck frames gave no finite logits")
    _expect(torch.equal(trial.run(adapter), trial.run(reference)), "black or stuck frames left a trace")


def exports(trial: Trial) -> None:
    plain = (adapter := trial.used_adapter()).export()
    weights = snapshot(state_of(plain))
    if "classes" not in trial.options:  # a zero-shot model is exported as the classifier that it became
        _expect(type(plain) is type(trial.model), "the export must be of the model's class")
        _expect(weights.keys() == state_of(trial.model).keys(), "the export must have the model's keys")
    _expect(not any("forward" in vars(part) for part in plain.modules()), "the export has a patched layer")
    logits = adapter.task.logits(plain(trial.batches[0]))
    _expect(logits.isfinite().all() and _same(plain, weights), "the export is not frozen")


class _TraceOnly(Executor):
    """Runs each piece as its traced graph, which is what would be compiled."""

    pieces = 0

    def prepare(self, adapter: nn.Module, piece: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any]:
        self.pieces += 1
        return bind(*trace(adapter, piece, arguments))

    def give_up(self, error: Exception | str) -> None:
        raise AssertionError(f"a piece reads values back, or has shapes that depend on them: {error}")


def can_be_captured(trial: Trial) -> None:
    if trial.used_adapter().task.carries_more:
        return  # such a step always runs eagerly
    adapter = trial.adapter()
    adapter.executor = executor = _TraceOnly(compile=True)
    logits = trial.run(adapter)
    _expect(executor.pieces > 0, "no piece of the step is marked @captured")
    _expect(torch.allclose(logits, trial.run(trial.adapter()), atol=1e-5), "a piece changes state other than in place")


CHECKS: dict[str, Callable[[Trial], None]] = {
    check.__name__: check
    for check in (
        predicts,
        leaves_the_caller_alone,
        resets,
        resumes,
        copies,
        keeps_streams_apart,
        ignores_the_callers_modes,
        takes_any_batch_size,
        leaves_out_bad_frames,
        survives_a_dead_camera,
        exports,
        can_be_captured,
    )
}


def _small_trial(method: str | type[Adapter], options: dict[str, Any]) -> Trial:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head := nn.Linear(8, 4)),
        ).double()
        # Confident predictions, so that methods which filter by entropy do take steps.
        nn.init.normal_(head.weight, std=8.0)
        images = torch.rand(60, 3, 8, 8, dtype=torch.float64) * torch.rand(60, 3, 1, 1)
    source = (images[:32], torch.arange(32) % 4)
    return Trial(method, {"source": source, **options}, model.eval(), (0.3 + 0.5 * images[32:]).split(7))


def check_adapter(method: str | type[Adapter], skip: Collection[str] = (), **options: Any) -> list[str]:
    """Run the contract's checks on a method, with `options` as for `adapt`, and return the names of those that ran.

    Raises an AssertionError that names each check that failed. `skip` names the checks that the method is exempt from.
    """
    if unknown := set(skip) - CHECKS.keys():
        raise DriftwiseError(f"There is no check '{min(unknown)}'. The checks are: {', '.join(CHECKS)}.")
    if "resumes" in skip:
        # Streams came later, and rest on the same state, so a method that was exempt before still passes.
        skip = [*skip, "keeps_streams_apart"]
    trial, names, failures = _small_trial(method, options), [name for name in CHECKS if name not in skip], []
    with warnings.catch_warnings(), ExitStack() as restore:
        # The trial is in float64, so a method's own new tensors must be too.
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        warnings.simplefilter("ignore", DriftwiseWarning)
        for name in names:
            try:
                CHECKS[name](trial)
            except AssertionError as failure:
                failures.append(f"{name}: {failure}")
    _expect(not failures, "\n".join(failures))
    return names
