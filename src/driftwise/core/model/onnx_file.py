"""An ONNX file as a module, run by ONNX Runtime."""

import ast
import hashlib
import os
from collections import namedtuple
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn

from driftwise.core.model.black_box import BlackBox
from driftwise.errors import DriftwiseError, require

PLACEHOLDER_DOMAIN = "driftwise"
"""While `auto` is being exported, a node of this domain stands for the file's graph."""
_INPUT_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(uint8)": torch.uint8}
_CHANNELS = (1, 3, 4)
_AFTER_THE_HEAD = (
    *("Add", "Cast", "Flatten", "Identity", "Reshape", "Squeeze"),
    *("LogSoftmax", "Sigmoid", "Softmax", "QuantizeLinear", "DequantizeLinear"),
)


def onnx_runtime() -> ModuleType:
    # Its official builds send usage data to Microsoft, unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require("onnxruntime", "onnx")


class OnnxModel(BlackBox):
    """One output is a tensor, and several are a named tuple. It runs on the device that it is moved to."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        file = _File(Path(path).expanduser())
        super().__init__(file.digest)
        self.file = file
        inputs = file.session(torch.device("cpu")).get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _INPUT_TYPES:
            found = ", ".join(f"'{each.name}' {each.type} {each.shape}" for each in inputs)
            remedy = "Export the model with one input: a batch of images in float32, float16 or uint8."
            if "state" in (each.name for each in inputs):
                remedy = "It adapts by itself. Give the model that it was exported from."
            raise DriftwiseError(f"{path} takes {found or 'no input'}. {remedy}")
        self.input_name, self.input_type = inputs[0].name, _INPUT_TYPES[inputs[0].type]
        self.batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape)
        self.channels_last = sides[2] in _CHANNELS and sides[0] not in _CHANNELS
        self.takes_bytes = self.input_type == torch.uint8
        self.image_shape = (sides[2], *sides[:2]) if self.channels_last else tuple(sides)
        """Channels, height and width, each None if the file leaves it open."""
        self.head = nn.Identity() if file.features else None
        names = file.stated("names")
        self.names = tuple(map(str, names.values() if isinstance(names, dict) else names or ()))
        self._last_results: list[tuple[torch.dtype, torch.Size]] = []

    def forward(self, x: Tensor) -> Any:
        if x.ndim != 4 or any(own not in (None, side) for own, side in zip(self.image_shape, x.shape[1:], strict=True)):
            takes = ", ".join(str(side or "any") for side in self.image_shape)
            raise DriftwiseError(
                f"{self.file.path} takes (images, {takes}), and the batch has shape {tuple(x.shape)}. "
                "Resize or letterbox the images to that size."
            )
        given = self.to_own_input(x)
        results = self._placeholder(given) if torch.compiler.is_exporting() else self._run(given)
        results = [part.to(x) if part.is_floating_point() else part.to(x.device) for part in results]
        if self.head:
            self.head(results.pop())
        return self.output_of(results)

    def output_of(self, results: list[Tensor]) -> Any:
        return results[0] if len(results) == 1 else self.file.record(*results)

    def to_own_input(self, x: Tensor) -> Tensor:
        x = (255 * x).round().clamp(0, 255) if self.takes_bytes else x
        return (x.permute(0, 2, 3, 1) if self.channels_last else x).to(self.input_type)

    def from_own_input(self, given: Tensor) -> Tensor:
        x = (given.permute(0, 3, 1, 2) if self.channels_last else given).float()
        return x / 255 if self.takes_bytes else x

    def _run(self, given: Tensor) -> list[Tensor]:
        session, count, parts = self.file.session(self.identity.device), len(given), []
        for part in given.split(size := self.batch or count):
            filled = part if len(part) == size else part[torch.arange(size) % len(part)]
            try:
                arrays = session.run(None, {self.input_name: filled.contiguous().numpy(force=True)})
            except Exception as error:  # ONNX Runtime's errors share no class.
                raise RuntimeError(error) from error
            parts.append([torch.from_numpy(array) for array in arrays])
        results = parts[0] if size == count else [torch.cat(each)[:count] for each in zip(*parts, strict=True)]
        self._last_results = [(part.dtype, part.shape[1:]) for part in results]
        return results

    def _placeholder(self, given: Tensor) -> list[Tensor]:
        rows, is_filled = torch.arange(given.shape[0]), (self.batch or 1) > 1
        if is_filled:  # Frames that are not finite have been left out.
            given = given.index_select(0, torch.arange(self.batch or 1).clamp(max=rows.amax(0)))
        dtypes, shapes = zip(*((dtype, (given.shape[0], *size)) for dtype, size in self._last_results), strict=True)
        name = f"{PLACEHOLDER_DOMAIN}::Model"
        results = torch.onnx.ops.symbolic_multi_out(name, [given], dtypes=dtypes, shapes=shapes, version=1)
        return [part.index_select(0, rows) if is_filled else part for part in results]


class _File:
    """Copies of an adapter share it. `content` has the features, if they were found, as one more output."""

    def __init__(self, path: Path) -> None:
        onnx, self.path = require("onnx", "onnx"), path
        if not path.is_file():
            raise DriftwiseError(f"There is no file {path}. Check the path.")
        try:
            model = onnx.load(path, "protobuf")
            self.digest = hashlib.sha256(model.graph.SerializeToString()).digest()
            self.outputs = [output.name for output in model.graph.output]
            if features := _features(model.graph):
                model.graph.output.append(onnx.helper.make_empty_tensor_value_info(features))
            self.features, self.content = features, model.SerializeToString()
        except Exception as error:  # protobuf, the checker and the file system share no class of errors.
            raise self._unreadable(error) from error
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.record: Any = namedtuple("Outputs", self.outputs, rename=True)  # type: ignore[misc]
        self._sessions: dict[torch.device, Any] = {}
        if not all(output.type.startswith("tensor") for output in self.session(torch.device("cpu")).get_outputs()):
            raise DriftwiseError(f"{path} has an output that is no tensor. Export it with its scores as a tensor.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return _File, (self.path,)

    def stated(self, key: str) -> Any:
        """A list or a dict in the metadata, which YOLO's exporters write as Python does."""
        with suppress(KeyError, ValueError, SyntaxError):
            return value if isinstance(value := ast.literal_eval(self.metadata[key]), list | dict) else None
        return None

    def session(self, device: torch.device) -> Any:
        if device not in self._sessions:
            runtime = onnx_runtime()
            provider = "CPUExecutionProvider" if device.type == "cpu" else "CUDAExecutionProvider"
            if device.type not in ("cpu", "cuda") or provider not in runtime.get_available_providers():
                raise DriftwiseError(
                    f"This ONNX Runtime cannot run on {device}. Use the CPU, or for CUDA install onnxruntime-gpu."
                )
            options = runtime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
            # Its idle threads would otherwise take the cores from torch's.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            settings = {"device_id": device.index or 0} if device.type == "cuda" else {}
            try:
                self._sessions[device] = runtime.InferenceSession(
                    self.content, options, [(provider, settings)], enable_fallback=False
                )
            except Exception as error:
                raise self._unreadable(error) from error
        return self._sessions[device]

    def _unreadable(self, error: Exception) -> DriftwiseError:
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        return DriftwiseError(
            f"{self.path} cannot be opened as an ONNX model ({cause}). Copy or export it again, and keep a file of "
            "external weights beside it."
        )


def _features(graph: Any) -> str | None:
    """The input of the linear layer that gives a classifier's only output."""
    if len(graph.output) != 1 or len(graph.output[0].type.tensor_type.shape.dim) != 2:
        return None
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.get(graph.output[0].name)
    while node is not None and node.op_type in _AFTER_THE_HEAD:
        node = makers.pop(node.input[0], None) or (makers.pop(node.input[1], None) if node.op_type == "Add" else None)
    if node is None or node.op_type not in ("Gemm", "MatMul") or node.input[0] not in makers:
        return None
    return None if any(each.name == "transA" and each.i for each in node.attribute) else str(node.input[0])
