"""`driftwise sweep`, and what `reproduce` shares with it."""

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from driftwise.errors import DriftwiseError

if TYPE_CHECKING:
    from driftwise.reports.tables import Table
    from driftwise.sweeps import Sweep, SweepResult
    from driftwise.sweeps.runner import Outcome

EXECUTION = Group("Execution", sort_key=6)


@Parameter(name="*", group=EXECUTION)
@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    ray: str | None = None
    """Run on Ray: "local" starts a cluster on this machine, and HOST:PORT or "auto" joins one."""
    workers: int | None = None
    """The runs at a time on a local cluster. By default, as many as its cores and GPUs allow."""
    gpus_per_run: float | None = None
    """1, or a share such as 0.25. By default 1, if the cluster has a GPU."""
    threads: int | None = None
    """The cores of each run. By default all, or on Ray 1."""
    dry_run: Annotated[bool, Parameter(show_default=False)] = False
    """List the runs, and start none."""

    def run(self, sweep: "Sweep", out: Path) -> "SweepResult | None":
        """None after a dry run."""
        import torch

        from driftwise.sweeps import RayCluster, run_sweep

        if self.ray is None and (self.workers is not None or self.gpus_per_run is not None):
            raise DriftwiseError("--workers and --gpus-per-run belong to Ray. Add --ray local, or leave them out.")
        if self.threads is not None and self.threads < 1:
            raise DriftwiseError(f"--threads cannot be {self.threads}. Give 1 or more.")
        if self.dry_run:
            _list_runs(sweep, out)
            return None
        if self.ray is not None:
            threads = self.threads or 1
            cluster = RayCluster(
                address=self.ray, workers=self.workers, threads=threads, gpus_per_run=self.gpus_per_run
            )
            return run_sweep(sweep, out, ray=cluster, listener=_announce)
        if self.threads:
            torch.set_num_threads(self.threads)
        with _current_run() as progress:
            return run_sweep(sweep, out, listener=_announce, progress=progress)


_DEFAULTS = ExecutionOptions()


def sweep(file: Path, /, *, out: Path, execution: ExecutionOptions = _DEFAULTS) -> int:
    """Run a grid of methods, settings, streams and seeds from a TOML file.

    The same command skips the finished runs, resumes the stopped ones and tries the failed ones again.

    Args:
        file: The sweep. Paths in it are relative to its folder.
        out: The folder for the tables and every run's predictions.
    """
    from driftwise.studies.views.sweep_tables import write_sweep
    from driftwise.sweeps import read_sweep

    grid, out = read_sweep(file), out.expanduser()
    result = execution.run(grid, out)
    return 0 if result is None else show(*write_sweep(grid, result, out), result.failures)


def show(tables: Sequence["Table"], paths: Sequence[Path] = (), failures: Sequence["Outcome"] = ()) -> int:
    """Print the tables and where they are, and return the exit code."""
    from driftwise.reports.tables import as_text

    for table in tables:
        if table.rows:
            print(as_text(table, shutil.get_terminal_size((120, 24)).columns), end="\n\n")
    if paths:
        print(f"Written to {paths[0].parent}: {', '.join(path.name for path in paths)}")
    if failures:
        print(f"Error: {len(failures)} run(s) failed. The first: {failures[0].error}", file=sys.stderr)
    return int(bool(failures))


@contextmanager
def _current_run() -> Iterator[Callable[[str, int, int], None]]:
    """One bar on a terminal, which each run takes over in turn."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        yield lambda title, done, total: bar.update(task, description=title, completed=done, total=total)


def _announce(outcome: "Outcome", number: int, total: int) -> None:
    job, kept = outcome.job, " (kept)" * outcome.reused
    end = f"{outcome.result.scores.accuracy:.1f}%{kept}" if outcome.result else f"failed: {outcome.error}"
    print(f"[{number}/{total}] {job.stream}, {job.variant.label}, seed {job.run.seed}: {end}", file=sys.stderr)


def _list_runs(sweep: "Sweep", out: Path) -> None:
    from driftwise.runs.results import is_finished
    from driftwise.sweeps.sweeping import first_jobs

    jobs = first_jobs(sweep)
    for job in jobs:
        state = "finished" if is_finished(out / job.folder) else "to run"
        print(f"{job.stream}, {job.variant.label}, seed {job.run.seed}: {job.run.name} ({state})")
    then = " for tuning, and then each method's best on the other streams" if sweep.tuning else ""
    print(f"{len({job.folder for job in jobs})} distinct runs{then}.")
