"""The files that are derived from a folder's runs, and telling them from a user's own of the same names."""

from pathlib import Path

from driftwise.errors import DriftwiseError

DERIVED_FILES = REPORT_FILE, SUMMARY_FILE, OVERALL_FILE = "report.html", "summary.csv", "overall.csv"
DOMAIN_MEASURES = {
    "classification": ("mean_class_accuracy", "calibration_error"),
    "segmentation": ("miou", "pixel_accuracy"),
    "detection": ("map", "map50", "map75"),
}
OVERALL_MEASURES = DOMAIN_MEASURES | {"classification": ("amca", "calibration_error")}
_REPORT_MARK = " · driftwise</title>".encode()
_START_BYTES = 2**16


def header(name: str, task: str) -> tuple[str, ...]:
    if name == SUMMARY_FILE:
        return "method", "seed", "domain", "images", "accuracy", "gain", *DOMAIN_MEASURES[task], "epoch", "probe"
    rest = ("day", "night", "column_mean", "forget_rate", "step_ms", "peak_memory_mb")
    return "method", "seed", "images", "accuracy", "gain", *OVERALL_MEASURES[task], *rest


def check_replaceable(folder: Path) -> None:
    """Raise if writing the report would replace a file that driftwise did not write, or a table with other columns."""
    for name in DERIVED_FILES:
        if (folder / name).exists() and not _is_ours(folder / name):
            raise DriftwiseError(
                f"{folder / name} was not written by driftwise, or has been changed since, and the report would "
                "replace it. Move or rename it, and repeat the command."
            )


def _is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
    except OSError:
        return False
    if path.name == REPORT_FILE:
        return _REPORT_MARK in start
    return start.partition(b"\n")[0].strip() in {",".join(header(path.name, task)).encode() for task in DOMAIN_MEASURES}
