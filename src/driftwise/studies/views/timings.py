"""The tables of `driftwise bench`."""

from collections.abc import Sequence

from driftwise.deploy.bench import Candidate, Timing
from driftwise.evaluation.metrics import Spread
from driftwise.reports.tables import Cell, Table
from driftwise.studies.catalogue import find_study

TABLE6_BATCH = 10
TABLE6 = (
    Candidate("BN-1", "bn1", {}),
    Candidate("TENT", "tent", {}),
    Candidate("EATA", "eata", {}),
    Candidate("CoTTA", "cotta", {}),
    Candidate("SAR", "sar", {}),
    Candidate("RMT w/o replay", "rmt", {"replay": False}),
    Candidate("RMT", "rmt", {}),
    Candidate("AR-TTA w/o replay", "artta", {"replay": "none"}),
    Candidate("AR-TTA", "artta", {}),
    Candidate("auto", "auto", {}),
)
_COLUMNS = {
    "Median ms": ("median_ms", 1),
    "p99 ms": ("p99_ms", 1),
    "Images/s": ("images_per_second", 0),
    "× plain": ("over_plain", 2),
    "× frozen": ("over_frozen", 2),
    "Peak MB": ("peak_mb", 0),
    "Start-up s": ("startup_s", 1),
}


def _cell(value: float, digits: int, published: Spread | None = None) -> Cell:
    return Cell(Spread(value, None), published, digits=digits)


def step_table(timings: Sequence[Timing], machine: str) -> Table:
    rows = {
        f"{timing.method}, {timing.mode}, {timing.batch_size}": {
            title: _cell(getattr(timing, field), digits) for title, (field, digits) in _COLUMNS.items()
        }
        for timing in timings
    }
    notes = [
        "× plain is over the model's eager forward pass; × frozen is over the frozen model in the same mode.",
        "Peak MB is beyond what was in use before the adapter was made; on a CPU it includes the compiler's.",
    ]
    return Table(f"Cost of a step on {machine}", rows, "Method, mode, batch", notes)


def table6(timings: Sequence[Timing], mode: str) -> Table:
    """AR-TTA's Table 6, with the paper's figures beside ours."""
    published = {label.lower(): row for label, row in find_study("artta-table6").published().items()}
    rows = {}
    for timing in timings:
        if (timing.mode, timing.batch_size) == (mode, TABLE6_BATCH):
            theirs = published.get(timing.method.lower(), {})
            rows[timing.method] = {
                "Time (s)": _cell(10_000 / timing.images_per_second, 1, theirs.get("Time (s)")),
                "Memory (MB)": _cell(timing.peak_mb, 0, theirs.get("Memory (MB)")),
            }
    notes = [
        "Our time is scaled from the mean step, with CoTTA augmenting every batch. The published figures are for "
        "WideResNet-28-10 on one RTX 4080."
    ]
    return Table(f"AR-TTA's Table 6 ({mode}): 10,000 images in batches of {TABLE6_BATCH}", rows, notes=notes)
