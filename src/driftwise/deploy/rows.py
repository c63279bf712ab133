"""An adapter's rows and health as the plain values that JSON holds."""

import math
from dataclasses import asdict, fields
from typing import Any

from driftwise.core import Adapter
from driftwise.core.health.monitor import Health
from driftwise.core.named_streams import NamedStream
from driftwise.errors import DriftwiseError


def health_fields(stream: Adapter | NamedStream) -> dict[str, Any]:
    """Every field of `Health`. All are None if the adapter measures none."""
    try:
        return plain(asdict(stream.health))
    except DriftwiseError:
        return dict.fromkeys(field.name for field in fields(Health))


def plain(value: Any) -> Any:
    """Rounded, and with None for what is not finite."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return round(value, 6) if math.isfinite(value) else None
    return value
