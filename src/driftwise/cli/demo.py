"""`driftwise demo`."""

from pathlib import Path

from driftwise.cli.run import progress_bars, run_and_report
from driftwise.errors import DriftwiseError


def demo(*, out: Path = Path("driftwise-demo"), overwrite: bool = False) -> None:
    """Train a small model on real digits, drift them, compare four methods and write a report.

    Args:
        out: The folder for the report, and for the model and images, which the other commands can then be tried on.
        overwrite: Replace an earlier demo in that folder.
    """
    out = out.expanduser()
    if not overwrite and any(out.glob("*")):
        raise DriftwiseError(
            f"{out} is not empty. Choose another --out, or pass --overwrite to replace the demo in it."
        )

    from driftwise.runs.demo import prepare_demo

    with progress_bars() as progress:
        runs = prepare_demo(out, progress)
    run_and_report(runs, out, overwrite=overwrite)
