"""From a model's name and a file of weights to a model that is ready to use."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core.model.forms import yolo_export_hint
from driftwise.data.preprocessing import Preprocessing
from driftwise.data.text import listing
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models.blueprint import Blueprint
from driftwise.models.builtin import from_builtin
from driftwise.models.checkpoints import Checkpoint, read_checkpoint
from driftwise.models.classifier import Card, Classifier, model_flags, names_own_code, read_card
from driftwise.models.expected_input import expected_input, letterboxed, note_unknown_normalization, whole_image
from driftwise.models.fitting import load_some, load_weights, match_keys, saved_class_counts
from driftwise.models.huggingface import from_transformers
from driftwise.models.onnx_files import from_onnx, is_onnx
from driftwise.models.outputs import examine
from driftwise.models.own_code import from_file
from driftwise.models.zoos import from_timm, from_torchvision
from driftwise.tasks import SingleLabel
from driftwise.tasks.recognition import is_zero_shot
from driftwise.tasks.score_choice import CHOICE_ATTRIBUTE
from driftwise.tasks.yolo import Yolo
from driftwise.tasks.zero_shot import PROMPT, ZeroShotClassifier, tokenize

_LIBRARIES = {"timm": from_timm, "torchvision": from_torchvision, "hf": from_transformers, "builtin": from_builtin}
_FORMS = "timm:NAME, torchvision:NAME, hf:NAME, builtin:NAME or file.py:function"


def load_model(
    spec: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | Mapping[str, Any] | None = None,
    scores: int | str | None = None,
) -> Classifier:
    """Load a classifier, a segmenter or a detector, in eval mode.

    Args:
        spec: FILE.onnx, timm:NAME, torchvision:NAME, hf:NAME, builtin:NAME, file.py:function, or a file from train.
        weights: A safetensors file or a state dict, in place of the published weights. The head takes its size.
            FILE:ENTRY picks one of several sets of weights in a checkpoint, as in "best.pt:state_dict".
        classes: The names of the classes, in place of those that the weights bring. A CLIP-style model needs them.
        preprocessing: Fields of `Preprocessing`, in place of those that the weights bring.
        scores: The name or number of the output that holds the scores, if the model has several.
    """
    return _named(_load(str(spec), weights, preprocessing, None, classes=classes, scores=scores), classes)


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
    classes: Sequence[str] | None = None,
    scores: int | str | None = None,
) -> Classifier:
    spec = spec.strip()
    self_describing = Path(spec).suffix.lower() == ".safetensors"
    if is_onnx(spec) and new_head is not None:
        raise DriftwiseError(f"{spec} cannot be trained. Name the architecture that it was exported from: {_FORMS}.")
    if (self_describing or is_onnx(spec)) and weights is not None:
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
        if is_zero_shot(module):
            module = _with_classes(module, classes, spec)
        if scores is not None:
            setattr(module, CHOICE_ATTRIBUTE, scores)
        # A model that is trained from random weights learns whatever input it gets.
        from_scratch = new_head is not None and checkpoint is None and not (blueprint.pretrained and pretrained)
        preprocessing = expected_input(module, blueprint, checkpoint, card, changes)
        kind, count = (SingleLabel, 0) if headless else examine(module, preprocessing)
        task = kind.name
        if kind is Yolo and card is None:
            preprocessing = letterboxed(preprocessing, changes)
        elif not (from_scratch or card):
            note_unknown_normalization(module, blueprint, changes)
        if task != "classification":
            if new_head is not None:
                raise DriftwiseError(f"{spec} is a model for {task}, and only classifiers are trained here.")
            preprocessing, count = whole_image(preprocessing, changes), card.num_classes if card else count
        if new_head is not None and count != new_head and (count, new_head) != (1, 2):
            module = _with_new_head(blueprint.build(new_head), module)
            if (count := examine(module, preprocessing)[1]) != new_head:
                raise DriftwiseError(
                    f"{spec} has {count} outputs, and the data {new_head} classes. Give the function an argument "
                    "num_classes, or name all the model's classes with --classes."
                )
    names = card.classes if card else blueprint.classes
    names = names if names and len(names) == _named_classes(task, count) else None
    return Classifier(module.eval(), preprocessing, names, count, spec, blueprint.config, task)


def _named_classes(task: str, outputs: int) -> int:
    """One logit stands for two classes, except a detector's."""
    return outputs if task == "detection" else max(outputs, 2)


def _with_classes(module: nn.Module, classes: Sequence[str] | None, spec: str) -> nn.Module:
    if not classes:
        raise DriftwiseError(f"{spec} is a zero-shot model. Give the names of its classes, as in --classes cat,dog.")
    try:
        return ZeroShotClassifier(module.eval(), tokenize(module, classes, None, PROMPT))
    except DriftwiseError as error:
        remedy = "Save the model's tokenizer in its folder, with save_pretrained."
        raise DriftwiseError(re.sub(r"Pass [^.]*tokenizer=\.", remedy, str(error))) from error


def _named(classifier: Classifier, classes: Sequence[str] | None) -> Classifier:
    if not classes:
        return classifier
    if classifier.task == "detection" and classifier.num_classes == 1:  # Its output does not show how many it has.
        classifier = replace(classifier, num_classes=len(classes))
    if len(classes) != (count := _named_classes(classifier.task, classifier.num_classes)):
        raise DriftwiseError(
            f"The model has {count} classes, but {len(classes)} names are given: {listing(classes, 8)}. "
            f"Name every class, in the order of the model's outputs{', a background class too' * classifier.dense}."
        )
    return replace(classifier, classes=tuple(classes))


def _blueprint(spec: str) -> Blueprint:
    library, _, name = spec.partition(":")
    if library.lower() in _LIBRARIES and name.strip():
        return _LIBRARIES[library.lower()](name.strip())
    if names_own_code(spec):
        return from_file(spec)
    if is_onnx(spec):
        return from_onnx(spec)
    if Path(spec).suffix.lower() in (".pt", ".pth", ".ckpt", ".bin", ".tar"):
        remedy = f"Pass it as --weights, and name one: {_FORMS}. {yolo_export_hint(spec)}"
        raise DriftwiseError(f"{spec} does not say what network it is for. {remedy.strip()}")
    raise DriftwiseError(f"'{spec}' names no model. Write {_FORMS}, or give an .onnx or a .safetensors file.")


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
    if card and is_zero_shot(module):  # It was saved as the classifier that it became.
        module = ZeroShotClassifier(module, {"input_ids": [[0]] * card.num_classes})
    tensors, versions = match_keys(checkpoint, module)
    if blueprint.translate:
        tensors = blueprint.translate(tensors, module)
    headless = blueprint.headless and card is None
    if headless and not tensors.keys() <= module.state_dict().keys():
        module, headless = blueprint.build(2), False
    main = {key: value for key, value in tensors.items() if key.partition(".")[0] not in blueprint.auxiliary}
    for count in saved_class_counts(main, module, len(blueprint.classes or ())):
        if not saved_class_counts(main, module := blueprint.build(count), 0):
            break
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
