"""Loading classifiers, and training source models."""

from driftwise.models.classifier import Classifier
from driftwise.models.loading import load_model
from driftwise.models.recipes import Recipe, make_recipe
from driftwise.models.training import train

__all__ = ["Classifier", "Recipe", "load_model", "make_recipe", "train"]
