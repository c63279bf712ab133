"""Writing an adapted model as a plain frozen one."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from driftwise.core import Adapter
from driftwise.core.files import atomic_write
from driftwise.core.model import onnx_file
from driftwise.core.model.cloning import plain_copy
from driftwise.errors import DriftwiseError, require
from driftwise.models.classifier import Classifier
from driftwise.tasks.detection import has_queries, lists_boxes, query_boxes
from driftwise.tasks.outputs import logits_of, main_tensor
from driftwise.tasks.recognition import Expectation

ONNX_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Exported:
    """What the file lacks, and for ONNX the largest difference between ONNX Runtime's logits and torch's."""

    notes: tuple[str, ...]
    difference: float | None = None


def export_model(model: Classifier, adapter: Adapter | None, path: Path, trial: Iterable[Tensor] = ()) -> Exported:
    """Write `model`, as `adapter` has changed it, to a .safetensors or an .onnx file.

    What the export loses is measured on the `trial` batches, from which it learns nothing.
    """
    if isinstance(model.module, onnx_file.OnnxModel):
        raise DriftwiseError(
            f"A correction cannot be folded into {model.spec}, whose layers are closed. Pass --adaptive."
        )
    notes, origin, size = ["No state was given, so this is the model as it came."], {}, model.preprocessing.input_size
    if adapter is not None:
        module, lost = adapter.export_with_notes(list(trial))
        model, origin = replace(model, module=module), {"method": adapter.name}
        notes = ["The export adapts no further. It suits input like the latest that the adapter saw.", *lost]
        if size is None and adapter.shapes is not None:
            size = adapter.shapes.input[-2], adapter.shapes.input[-1]
    if path.suffix.lower() != ".onnx":
        model.save(path, origin)
        return Exported(tuple(notes))
    if size is None:
        raise DriftwiseError("An ONNX file is for images of one size, and this model brings none. Give --size.")
    difference = _write_onnx(model, size, path, origin)
    notes.append(preprocessing_note(model, size))
    if not difference <= ONNX_TOLERANCE:
        notes.append(f"ONNX Runtime differs from torch by more than {ONNX_TOLERANCE}. Check it on your own images.")
    return Exported(tuple(notes), difference)


def preprocessing_note(model: Classifier, size: tuple[int, int]) -> str:
    shape = f"(images, {model.preprocessing.channels}, {size[0]}, {size[1]})"
    return f"Preprocessing is not in the graph. It takes {shape}: {model.preprocessing.summary()}"


def trial_images(model: Classifier, size: tuple[int, int], count: int) -> Tensor:
    """In [0, 1], and smooth: white noise drives the logits, and so their rounding, far past what photographs do."""
    coarse = torch.rand(count, model.preprocessing.channels, 8, 8, generator=torch.Generator().manual_seed(0))
    return nn.functional.interpolate(coarse, size, mode="bilinear")


def onnx_runtime() -> ModuleType:
    """ONNX Runtime, once it is sure that the exporter's packages are there too."""
    for package in ("onnx", "onnxscript"):
        require(package, "onnx")
    return onnx_file.onnx_runtime()


@contextmanager
def writing_onnx(remedy: str) -> Iterator[None]:
    """Keep the exporter quiet about its own deprecations, and turn its failures into one error."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # The exporter, protobuf and ONNX Runtime share no class of errors.
        cause = next(iter(str(error.__cause__ or error).strip().splitlines()), type(error).__name__)
        if "data-dependent" in cause:
            cause = "the path through its forward method depends on the values of its input"
        raise DriftwiseError(f"This model cannot be written as ONNX ({cause}). {remedy}") from error
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def file_outputs(output: Any, task: str, place: int | None) -> dict[str, Tensor]:
    """The tensors that an ONNX file of a torch model gives."""
    if lists_boxes(output):
        raise DriftwiseError("A detector that returns lists cannot be written as ONNX. Export it as .safetensors.")
    if has_queries(output):
        return {"logits": main_tensor(output), "pred_boxes": query_boxes(output)}
    scores = main_tensor(output, place) if task in ("detection", "segmentation") else logits_of(output, place)
    return {"output0" if task == "detection" else "logits": scores}


class _Outputs(nn.Module):
    def __init__(self, model: nn.Module, task: str) -> None:
        super().__init__()
        self.model, self.task = model, task
        self.place: int | None = None

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(file_outputs(self.model(images), self.task, self.place).values())


def _write_onnx(model: Classifier, size: tuple[int, int], path: Path, origin: dict[str, Any]) -> float:
    runtime = onnx_runtime()
    module = _Outputs(plain_copy(model.module), model.task).to("cpu", torch.float32).eval()
    images = model.preprocessing.normalize(trial_images(model, size, 5))
    traced, tried = images[:2], images[2:]
    with torch.no_grad():
        output = module.model(tried)
        module.place = Expectation.of(module.model, None, False, None, False).task(module.model, tried, output).place
        ours = file_outputs(output, model.task, module.place)
    with writing_onnx("Export it as .safetensors."):
        program = torch.onnx.export(
            module,
            (traced,),
            input_names=["images"],
            output_names=list(ours),
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props.update(model.card(origin))
        content = program.model_proto.SerializeToString()
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        theirs = session.run(None, {"images": tried.numpy()})
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)
    return float(
        torch.stack([(torch.from_numpy(a) - b).abs().max() for a, b in zip(theirs, ours.values(), strict=True)]).max()
    )
