"""What differs between kinds of output. A task reads the model's answer, so that methods need not know its form."""

from driftwise.tasks.classification import MultiLabel, OneLogit, SingleLabel, classification
from driftwise.tasks.task import Task

__all__ = ["MultiLabel", "OneLogit", "SingleLabel", "Task", "classification"]
