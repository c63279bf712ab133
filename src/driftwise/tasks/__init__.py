"""What differs between kinds of output. A task reads the model's answer, so that methods need not know its form."""

from driftwise.tasks.classification import MultiLabel, OneLogit, SingleLabel, ZeroShot, classification
from driftwise.tasks.detection import Detection
from driftwise.tasks.segmentation import Segmentation
from driftwise.tasks.task import Task

__all__ = ["Detection", "MultiLabel", "OneLogit", "Segmentation", "SingleLabel", "Task", "ZeroShot", "classification"]
