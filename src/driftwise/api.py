"""Making an adapter, and loading one."""

import os
from typing import Any

from driftwise.core.adapter import Adapter, Augmentation
from driftwise.core.model.cloning import unwrap
from driftwise.core.model.forms import Model, as_module
from driftwise.core.model.probing import placement
from driftwise.core.state.storage import UnfitState, read_state, weights_by_digest
from driftwise.errors import DriftwiseError
from driftwise.methods import METHODS, resolve
from driftwise.tasks.recognition import Scores


def adapt(model: Model, method: str | type[Adapter] = "auto", **options: Any) -> Adapter:
    """Make an adapter: a callable that predicts like `model` and learns from each batch. `model` is left untouched.

    Args:
        model: Any trained classifier, segmenter, detector or CLIP-style model: a torch module, whose device and type
            the adapter follows, the path of an ONNX file, or a function from a batch to an output.
        method: A method's name, an `Adapter` subclass, or `"file.py:Class"`.
        **options: The method's settings, such as `lr=1e-3`, and any of the arguments below.

    Keyword Args:
        source: A sample of the model's training data, in the form that the model takes: images, `(images, labels)`,
            a Dataset or a DataLoader.
        seed: The seed of the adapter's own random draws.
        normalization: `(mean, std)`, if the model's input is normalised. Methods that augment images need it.
        features: The name of the module whose input is used as features, if that is not the last `nn.Linear`.
        multilabel: Whether the model's logits are independent yes-or-no answers.
        task: "classification", "multilabel", "segmentation", "detection" or "zero_shot". By default it is recognised.
        scores: The name or number of the output that holds the scores, if there are several. For a detector of an
            unknown kind, a function that reads them from its output, in [0, 1] and as (images, boxes, classes).
        classes: For a CLIP-style model, the names of the classes, or the tokens of a text for each.
        tokenizer: The function that turns those names into tokens. By default, that of a transformers model.
        prompt: The text for a class, with {} for its name.
        augmentation: A function from one batch in [0, 1] to another, used in place of the method's own augmentation.
        overlay: For `auto`, a mask (height, width) of the model's input that is true where there is no picture.
        fast: Trade exactness for speed, with bfloat16, channels-last and compilation.
        graph: On CUDA, record each step as a graph and replay it.
        monitor: Measure `adapter.health`.
        guard: Measure it, and go back to the last healthy state if the adapter collapses.
    """
    return resolve(method)(model, **options)


def load(
    path: str | os.PathLike[str],
    model: Model,
    *,
    method: str | type[Adapter] | None = None,
    augmentation: Augmentation | None = None,
    scores: Scores = None,
    fast: bool = False,
    graph: bool = False,
) -> Adapter:
    """Load an adapter that `save` wrote. `model` is the model that it was made from, on any device.

    A state file holds no code, so a method, an augmentation or a `scores` function of your own must be passed again.
    `fast` and `graph` are not stored either, since they depend on the machine.
    """
    placement(model := as_module(model))
    saved, groups = read_state(path, weights_by_digest(unwrap(model)), unwrap(model))
    if not saved["whole"]:
        raise DriftwiseError(f"{path} holds one stream. Make its adapter, and call adapter.streams.load(name, path).")
    kind = METHODS.get(saved["method"]) if method is None else resolve(method)
    if kind is None or kind.name != saved["method"]:
        raise UnfitState(f"{path} was saved by the method '{saved['method']}'", "Pass that one as method=", "method")
    if saved["custom_augmentation"] and augmentation is None:
        raise DriftwiseError(f"{path} was saved with an augmentation of your own. Pass it again as augmentation=.")
    if saved["options"].get("scores") and scores is None:
        raise DriftwiseError(f"{path} was saved with a function that reads the scores. Pass it again as scores=.")
    chosen = saved["options"].pop("scores_at", None)
    scores = scores if chosen is None else chosen
    options = {**saved["options"], "scores": scores, **saved["settings"], "_had_source": saved["had_source"]}
    adapter = kind(model, augmentation=augmentation, fast=fast, graph=graph, **options)
    adapter.state_files.resume(saved, groups)
    adapter.extra = saved["extra"]
    return adapter
