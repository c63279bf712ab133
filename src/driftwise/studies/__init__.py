"""The papers' tables as data, with their views. The names below were released here before `sweeps` came out."""

from driftwise.sweeps import RayCluster, Sweep, SweepResult, read_sweep, run_sweep

__all__ = ["RayCluster", "Sweep", "SweepResult", "read_sweep", "run_sweep"]
