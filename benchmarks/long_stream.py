"""Time and peak memory of `driftwise run`, report included, on streams of growing length.

The model is tiny, so that anything which the run itself holds on to shows.

    python benchmarks/long_stream.py 1 100 1000
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from small_runs import command, read_csv, write_data


def main():
    print("images   CPU seconds   peak MB")
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_data(Path(temporary))
        for laps in sys.argv[1:] or ("1", "100", "1000"):
            words = command(folder, folder / laps, "--methods", "tent", "--order", f"laps:{laps},shuffled")
            process = subprocess.Popen([sys.executable, "-m", "driftwise", *words], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("The run failed.")
            images = int(read_csv(folder / laps / "overall.csv")[0]["images"])
            peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            print(f"{images:9,} {usage.ru_utime + usage.ru_stime:9.1f} {peak:9.0f}", flush=True)


if __name__ == "__main__":
    main()
