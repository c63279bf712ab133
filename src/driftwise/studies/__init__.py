"""Sweeps, and the studies of the papers that run through them."""

from driftwise.studies.cluster import RayCluster
from driftwise.studies.sweep import Sweep
from driftwise.studies.sweep_file import read_sweep
from driftwise.studies.sweeping import SweepResult, run_sweep

__all__ = ["RayCluster", "Sweep", "SweepResult", "read_sweep", "run_sweep"]
