"""Running a whole sweep: its tuning, if it has any, and then the runs to report."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from driftwise.runs.samples import Progress
from driftwise.sweeps.cluster import RayCluster
from driftwise.sweeps.runner import Listener, Outcome, claim, in_this_process, run_jobs
from driftwise.sweeps.sweep import Job, Sweep
from driftwise.sweeps.tuning import leaks, search, tuned


@dataclass(frozen=True)
class SweepResult:
    """What `run_sweep` returns."""

    outcomes: list[Outcome]
    """Each reported run, with its `job` and either its `result` or its `error`."""
    tries: list[Outcome]
    """The runs on the tuning streams."""
    warnings: list[str]

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in (*self.tries, *self.outcomes) if outcome.error]


def first_jobs(sweep: Sweep) -> list[Job]:
    """The jobs that are known before any has run: all of them, or those of the tuning."""
    return (search(sweep, sweep.tuning) if sweep.tuning else sweep).jobs()


def run_sweep(
    sweep: Sweep,
    out: str | os.PathLike[str],
    *,
    ray: RayCluster | None = None,
    listener: Listener | None = None,
    progress: Progress | None = None,
) -> SweepResult:
    """Run what `out` does not hold yet, in this process or on `ray`. A failed run is in the result, not raised."""
    folder, jobs = Path(out).expanduser(), first_jobs(sweep)
    claim(folder)
    with ray.connected() if ray else nullcontext(partial(in_this_process, progress=progress)) as backend:
        outcomes = run_jobs(jobs, folder, backend, listener)
        if not sweep.tuning:
            return SweepResult(outcomes, [], [])
        reported = run_jobs(tuned(sweep, sweep.tuning, outcomes).jobs(), folder, backend, listener)
        return SweepResult(reported, outcomes, leaks(sweep, sweep.tuning))
