"""A sweep's outcomes grouped by stream, with what must be said about them under a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from driftwise.reports.summary import MethodSummary, Summary
from driftwise.runs.results import RunResult
from driftwise.runs.spec import FROZEN
from driftwise.studies.study_streams import StudyStream
from driftwise.sweeps.runner import Outcome
from driftwise.sweeps.sweep import Variant


@dataclass(frozen=True)
class StreamResults:
    name: str
    stream: StudyStream
    summary: Summary
    variants: dict[str, Variant]

    @property
    def title(self) -> str:
        return self.stream.title

    @property
    def first(self) -> RunResult:
        """A run of the frozen model."""
        return self.summary.frozen.results[0]

    def protocol(self, varied: str | None = None) -> str:
        """One sentence on how the figures were made."""
        run, seeds = self.first.run, [str(result.run.seed) for result in self.summary.frozen.results]
        parts = [
            f"{self.summary.images:,} images" + f" over {run.epochs} epochs" * (run.epochs > 1),
            f"at most {run.data.limit:,} of each domain" if run.data.limit else "",
            f"order {_without_folders(self.first.info['order'])}",
            f"protocol {run.protocol}",
            f"batches of {run.batch_size}" if varied != "batch_size" else "",
            f"seed{'s' * (len(seeds) > 1)} {', '.join(seeds)}",
            f"model {_without_folders(self.stream.spec.model)}",
            f"preset {self.stream.spec.preset}" if self.stream.spec.preset else "",
        ]
        return f"{self.title}: {'; '.join(filter(None, parts))}."


def by_stream(streams: dict[str, StudyStream], outcomes: Sequence[Outcome]) -> list[StreamResults]:
    """The finished runs that have the frozen model's beside them. A stream without any is left out."""
    found = []
    for name, stream in streams.items():
        finished = [(each.job, each.result) for each in outcomes if each.job.stream == name and each.result]
        baseline = next((job.variant for job, _ in finished if job.run.method == FROZEN), None)
        frozen = {job.run.seed: result for job, result in finished if job.variant == baseline}
        pairs: dict[str, list[tuple[RunResult, RunResult]]] = {}
        for job, result in finished:
            if job.run.seed in frozen:
                pairs.setdefault(job.variant.label, []).append((result, frozen[job.run.seed]))
        if baseline:
            methods = {label: MethodSummary(label, each) for label, each in pairs.items()}
            summary = Summary(methods.pop(baseline.label), list(methods.values()))
            found.append(StreamResults(name, stream, summary, {job.variant.label: job.variant for job, _ in finished}))
    return found


def unlike_protocols(streams: Sequence[StreamResults], varied: str | None = None) -> list[str]:
    """A warning for each thing in which the runs of one table differ, though they should not."""
    runs = [result.run for stream in streams for method in stream.summary.methods for result in method.results]
    aspects: dict[str, set[object]] = {
        "protocol": {run.protocol for run in runs},
        "batch_size": {run.batch_size for run in runs},
        "epochs": {run.epochs for run in runs},
        "limit": {run.data.limit for run in runs},
        "fast": {run.fast for run in runs},
    }
    return [
        f"Unlike protocols stand side by side: {name} is {' or '.join(sorted(str(value).lower() for value in values))}."
        for name, values in aspects.items()
        if len(values) > 1 and name != varied
    ]


def failures(outcomes: Sequence[Outcome]) -> list[str]:
    """A warning that names the failed runs of each stream."""
    failed: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.error:
            job = outcome.job
            failed.setdefault(job.stream, []).append(f"{job.variant.label} (seed {job.run.seed})")
    return [f"On {name}, these runs failed and are left out: {', '.join(runs)}." for name, runs in failed.items()]


def remarks_of_runs(stream: StreamResults) -> list[str]:
    """What the data and the methods said of themselves, such as being a part of a benchmark or lacking replay."""
    said = (note for method in stream.summary.methods for result in method.results for note in result.info["notes"])
    benchmark = stream.first.info["benchmark"]
    return [note if benchmark and benchmark in note else f"{stream.title}: {note}" for note in dict.fromkeys(said)]


def _without_folders(text: str) -> str:
    return ",".join(Path(part).name if Path(part).is_absolute() else part for part in text.split(","))
