"""`auto`'s step as an ONNX model. The pieces and the plan are the adapter's own."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

from driftwise.core.execution.flow import Flow
from driftwise.core.model.onnx_file import PLACEHOLDER_DOMAIN, OnnxModel
from driftwise.core.model.weights import lay_out
from driftwise.core.state import Scope
from driftwise.deploy.adaptive_onnx.flows import Exploring, Value, Writing
from driftwise.deploy.adaptive_onnx.frames import finite_images, is_finite, with_nan_rows
from driftwise.deploy.adaptive_onnx.graph import Graph
from driftwise.deploy.adaptive_onnx.own_graph import OwnGraph
from driftwise.deploy.adaptive_onnx.pieces import LEAST_OPSET, Pieces
from driftwise.deploy.export import file_outputs
from driftwise.methods import Auto
from driftwise.methods.auto.plan import Plan
from driftwise.tasks import Detection, nested
from driftwise.tasks.outputs import main_tensor

_NOT_OF_THE_STEP = ("random.", "intake.", "monitor.", "guard.")
# The state vector begins with the mark of its file, and the status.
_HEADER = 2


def stream_state(adapter: Auto) -> dict[str, Tensor]:
    """What the state vector holds, in order and by its paths in the adapter."""
    found = adapter.stream_states.layout.find(Scope.STREAM).values()
    return {path: tensor for path, tensor in found if tensor.numel() and not path.startswith(_NOT_OF_THE_STEP)}


def place_in_vector(state: Mapping[str, Tensor], path: str) -> int:
    return _HEADER + sum(state[earlier].numel() for earlier in list(state)[: list(state).index(path)])


def step_model(adapter: Auto, example: Tensor) -> onnx.ModelProto:
    """A model for images like those of `example`, which has three or more. Zeros stand for the present state.

    It changes the adapter, which then has no monitor.
    """
    running, adapter.monitor, module = adapter.network.running, None, adapter.network.model
    file = module if isinstance(module, OnnxModel) else None
    own, is_detector = OwnGraph(file) if file else None, isinstance(adapter.task, Detection)
    running.channels_last = False
    if not (file or is_detector):
        running.task = replace(adapter.task, carries_more=False)
    lay_out([adapter], torch.contiguous_format)
    state, task = stream_state(adapter), adapter.task

    def kept(output: Any) -> tuple[Tensor, ...]:
        return tuple(nested.tensors(output) if file else file_outputs(output, task.name, task.place).values())

    with torch.no_grad():
        output = adapter.network.output(example, "stored")
    scores_at = (
        [each is main_tensor(output, task.place) for each in kept(output)].index(True) if task.carries_more else 0
    )

    def answer_of(logits: Tensor) -> tuple[Tensor]:
        return (main_tensor(task.answer(logits, main_tensor(output, task.place) if file else None)),)

    def from_own_input(given: Tensor) -> tuple[Tensor]:
        return (file.from_own_input(given).clone() if file else given.clone(),)

    def step(flow: Flow, x: Any) -> tuple[list[Any], Any]:
        """The outputs, and the status."""
        plan = Plan(adapter, flow)
        found = plan.respond(x, plan.watch(x))
        outputs = list(found.answer or [None])
        if not is_detector:
            (outputs[scores_at],) = flow(answer_of, found.logits)
        return outputs, flow(adapter.status_number)[0]

    unexported = Pieces(adapter, state, kept)
    explored, larger = Exploring(unexported), Exploring(unexported)
    for flow, x in ((explored, example), (larger, torch.cat([example, example[:1]]))):
        flow(from_own_input, file.to_own_input(x) if file else x)
        step(flow, x)
    for name, (piece, arguments, _) in explored.calls.items():
        unexported.add(name, piece, arguments, larger.calls[name][1])
    pieces, origin = unexported.export(own.opset if own else LEAST_OPSET)
    initial = torch.cat([example.new_zeros(_HEADER), *(tensor.flatten() for tensor in state.values())]).numpy()
    initial[0] = _mark(origin, initial, file.file.digest if file else b"")

    graph = Graph(model=own.piece if own else None)
    mark = _unpack_state(graph, state, initial)
    writing = Writing(graph, pieces, explored, state)
    declared_input = own.input if own else _declared("images", "batch", *example.shape[1:])
    (given,) = writing(from_own_input, Value(declared_input.name, file.to_own_input(example) if file else example))
    finite, any_finite, images = finite_images(graph, given.name)
    outputs, status = step(writing, Value(images, example))
    names = () if own else file_outputs(output, task.name, task.place)
    shapes = (value.example.shape[1:] for value in outputs)
    declared = own.outputs if own else [_declared(name, "batch", *next(shapes)) for name in names]
    for value, each in zip(outputs, declared, strict=True):
        whole = with_nan_rows(graph, value.name, finite, any_finite, value.example)
        graph.nodes.append(helper.make_node("Cast", [whole], [each.name], to=each.type.tensor_type.elem_type))
    parts = [(status.name, status.example), *((graph.state[path], like) for path, like in state.items())]
    after = graph.op("Concat", mark, *(_packed(graph, *part) for part in parts), axis=0)
    (next_state,) = graph.when(graph.op("And", any_finite, is_finite(graph, after, [0])), lambda _: [after], ["state"])
    graph.nodes.append(helper.make_node("Identity", [next_state], ["next_state"]))

    ends = [declared_input, _declared("state", len(initial))], [*declared, _declared("next_state", len(initial))]
    opsets = [each for each in origin.opset_import if each.domain != PLACEHOLDER_DOMAIN]
    return helper.make_model(
        helper.make_graph(graph.nodes, "auto", *ends, list(graph.weights.values())),
        opset_imports=opsets + (own.other_opsets if own else []),
        ir_version=origin.ir_version,
        functions=origin.functions,
        producer_name="driftwise",
    )


def _declared(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _unpack_state(graph: Graph, state: Mapping[str, Tensor], initial: np.ndarray) -> str:
    """Set `graph.state` from the input, or from `initial` if that lacks this file's mark. Returns the mark."""
    has_begun = graph.op("Equal", graph.op("Gather", "state", 0), initial[0])
    (before,) = graph.when(has_begun, lambda _: ["state"], [graph.constant(initial)])
    sizes = [1] * _HEADER + [tensor.numel() for tensor in state.values()]
    mark, _, *parts = graph.op("Split", before, sizes, outputs=len(sizes))
    for (path, tensor), part in zip(state.items(), parts, strict=True):
        graph.state[path] = _unpacked(graph, part, tensor)
    return str(mark)


def _mark(origin: onnx.ModelProto, initial: np.ndarray, own_weights: bytes) -> int:
    """A number, exact in float32 and not 0, that tells this file's states from those of another."""
    checksum = zlib.crc32(initial.tobytes() + own_weights)
    for weight in origin.graph.initializer:
        checksum = zlib.crc32(weight.raw_data, checksum)
    return checksum % 2**23 + 1


def _unpacked(graph: Graph, part: str, like: Tensor) -> str:
    if like.dtype != torch.float32:
        part = graph.op("Cast", part, to=helper.np_dtype_to_tensor_dtype(like.numpy().dtype))
    return part if like.ndim == 1 else str(graph.op("Reshape", part, np.array(like.shape, np.int64)))


def _packed(graph: Graph, value: str, like: Tensor) -> str:
    if like.dtype != torch.float32:
        value = graph.op("Cast", value, to=TensorProto.FLOAT)
    return value if like.ndim == 1 else str(graph.op("Reshape", value, [-1]))
