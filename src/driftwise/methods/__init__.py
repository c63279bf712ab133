"""The adaptation methods, by class and by name."""

from driftwise.core import Adapter
from driftwise.core.files import import_object
from driftwise.core.settings import suggestion
from driftwise.errors import DriftwiseError
from driftwise.methods.adacontrast import AdaContrast
from driftwise.methods.alpha_bn import AlphaBN
from driftwise.methods.artta import ARTTA
from driftwise.methods.auto import Auto
from driftwise.methods.bn1 import BN1
from driftwise.methods.cmf import CMF
from driftwise.methods.cotta import CoTTA
from driftwise.methods.deyo import DeYO
from driftwise.methods.dua import DUA
from driftwise.methods.eata import EATA
from driftwise.methods.lame import LAME
from driftwise.methods.norm import NORM
from driftwise.methods.rdumb import RDumb
from driftwise.methods.rmt import RMT
from driftwise.methods.roid import ROID
from driftwise.methods.rotta import RoTTA
from driftwise.methods.sar import SAR
from driftwise.methods.source import Frozen
from driftwise.methods.tent import TENT

__all__ = [
    "ARTTA",
    "BN1",
    "CMF",
    "DUA",
    "EATA",
    "LAME",
    "METHODS",
    "NORM",
    "RMT",
    "ROID",
    "SAR",
    "TENT",
    "AdaContrast",
    "AlphaBN",
    "Auto",
    "CoTTA",
    "DeYO",
    "Frozen",
    "RDumb",
    "RoTTA",
]

_CLASSES: tuple[type[Adapter], ...] = (
    Frozen,
    BN1,
    TENT,
    EATA,
    SAR,
    CoTTA,
    RMT,
    ARTTA,
    AlphaBN,
    RDumb,
    ROID,
    CMF,
    LAME,
    DeYO,
    RoTTA,
    AdaContrast,
    NORM,
    DUA,
    Auto,
)
METHODS = {method.name: method for method in _CLASSES}


def resolve(method: str | type[Adapter]) -> type[Adapter]:
    """The class for a method's name, or for a user's own as `file.py:Class`."""
    found: object = method
    if isinstance(method, str):
        found = import_object(method) if ".py:" in method else METHODS.get(method.strip().lower())
        if found is None:
            raise DriftwiseError(
                f"There is no method '{method}'. {suggestion(method, list(METHODS))}"
                f"Choose one of {', '.join(METHODS)}, or your own as file.py:Class."
            )
    if not (isinstance(found, type) and issubclass(found, Adapter)):
        raise DriftwiseError(f"{method!r} is not a method. Give a method's name, or a subclass of driftwise.Adapter.")
    return found
