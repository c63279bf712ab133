"""A classifier's adapter in a state file, together with the preprocessing that its statistics were gathered under."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from driftwise.api import load
from driftwise.core import Adapter
from driftwise.core.state.storage import UnfitState
from driftwise.models.classifier import Classifier

_FLAGS = {"model": "--model and --weights", "method": "--method", "source": "--source"}


def save_adapter(adapter: Adapter, path: Path, model: Classifier, **extra: Any) -> None:
    adapter.save(path, {**adapter.extra, "preprocessing": asdict(model.preprocessing), **extra})


def load_adapter(path: Path, model: Classifier, **options: Any) -> Adapter:
    """As `driftwise.load`, but refuses a state that was adapted to other input than `model` now gets."""
    try:
        adapter = load(path, model.module, **options)
    except UnfitState as error:
        raise with_flags_as_remedy(error) from error
    now = json.loads(json.dumps(asdict(model.preprocessing)))
    then = dict(adapter.extra.get("preprocessing", {}))
    if not then and adapter.intake.normalization is not None:  # Saved from Python, which tells no more than this.
        for name, values in zip(("mean", "std"), adapter.intake.normalization, strict=True):
            if len(values) not in (1, len(now[name])) or not np.allclose(values, now[name], atol=1e-6):
                then[name] = values
    if changed := [
        f"{name} was {then[name]}, and is now {now[name]}" for name in now if then.get(name, now[name]) != now[name]
    ]:
        cause = f"{path} was made with other preprocessing: {'; '.join(changed)}"
        raise UnfitState(cause, "Give the same flags as then")
    return adapter


def with_flags_as_remedy(error: UnfitState) -> UnfitState:
    return UnfitState(error.cause, f"Give the same {_FLAGS.get(error.argument, 'flags')} as then")
