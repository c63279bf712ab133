"""Kill a run with SIGKILL at random moments, and compare what it ends with to an unbroken run.

python benchmarks/kill_and_resume.py --kills 20
"""

import argparse
import gc
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

# Optimizers import this on first use. Here it is imported once, and not after every kill.
import torch._dynamo  # noqa: F401
from small_runs import DOMAINS, small_run, write_data

from driftwise.runs import execute
from driftwise.runs.compare import compare, plan
from driftwise.runs.results import read_results

METHODS = ("source", "tent", "artta")
processes = multiprocessing.get_context("fork")


def work(runs, out, reached):
    # Checkpoints as often as can be, so that many kills land in the middle of writing one.
    execute.CHECKPOINT_SECONDS, execute.CHECKPOINT_SPACING = 0, 2
    titles = [f"{run.name}, seed {run.seed}" for run in runs]

    def progress(title, done, total):
        if title in titles:
            reached.value = titles.index(title) * total + done

    compare(runs, out, progress=progress)


def attempt(runs, out, kill_at=None, delay=0.0):
    """Run until `delay` seconds after image number `kill_at`. Return the exit code and the last image reached."""
    reached = processes.RawValue("q", -1)
    process = processes.Process(target=work, args=(runs, out, reached))
    process.start()
    if kill_at is not None:
        while process.is_alive() and reached.value < kill_at:
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
    process.join()
    return process.exitcode, reached.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--laps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # Each new process would otherwise search all the imported libraries for garbage, and so copy their memory.
    gc.freeze()
    draw = random.Random(options.seed)
    total = len(METHODS) * options.laps * sum(rows.stop - rows.start for rows in DOMAINS.values())
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_data(Path(temporary))
        runs = plan(small_run(folder, order=f"laps:{options.laps},shuffled", guard=True), METHODS)
        if attempt(runs, folder / "unbroken")[0] != 0:
            sys.exit("The unbroken run failed.")
        # The last images are spared, so that the run cannot end before its kill.
        for image in sorted(draw.sample(range(total - 100), options.kills)):
            code, reached = attempt(runs, folder / "killed", image, draw.uniform(0, 0.02))
            if code != -signal.SIGKILL:
                sys.exit(f"The run ended with code {code} before it was killed.")
            saved = any((folder / "killed").rglob("adapter.state"))
            print(f"killed at image {reached:,} of {total:,}, {'with' if saved else 'before'} a checkpoint")
        if attempt(runs, folder / "killed")[0] != 0:
            sys.exit("The last resumed run failed.")
        for whole, broken in zip(read_results(folder / "unbroken"), read_results(folder / "killed"), strict=True):
            if not whole.predictions().drop_columns("seconds").equals(broken.predictions().drop_columns("seconds")):
                sys.exit(f"The predictions of {whole.run.name} differ.")
    print(f"After {options.kills} kills, all {total:,} predictions, confidences and monitor values are identical.")


if __name__ == "__main__":
    main()
