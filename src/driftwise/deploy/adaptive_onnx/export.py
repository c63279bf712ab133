"""Writing the adaptive file, once it has given torch's answers on a short stream."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from driftwise.core import Adapter
from driftwise.core.files import atomic_write
from driftwise.core.model.onnx_file import OnnxModel
from driftwise.deploy.export import Exported, onnx_runtime, preprocessing_note, trial_images, writing_onnx
from driftwise.errors import DriftwiseError, require
from driftwise.methods import Auto
from driftwise.methods.auto.pieces import STATUSES
from driftwise.models.classifier import Classifier
from driftwise.tasks import Detection
from driftwise.tasks.outputs import main_tensor

# Of the largest logit. Rounding adds up over a stream, and a wrong graph is off by far more.
_TOLERANCE = 1e-2
# A file may compute in int8 or half precision, where the least difference in its input is a whole step.
_ROUGH_TOLERANCE = 0.1
_TRIAL_BATCHES = (4, 1, 6, 3, 1, 5)
_TRACED_IMAGES = 4
_REMEDY = "Leave out --adaptive, or use driftwise serve."


def export_adaptive(
    model: Classifier, adapter: Adapter, path: Path, progress: Callable[[str], None] = lambda _: None
) -> Exported:
    """Write an ONNX file in which a state of zeros stands for the state that `adapter` has now."""
    runtime, onnx = onnx_runtime(), require("onnx", "onnx")
    from driftwise.deploy.adaptive_onnx.step import step_model

    if type(adapter) is not Auto:
        raise DriftwiseError(f"Only auto can adapt inside an ONNX file, not {adapter.name}. {_REMEDY}")
    size: Any = model.preprocessing.input_size or (adapter.shapes and adapter.shapes.input[-2:])
    if not size:
        raise DriftwiseError("An ONNX file is for images of one size, and this model brings none. Give --size.")
    if adapter.model_dtype != torch.float32:
        raise DriftwiseError("An adaptive ONNX file is made from a float32 model. Convert the model with .float().")

    file = model.module if isinstance(model.module, OnnxModel) else None
    counts = [file.batch if file and file.batch else count for count in _TRIAL_BATCHES]
    images = trial_images(model, size, sum(counts))
    # The later ones are dark, so that the correction has something to do.
    images[len(images) // 3 :] *= 0.3
    images = model.preprocessing.normalize(images)
    batches = (file.from_own_input(file.to_own_input(images)) if file else images).split(counts)
    in_torch = adapter.copy().to("cpu")
    in_torch.try_input_size(batches[0])
    if in_torch.task.listed:
        raise DriftwiseError("A detector that returns lists cannot be written as ONNX. Use driftwise serve.")
    with writing_onnx(_REMEDY):
        progress("1 of 2: tracing auto's step.")
        written = step_model(in_torch, images[:_TRACED_IMAGES])
        card = model.card({"method": adapter.name, "adaptive": True})
        onnx.helper.set_model_props(written, (file.file.metadata if file else {}) | card)
        progress("2 of 2: checking the file on a trial stream.")
        content = written.SerializeToString()
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        ours, theirs = map(torch.cat, zip(*_trial(in_torch, session, batches, file), strict=True))
    difference = float((theirs - ours).abs().max())
    if not difference <= (_ROUGH_TOLERANCE if file else _TOLERANCE) * max(float(ours.abs().max()), 1):
        raise DriftwiseError(
            f"On trial images, the file differs from torch by {difference:.2g}, so it was not written. {_REMEDY}"
        )
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)
    (length,) = session.get_inputs()[1].shape
    notes = [
        f"Start each stream with a `state` of {length:,} zeros, and pass each `next_state` on as the next `state`.",
        f"`next_state[1]` is the status: {', '.join(f'{number} {name}' for number, name in enumerate(STATUSES))}.",
    ]
    if not (adapter.has_source or adapter.settings.reference_frames):
        notes.append("There was no --source, so the file has no input filter and no class means, and gains less.")
    notes.append(f"It takes the same input as {model.spec}." if file else preprocessing_note(model, size))
    return Exported(tuple(notes), difference)


def _trial(
    adapter: Auto, session: Any, batches: Sequence[Tensor], file: OnnxModel | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """The logits of torch and of the file for each batch, and then under each correction that the audit can choose."""
    from driftwise.deploy.adaptive_onnx.step import place_in_vector, stream_state

    state = np.zeros(session.get_inputs()[1].shape, np.float32)

    def both(batch: Tensor) -> tuple[Tensor, Tensor]:
        given = file.to_own_input(batch).contiguous() if file else batch
        *outputs, state[:] = session.run(None, {session.get_inputs()[0].name: given.numpy(), "state": state})
        theirs = [torch.from_numpy(each) for each in outputs]
        return compared(adapter(batch)), compared(file.output_of(theirs) if file else theirs[0])

    def compared(output: Any) -> Tensor:
        """Rounding may reorder a detector's boxes."""
        if isinstance(adapter.task, Detection):
            return adapter.task.logits(output)[..., :-1].amax(-1).sort().values
        return main_tensor(output, adapter.task.place).float()

    yield from map(both, batches)
    for candidate in range(adapter.candidates.count):
        adapter.candidates.followed.fill_(candidate)
        state[place_in_vector(stream_state(adapter), "candidates.followed")] = candidate
        # A repeated frame is not learnt from, and so leaves the choice as it is.
        yield both(batches[-1][-1:].expand(file.batch or 1 if file else 1, -1, -1, -1))
