"""The parts that a method is written with."""

from driftwise.core.adapter import Adapter
from driftwise.core.execution import captured
from driftwise.core.input.source import Source
from driftwise.core.learning.optimizer import Optimizer
from driftwise.core.learning.random import Random
from driftwise.core.learning.replay_memory import Memory
from driftwise.core.learning.teacher import update_teacher
from driftwise.core.model.network import Network
from driftwise.core.model.normalization import BatchStatistics, Statistics
from driftwise.core.model.probing import Shapes
from driftwise.core.settings import Settings, TrainingSettings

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
