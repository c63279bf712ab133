"""Running jobs on Ray."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

from driftwise.errors import DriftwiseError, require
from driftwise.runs.setup import Loader
from driftwise.runs.spec import Run
from driftwise.sweeps.runner import Backend, attempt

LOCAL = "local"
RETRIES = 3
# Ray reads the second variable on import. Despite its name, 0 keeps a cluster on loopback on every system.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True, kw_only=True)
class RayCluster:
    """Where a sweep runs on Ray. Every machine must see the model, the data and the sweep's folder at one path.

    Attributes:
        address: "local" starts a cluster on this machine and stops it afterwards. Anything else is joined.
        workers: The runs at a time on a local cluster. None: as many as its cores and GPUs allow.
        threads: The cores of each run.
        gpus_per_run: 1, or a share such as 0.25. None: 1 if the cluster has a GPU. A run on "cpu" takes none.
    """

    address: str = LOCAL
    workers: int | None = None
    threads: int = 1
    gpus_per_run: float | None = None

    def __post_init__(self) -> None:
        if self.threads < 1 or (self.workers is not None and self.workers < 1):
            raise DriftwiseError("The numbers of workers and threads must be 1 or more.")
        if self.gpus_per_run is not None and not 0 < self.gpus_per_run <= 1:
            raise DriftwiseError(f"A run cannot take {self.gpus_per_run:g} GPUs. Give 1, or a share such as 0.25.")
        if self.workers is not None and self.address != LOCAL:
            raise DriftwiseError("A cluster that is joined has its own size. Leave out the number of workers.")

    @contextmanager
    def connected(self) -> Iterator[Backend]:
        with mock.patch.dict(os.environ, _PRIVATE if self.address == LOCAL else {}):
            ray = require("ray", "ray")
            if ray.is_initialized():  # the caller's own connection, which is theirs to close
                yield lambda runs: self._execute(ray, runs)
                return
            try:
                self._start(ray) if self.address == LOCAL else self._join(ray)
                yield lambda runs: self._execute(ray, runs)
            finally:
                ray.shutdown()

    def _start(self, ray: ModuleType) -> None:
        # With the dashboard off, Ray's "API server" holds the usage module alone. That module asks the cloud
        # providers' metadata addresses where it is running, even when statistics are off, so it is not started.
        with (
            mock.patch.object(ray._private.services, "start_api_server", return_value=("", None)),
            mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            cores = self.workers and self.workers * self.threads
            ray.init(LOCAL, num_cpus=cores, include_dashboard=False, log_to_driver=False, logging_level="error")

    def _join(self, ray: ModuleType) -> None:
        try:
            ray.init(self.address, log_to_driver=False, logging_level="error")
        except (OSError, ValueError, RuntimeError) as error:
            raise DriftwiseError(
                f"Cannot join the Ray cluster at '{self.address}': {error} Give its HOST:PORT, or '{LOCAL}'."
            ) from error

    def _execute(self, ray: ModuleType, runs: Mapping[Path, Run]) -> Iterator[tuple[Path, str | None]]:
        # Ray ends a worker after a run only if `remote`, not `options`, asks for its GPU. A worker that was used again
        # would stay on its first GPU, and keep its memory there.
        task = cache(lambda gpus: ray.remote(num_cpus=self.threads, num_gpus=gpus, max_retries=RETRIES)(_work))
        pending, resources = {}, ray.cluster_resources()
        for folder, run in runs.items():
            usual = 1 if run.device != "auto" or resources.get("GPU") else 0
            gpus = 0 if run.device == "cpu" else self.gpus_per_run or usual
            # A cluster that is joined may still grow; on a local one such a run would wait for ever.
            needs = {"CPU": self.threads, "GPU": gpus} if self.address == LOCAL else {}
            if lacking := [kind for kind, need in needs.items() if need > resources.get(kind, 0)]:
                yield folder, f"The cluster has too few {lacking[0]}s for this run. Ask for fewer, or use another."
            else:
                pending[task(gpus).remote(run, folder, self.threads)] = folder
        while pending:
            (ended,), _ = ray.wait(list(pending))
            try:
                error = ray.get(ended)
            except ray.exceptions.RayError as failure:
                error = f"{type(failure).__name__}: {failure}"
            yield pending.pop(ended), error


_workers_loader = cache(Loader)


def _work(run: Run, folder: Path, threads: int) -> str | None:
    torch.set_num_threads(threads)
    return attempt(run, folder, _workers_loader())
