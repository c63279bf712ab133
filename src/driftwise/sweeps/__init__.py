"""Many runs, locally or on Ray."""

from driftwise.sweeps.cluster import RayCluster
from driftwise.sweeps.sweep import Sweep
from driftwise.sweeps.sweep_file import read_sweep
from driftwise.sweeps.sweeping import SweepResult, run_sweep

__all__ = ["RayCluster", "Sweep", "SweepResult", "read_sweep", "run_sweep"]
