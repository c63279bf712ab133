import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from small_runs import small_run, write_data

from driftwise.errors import DriftwiseError
from driftwise.runs import execute as executing
from driftwise.runs.compare import compare
from driftwise.runs.execute import execute, locked


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(executing, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(executing, "CHECKPOINT_SPACING", 0)
    return write_data(tmp_path / "data")


def execute_until(run, folder, images):
    """Interrupt the run after so many images, and return the first count that it reached."""
    reached = []

    def progress(_, done, total):
        reached.append(done)
        if done >= images:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        execute(run, folder, progress=progress)
    return reached[1]


def stored(result):
    return result.predictions().drop_columns("seconds")


@pytest.mark.parametrize(
    ("protocol", "stops", "resumed_at"),
    [
        ("reset", [45, 75], [10, 55]),  # at a domain's border, then inside a domain
        ("short_term", [40, 175], [10, 50]),  # among the targets, then inside the last probe
    ],
)
def test_an_interrupted_run_goes_on_where_it_was(files, tmp_path, protocol, stops, resumed_at):
    run = small_run(files, "artta", protocol=protocol, guard=True)
    assert [execute_until(run, tmp_path / "broken", stop) for stop in stops] == resumed_at
    assert stored(execute(run, tmp_path / "broken")).equals(stored(execute(run, tmp_path / "whole")))
    assert not (tmp_path / "broken" / "partial").exists()


def test_a_finished_run_is_not_run_again(files, tmp_path):
    execute(small_run(files), tmp_path / "out")
    execute(small_run(files), tmp_path / "out", progress=lambda *_: pytest.fail("it ran again"))


def test_a_run_does_not_go_on_with_other_settings_or_images(files, tmp_path):
    run = small_run(files, "tent")
    execute_until(run, tmp_path / "out", 20)
    with pytest.raises(DriftwiseError, match=r"settings\.lr was .* and is now 0\.5"):
        execute(replace(run, settings={"lr": 0.5}), tmp_path / "out")
    arrays = dict(np.load(files / "stream" / "dark.npz"))
    np.savez(files / "stream" / "dark.npz", images=arrays["images"] // 2, labels=arrays["labels"])
    with pytest.raises(DriftwiseError, match="the images, their labels or their order differ"):
        execute(run, tmp_path / "out")


def test_a_run_goes_on_from_another_working_directory_but_not_with_a_copy_of_its_data(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path / "copy")
    monkeypatch.chdir(files)
    execute_until(small_run(Path()), tmp_path / "out/runs/source-seed0", 20)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DriftwiseError, match=r"data\.path was 'stream' and is now"):
        execute(small_run(Path("copy")), "out/runs/source-seed0")
    assert execute_until(small_run(Path("data")), "out/runs/source-seed0", 30) == 30


def test_a_method_is_added_from_another_working_directory(files, tmp_path, monkeypatch):
    monkeypatch.chdir(files)
    compare([small_run(Path())], tmp_path / "out")
    monkeypatch.chdir(files / "stream")
    assert len(compare([small_run(Path(".."), "bn1", seed=1)], tmp_path / "out", add=True)) == 3


def test_two_runs_cannot_share_a_folder(files, tmp_path):
    with locked(tmp_path / "out"), pytest.raises(DriftwiseError, match="Another process"):
        execute(small_run(files), tmp_path / "out")


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")
def test_a_killed_process_loses_nothing():
    script = Path(__file__).parents[2] / "benchmarks" / "kill_and_resume.py"
    done = subprocess.run([sys.executable, script, "--kills", "3", "--laps", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 kills" in done.stdout
