"""Readers give domains, and orders compose domains into streams."""

from driftwise.data.class_files import read_class_names
from driftwise.data.collection import Data
from driftwise.data.corruptions import CORRUPTIONS
from driftwise.data.domain import Domain
from driftwise.data.preprocessing import Preprocessing
from driftwise.data.reading import read
from driftwise.data.stream import Batch, Stream
from driftwise.data.unlabelled import Unlabelled

__all__ = [
    "CORRUPTIONS",
    "Batch",
    "Data",
    "Domain",
    "Preprocessing",
    "Stream",
    "Unlabelled",
    "read",
    "read_class_names",
]
