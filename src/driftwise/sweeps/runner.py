"""Running a sweep's jobs, here or on a cluster. A finished run is skipped, and a failed one stops no other."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from driftwise.errors import DriftwiseError
from driftwise.runs.execute import execute
from driftwise.runs.results import RunResult, is_finished, read_json, write_json
from driftwise.runs.samples import Progress
from driftwise.runs.setup import Loader
from driftwise.runs.spec import Run
from driftwise.sweeps.sweep import Job

MARKER_FILE = "sweep.json"

Backend = Callable[[Mapping[Path, Run]], Iterator[tuple[Path, str | None]]]
"""Executes each run into its folder, and yields the folders as they end, each with its error or None."""


@dataclass(frozen=True)
class Outcome:
    """A job with its result, or else with why it failed."""

    job: Job
    result: RunResult | None = None
    error: str | None = None
    reused: bool = False


Listener = Callable[[Outcome, int, int], None]
"""Hears of each run as it ends, with its number and the number of runs."""


def attempt(run: Run, folder: Path, loader: Loader, progress: Progress | None = None) -> str | None:
    """Execute a run, and return what went wrong, if anything."""
    try:
        execute(run, folder, loader=loader, progress=progress)
    except DriftwiseError as error:
        return str(error)
    except (Exception, SystemExit) as error:  # a user's own method or model can raise anything
        where = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__}: {error} ({where.filename}, line {where.lineno})"
    return None


def in_this_process(runs: Mapping[Path, Run], progress: Progress | None = None) -> Iterator[tuple[Path, str | None]]:
    loader = Loader()
    for folder, run in runs.items():
        yield folder, attempt(run, folder, loader, progress)


def claim(out: Path) -> None:
    """Make `out` a sweep's folder, in which tables may be written again. Any other folder must be empty."""
    if (out / MARKER_FILE).is_file():
        read_json(out / MARKER_FILE)
    elif out.is_file() or (out.is_dir() and any(not each.name.startswith(".") for each in out.iterdir())):
        raise DriftwiseError(f"{out} holds other files than a sweep's. Give a new or empty folder as --out.")
    else:
        write_json(out / MARKER_FILE, {})


def run_jobs(
    jobs: Sequence[Job], out: Path, backend: Backend = in_this_process, listener: Listener | None = None
) -> list[Outcome]:
    """The outcome of each job, in the jobs' order."""
    distinct = {out.absolute() / job.folder: job for job in jobs}
    finished = {folder for folder in distinct if is_finished(folder)}
    # Finished runs go through the backend too, which checks that their model and data are still the same.
    # Begun ones go last: if one of them took the whole process down, it cannot keep the others from running.
    queue = sorted(distinct, key=lambda folder: (folder not in finished, folder.exists()))
    results: dict[Path, tuple[RunResult | None, str | None, bool]] = {}
    for folder, error in backend({folder: distinct[folder].run for folder in queue}):
        if error is None and not is_finished(folder):
            error = f"The run ended, but {folder} is not there. Give an --out that every machine shares."
        results[folder] = (None if error else RunResult(folder), error, folder in finished)
        if listener:
            listener(Outcome(distinct[folder], *results[folder]), len(results), len(distinct))
    return [Outcome(job, *results[out.absolute() / job.folder]) for job in jobs]
