"""A network with what is known about its input and output, and the file that holds all of it."""

import hashlib
import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save as serialize
from torch import nn

from driftwise.core.files import atomic_write
from driftwise.core.model.black_box import BlackBox
from driftwise.core.state import digest, state_of
from driftwise.data.preprocessing import Preprocessing
from driftwise.errors import DriftwiseError

FORMAT_VERSION = 1
CARD_KEY = "driftwise_model"


@dataclass(frozen=True, eq=False)
class Classifier:
    """A model, ready to use: `module(preprocessing.normalize(images))` gives its output for images in [0, 1].

    Attributes:
        classes: The names of the classes, in the order of the outputs, if they are known.
        num_classes: The number of outputs, so 1 for a one-logit head.
        spec: The architecture, as `load_model` takes it.
        config: The config.json of a model from a hub or a folder, so that a saved model needs neither.
        task: "classification", or else "segmentation" or "detection".
    """

    module: nn.Module = field(repr=False)
    preprocessing: Preprocessing
    classes: tuple[str, ...] | None = field(repr=False)
    num_classes: int
    spec: str
    config: Mapping[str, Any] | None = field(default=None, repr=False)
    task: str = "classification"

    @property
    def dense(self) -> bool:
        """Whether it is a segmenter or a detector."""
        return self.task != "classification"

    @cached_property
    def weights_hash(self) -> str:
        """A SHA-256 of the weights' names and values, whatever file they came from."""
        state = sorted(state_of(self.module).items())
        digests = {name: digest(tensor) for name, tensor in state if not name.endswith("num_batches_tracked")}
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()

    def card(self, origin: Mapping[str, Any] | None = None) -> dict[str, str]:
        """All but the weights, as metadata for a file. `origin` says how the weights came about."""
        values = {
            "version": FORMAT_VERSION,
            "model": self.spec,
            "num_classes": self.num_classes,
            "classes": self.classes,
            "preprocessing": asdict(self.preprocessing),
            "origin": origin or {},
        }
        if self.config is not None:
            values["config"] = self.config
        return {CARD_KEY: json.dumps(values)}

    def save(self, path: str | os.PathLike[str], origin: Mapping[str, Any] | None = None) -> None:
        """Write a safetensors file with the module's own keys, from which `load_model` restores everything."""
        if Path(path).suffix.lower() != ".safetensors":
            raise DriftwiseError(f"Cannot save a model as {path}. End the name with .safetensors.")
        if isinstance(self.module, BlackBox):
            raise DriftwiseError(f"The weights of {self.spec} cannot be saved apart from it. Keep that file.")
        state = state_of(self.module).items()
        tensors = {name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, value in state}
        with atomic_write(path) as temporary:
            # save_file would make it readable by its owner alone.
            temporary.write_bytes(serialize(tensors, {"format": "pt", **self.card(origin)}))


@dataclass(frozen=True)
class Card:
    """What `Classifier.save` wrote beside the weights."""

    spec: str
    num_classes: int
    classes: tuple[str, ...] | None
    preprocessing: Preprocessing
    config: Mapping[str, Any] | None


def names_own_code(spec: str) -> bool:
    return spec.rpartition(":")[0].lower().endswith(".py")


def model_flags(spec: str, saved: Path) -> str:
    """How a command names a saved model."""
    flags = ["--model", spec, "--weights"] if names_own_code(spec) else ["--model"]
    return shlex.join([*flags, str(saved)])


def read_card(metadata: Mapping[str, str], path: Path) -> Card | None:
    if "driftwise_adapter" in metadata:
        raise DriftwiseError(f"{path} is an adapter's state. Pass it as --state, or make weights of it with export.")
    if CARD_KEY not in metadata:
        return None
    try:
        values = json.loads(metadata[CARD_KEY])
        if values["version"] <= FORMAT_VERSION:
            classes = values["classes"] and tuple(map(str, values["classes"]))
            preprocessing = Preprocessing(**values["preprocessing"])
            config = dict(values["config"]) if "config" in values else None
            return Card(str(values["model"]), int(values["num_classes"]), classes, preprocessing, config)
    except (ValueError, KeyError, TypeError) as error:
        raise DriftwiseError(f"The description in {path} is damaged ({error}). Write the file again.") from error
    raise DriftwiseError(f"{path} has format {values['version']}, from a later release. Upgrade driftwise.")
