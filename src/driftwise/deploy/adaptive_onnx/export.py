"""Writing the adaptive file, once it has given torch's answers on a short stream."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from driftwise.core import Adapter
from driftwise.core.files import atomic_write
from driftwise.deploy.export import Exported, onnx_runtime, preprocessing_note, trial_images, writing_onnx
from driftwise.errors import DriftwiseError, require
from driftwise.methods import Auto
from driftwise.methods.auto.audit import Candidate
from driftwise.models.classifier import Classifier
from driftwise.tasks.outputs import main_tensor

# Of the largest logit. Rounding adds up over a stream, and a wrong graph is off by far more.
_TOLERANCE = 1e-2
_TRIAL_BATCHES = (4, 1, 6, 3, 1, 5)
_REMEDY = "Leave out --adaptive, or use driftwise serve."


def export_adaptive(model: Classifier, adapter: Adapter, path: Path) -> Exported:
    """Write an ONNX file in which a state of zeros stands for the state that `adapter` has now."""
    runtime, onnx = onnx_runtime(), require("onnx", "onnx")
    from driftwise.deploy.adaptive_onnx.step import step_model

    if type(adapter) is not Auto:
        raise DriftwiseError(f"Only auto can adapt inside an ONNX file, not {adapter.name}. {_REMEDY}")
    if model.task == "detection":
        raise DriftwiseError(f"A detector cannot adapt inside an ONNX file: the step scores its boxes only. {_REMEDY}")
    size: Any = model.preprocessing.input_size or (adapter.shapes and adapter.shapes.input[-2:])
    if not size:
        raise DriftwiseError("An ONNX file is for images of one size, and this model brings none. Give --size.")
    if adapter._dtype != torch.float32:
        raise DriftwiseError("An adaptive ONNX file is made from a float32 model. Convert the model with .float().")

    images = trial_images(model, size, sum(_TRIAL_BATCHES))
    # The later ones are dark, so that the correction has something to do.
    images[len(images) // 3 :] *= 0.3
    batches = model.preprocessing.normalize(images).split(_TRIAL_BATCHES)
    in_torch = adapter.copy().to("cpu")
    in_torch._accept(batches[0])
    with writing_onnx(_REMEDY):
        written = step_model(in_torch, batches[0], model.preprocessing.std)
        onnx.helper.set_model_props(written, model.card({"method": adapter.name, "adaptive": True}))
        content = written.SerializeToString()
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        ours, theirs = map(torch.cat, zip(*_trial(in_torch, session, batches), strict=True))
    difference = float((theirs - ours).abs().max())
    if not difference <= _TOLERANCE * max(float(ours.abs().max()), 1):
        raise DriftwiseError(
            f"On trial images, the file differs from torch by {difference:.2g}, so it was not written. {_REMEDY}"
        )
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)
    (length,) = session.get_inputs()[1].shape
    notes = [
        f"Start each stream with a `state` of {length:,} zeros, and pass each `next_state` on as the next `state`."
    ]
    if not adapter.has_source:
        notes.append("There was no --source, so the file has no input filter and no class means, and gains less.")
    return Exported((*notes, preprocessing_note(model, size)), difference)


def _trial(adapter: Auto, session: Any, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """The logits of torch and of the file for each batch, and then under each correction that the audit can choose."""
    from driftwise.deploy.adaptive_onnx.step import CHOICE, place_in_vector, stream_state

    state = np.zeros(session.get_inputs()[1].shape, np.float32)

    def both(batch: Tensor) -> tuple[Tensor, Tensor]:
        logits, state[:] = session.run(None, {"images": batch.numpy(), "state": state})
        return main_tensor(adapter(batch)), torch.from_numpy(logits)

    yield from map(both, batches)
    for candidate in Candidate:
        adapter.audit.choice.fill_(candidate)
        state[place_in_vector(stream_state(adapter), CHOICE)] = candidate
        # A repeated frame is not learnt from, and so leaves the choice as it is.
        yield both(batches[-1][-1:])
