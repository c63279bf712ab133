import os
from types import SimpleNamespace

import psutil
import pytest
import torch
from study_fixtures import own_project, write_sweep

from driftwise.errors import DriftwiseError
from driftwise.sweeps import RayCluster, read_sweep, run_sweep

SWEEP = """
order = "shuffled"
methods = ["mine.py:Killed", "mine.py:Broken", "artta"]
settings.artta = { memory_size = 20 }
[streams]
here = {}
gpu = { device = "cuda", limit = 10 }
"""


def test_two_workers_give_the_local_predictions_though_one_is_killed(tmp_path):
    pytest.importorskip("ray")
    sweep = read_sweep(write_sweep(own_project(tmp_path), SWEEP))
    hosts = set()

    def note_sockets(*_):
        for process in psutil.Process().children(recursive=True):
            if process.name() in ("gcs_server", "raylet"):
                hosts.update(each.laddr.ip.removeprefix("::ffff:") for each in process.net_connections())

    on_ray = run_sweep(sweep, tmp_path / "ray", ray=RayCluster(workers=2), listener=note_sockets).outcomes
    assert int((tmp_path / "killed").read_text()) != os.getpid()
    assert hosts == {"127.0.0.1"}

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        local = run_sweep(sweep, tmp_path / "local").outcomes
    finally:
        torch.set_num_threads(threads)
    assert [outcome.result is not None for outcome in on_ray[:4]] == [True, True, False, True]
    assert on_ray[2].error == local[2].error
    columns = ["item", "label", "prediction", "confidence"]
    for place in (0, 1, 3):
        assert on_ray[place].result.predictions(columns).equals(local[place].result.predictions(columns))
    if not torch.cuda.is_available():
        assert "too few GPUs" in on_ray[4].error


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"threads": 0}, {"gpus_per_run": 1.5}, {"address": "auto", "workers": 2}]
)
def test_impossible_resources_are_refused(options):
    with pytest.raises(DriftwiseError):
        RayCluster(**options)


def test_a_worker_ends_after_a_run_on_a_gpu_and_not_after_one_on_a_cpu(monkeypatch):
    ray = pytest.importorskip("ray")
    submitted = []

    def submit(task, args, kwargs, **options):
        submitted.append((options["num_gpus"], task._max_calls))
        return len(submitted)

    # No cluster starts: Ray's own RemoteFunction settles the options, and its last step is replaced.
    monkeypatch.setattr(ray.remote_function.RemoteFunction, "_remote", submit)
    stand_in = SimpleNamespace(
        remote=ray.remote,
        cluster_resources=lambda: {"CPU": 2, "GPU": 2},
        wait=lambda pending: (pending[:1], pending[1:]),
        get=lambda ended: None,
    )
    runs = {device: SimpleNamespace(device=device) for device in ("cpu", "cuda", "auto")}
    assert dict(RayCluster(gpus_per_run=0.5)._execute(stand_in, runs)) == dict.fromkeys(runs)
    assert submitted == [(0, 0), (0.5, 1), (0.5, 1)]
