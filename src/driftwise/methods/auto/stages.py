"""The stages of `auto`, in the order in which they act on an image. A new one is a file, and an entry here."""

from driftwise.methods.auto.alignment import Alignment
from driftwise.methods.auto.class_means import ClassMeans
from driftwise.methods.auto.colour import Colour
from driftwise.methods.auto.input_filter import InputFilter
from driftwise.methods.auto.label_memory import LabelMemory
from driftwise.methods.auto.stage import Stage
from driftwise.methods.auto.taught_labels import TaughtLabels

STAGES: tuple[type[Stage], ...] = (Colour, InputFilter, Alignment, ClassMeans, TaughtLabels, LabelMemory)
