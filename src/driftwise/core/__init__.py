"""The parts that a method is written with."""

from driftwise.core.adapter import Adapter
from driftwise.core.execution import captured
from driftwise.core.memory import Memory
from driftwise.core.network import Network
from driftwise.core.normalization import BatchStatistics, Statistics
from driftwise.core.optimizer import Optimizer
from driftwise.core.probing import Shapes
from driftwise.core.random import Random
from driftwise.core.settings import Settings, TrainingSettings
from driftwise.core.source import Source
from driftwise.core.teacher import update_teacher

__all__ = [
    "Adapter",
    "BatchStatistics",
    "Memory",
    "Network",
    "Optimizer",
    "Random",
    "Settings",
    "Shapes",
    "Source",
    "Statistics",
    "TrainingSettings",
    "captured",
    "update_teacher",
]
