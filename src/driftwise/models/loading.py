"""From a model's name and a file of weights to a classifier."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.data.preprocessing import Preprocessing
from driftwise.data.text import listing
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models.blueprint import Blueprint
from driftwise.models.builtin import from_builtin
from driftwise.models.checkpoints import Checkpoint, read_checkpoint
from driftwise.models.classifier import Card, Classifier, model_flags, names_own_code, read_card
from driftwise.models.expected_input import expected_input
from driftwise.models.fitting import load_some, load_weights, match_keys, saved_class_count
from driftwise.models.huggingface import from_transformers
from driftwise.models.own_code import from_file
from driftwise.models.zoos import from_timm, from_torchvision
from driftwise.tasks.outputs import logits_of

_LIBRARIES = {"timm": from_timm, "torchvision": from_torchvision, "hf": from_transformers, "builtin": from_builtin}
_FORMS = "timm:NAME, torchvision:NAME, hf:NAME, builtin:NAME or file.py:function"


def load_model(
    spec: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | Mapping[str, Any] | None = None,
) -> Classifier:
    """Load a classifier, in eval mode.

    Args:
        spec: timm:NAME, torchvision:NAME, hf:NAME, builtin:NAME, file.py:function, or a file from train or export.
        weights: A safetensors file or a state dict, in place of the published weights. The head takes its size.
            FILE:ENTRY picks one of several sets of weights in a checkpoint, as in "best.pt:state_dict".
        classes: The names of the classes, in place of those that the weights bring.
        preprocessing: Fields of `Preprocessing`, in place of those that the weights bring.
    """
    return _named(_load(str(spec), weights, preprocessing, None), classes)


def model_to_train(
    spec: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None,
    num_classes: int,
    *,
    preprocessing: Preprocessing | Mapping[str, Any] | None = None,
    pretrained: bool = True,
    seed: int = 0,
) -> Classifier:
    """As `load_model`, with a new head if the old one has another size. Built-in models need no weights here."""
    return _load(str(spec), weights, preprocessing, num_classes, pretrained, seed)


def _load(
    spec: str,
    weights: str | os.PathLike[str] | None,
    changes: Preprocessing | Mapping[str, Any] | None,
    new_head: int | None,
    pretrained: bool = True,
    seed: int = 0,
) -> Classifier:
    spec = spec.strip()
    self_describing = Path(spec).suffix.lower() == ".safetensors"
    if self_describing and weights is not None:
        raise DriftwiseError(f"{spec} holds weights already. Leave out --weights, or name an architecture: {_FORMS}.")
    path = Path(spec if self_describing else weights or "").expanduser()
    checkpoint = read_checkpoint(path) if self_describing or weights is not None else None
    card = read_card(checkpoint.metadata, path) if checkpoint else None
    spec = _recorded_spec(card, path) if self_describing else spec
    with seeded(seed), _buildable(spec, card) as buildable:
        blueprint = _blueprint(buildable)
        headless = blueprint.headless
        if checkpoint is not None:
            module, headless = _with_weights(blueprint, checkpoint, card, spec)
        elif blueprint.needs_weights and new_head is None:
            raise DriftwiseError(f"{spec} is an architecture without weights. Give them with --weights, or train it.")
        elif headless and new_head is None:  # Before the download.
            raise _no_head(spec)
        else:
            module = blueprint.pretrained() if blueprint.pretrained and pretrained else blueprint.build(new_head)
            if new_head is None and blueprint.pretrained is None:
                _warn_if_random(module, blueprint.build(None), spec)
        if headless and new_head is None:
            raise _no_head(f"{spec} with {path}")
        # A model that is trained from random weights learns whatever input it gets.
        from_scratch = new_head is not None and checkpoint is None and not (blueprint.pretrained and pretrained)
        preprocessing = expected_input(module, blueprint, checkpoint, card, changes, quiet=from_scratch)
        count = 0 if headless else _count_outputs(module, preprocessing)
        if new_head is not None and count != new_head and (count, new_head) != (1, 2):
            module = _with_new_head(blueprint.build(new_head), module)
            if (count := _count_outputs(module, preprocessing)) != new_head:
                raise DriftwiseError(
                    f"{spec} has {count} outputs, and the data {new_head} classes. Give the function an argument "
                    "num_classes, or name all the model's classes with --classes."
                )
    names = card.classes if card else blueprint.classes
    names = names if names and len(names) == max(count, 2) else None
    return Classifier(module.eval(), preprocessing, names, count, spec, blueprint.config)


def _named(classifier: Classifier, classes: Sequence[str] | None) -> Classifier:
    if not classes:
        return classifier
    if len(classes) != (count := max(classifier.num_classes, 2)):
        raise DriftwiseError(
            f"The model has {count} classes, but {len(classes)} names are given: {listing(classes, 8)}. "
            "Name every class, in the order of the model's outputs."
        )
    return replace(classifier, classes=tuple(classes))


def _blueprint(spec: str) -> Blueprint:
    library, _, name = spec.partition(":")
    if library.lower() in _LIBRARIES and name.strip():
        return _LIBRARIES[library.lower()](name.strip())
    if names_own_code(spec):
        return from_file(spec)
    if Path(spec).suffix.lower() in (".pt", ".pth", ".ckpt", ".bin", ".tar"):
        raise DriftwiseError(
            f"{spec} does not say what network it is for. Pass it as --weights, and name one: {_FORMS}."
        )
    raise DriftwiseError(f"'{spec}' names no model. Write {_FORMS}, or give a .safetensors file from train or export.")


def _recorded_spec(card: Card | None, path: Path) -> str:
    if card is None:
        raise DriftwiseError(
            f"{path} does not say what network it is for. Pass it as --weights, and name one: {_FORMS}."
        )
    # A file of weights must not get to choose which code is run.
    if card.spec.partition(":")[0].lower() not in _LIBRARIES:
        raise DriftwiseError(
            f"{path} is for a network in a Python file, which is run only if you name it: "
            f"{model_flags(card.spec, path)}"
        )
    return card.spec


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """New layers and dropout come out the same every time, and torch's global generators stay as they were."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _buildable(spec: str, card: Card | None) -> Iterator[str]:
    """`spec`, or a temporary folder with the configuration that the card keeps, since the original may have moved."""
    if card is None or card.config is None or card.spec != spec:
        yield spec
        return
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_code(card.config)), encoding="utf-8")
        yield f"hf:{folder}" if spec.lower().startswith("hf:") else f"timm:local-dir:{folder}"


def _without_code(config: Any) -> Any:
    """transformers fetches the kernels that `attn_implementation` and its like name. A file of weights may not."""
    if not isinstance(config, Mapping):
        return config
    return {key: _without_code(value) for key, value in config.items() if "_implementation" not in key}


def _no_head(model: str) -> DriftwiseError:
    return DriftwiseError(
        f"{model} has no classification head: it gives features, not class scores. Give it one with driftwise train, "
        "or give fine-tuned --weights."
    )


def _with_weights(blueprint: Blueprint, checkpoint: Checkpoint, card: Card | None, spec: str) -> tuple[nn.Module, bool]:
    """The module, and whether it lacks a head."""
    module = blueprint.build(card.num_classes if card else None)
    tensors, versions = match_keys(checkpoint, module)
    if blueprint.translate:
        tensors = blueprint.translate(tensors, module)
    headless = blueprint.headless and card is None
    if headless and not tensors.keys() <= module.state_dict().keys():
        module, headless = blueprint.build(2), False
    main = {key: value for key, value in tensors.items() if key.partition(".")[0] not in blueprint.auxiliary}
    if (count := saved_class_count(main, module)) is not None:
        module = blueprint.build(count)
    if blueprint.auxiliary and not _has_same_tensors(module, tensors):
        tensors = main
        for name in blueprint.auxiliary:
            setattr(module, name, None)
    load_weights(module, tensors, versions, f"The weights {checkpoint.path} do not fit {spec}")
    if blueprint.assumption and card is None:
        warnings.warn(blueprint.assumption, DriftwiseWarning, stacklevel=4)
    return module, headless


def _has_same_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> bool:
    own, saved = (
        {key: each.shape for key, each in state.items() if each.ndim} for state in (module.state_dict(), tensors)
    )
    return own == saved


def _warn_if_random(module: nn.Module, twin: nn.Module, spec: str) -> None:
    pairs = zip(module.parameters(), twin.parameters(), strict=False)
    if any(nn.parameter.is_lazy(one) or not torch.equal(one, other) for one, other in pairs):
        message = f"{spec} returns a model with random weights. Give the trained ones with --weights."
        warnings.warn(message, DriftwiseWarning, stacklevel=4)


def _with_new_head(fresh: nn.Module, trained: nn.Module) -> nn.Module:
    own = fresh.state_dict()
    body = {key: value for key, value in trained.state_dict().items() if key in own and value.shape == own[key].shape}
    load_some(fresh, body)
    return fresh


@torch.no_grad()
def _count_outputs(module: nn.Module, preprocessing: Preprocessing) -> int:
    like = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.zeros(()))

    def run(size: tuple[int, int]) -> int:
        blank = torch.zeros(1, preprocessing.channels, *size, dtype=like.dtype, device=like.device)
        return logits_of(module.eval()(blank)).shape[1]

    failures = (RuntimeError, ValueError, AssertionError, IndexError, TypeError)
    if preprocessing.size is not None:
        try:
            return run(preprocessing.size)
        except DriftwiseError:
            raise
        except failures as error:
            raise DriftwiseError(
                f"The model fails on images of {'×'.join(map(str, (preprocessing.channels, *preprocessing.size)))} "
                f"({next(iter(str(error).splitlines()), '')}). Give the --size and --channels that it was trained on."
            ) from error
    with suppress(*failures):
        return run((64, 64))
    # It takes one size only, which the data will show.
    for layer in reversed(list(module.modules())):
        if isinstance(layer, nn.Linear):
            return layer.out_features
    raise DriftwiseError("Cannot tell how many classes the model has. Give its input size with --size.")
