"""`Auto.step` as an ONNX model. The pieces are the adapter's own; only the branching between them is written anew."""

import zlib
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

from driftwise.core.state import Scope
from driftwise.deploy.adaptive_onnx.frames import finite_images, is_finite, novel_frames, with_nan_rows
from driftwise.deploy.adaptive_onnx.graph import Graph
from driftwise.deploy.adaptive_onnx.pieces import Piece, Pieces
from driftwise.methods import Auto
from driftwise.methods.auto.audit import Candidate
from driftwise.methods.auto.method import Batch
from driftwise.tasks.outputs import main_tensor

CHOICE = "audit.choice"
_NOT_OF_THE_STEP = ("random.", "intake.", "monitor.", "guard.")
# The state vector begins with the mark of its file, and the checksum of the last frame.
_HEADER = 2


def stream_state(adapter: Auto) -> dict[str, Tensor]:
    """What the state vector holds, in order and by its paths in the adapter."""
    found = adapter._layout.find(Scope.STREAM).values()
    return {path: t.detach() for path, t in found if t.numel() and not path.startswith(_NOT_OF_THE_STEP)}


def place_in_vector(state: Mapping[str, Tensor], path: str) -> int:
    return _HEADER + sum(state[earlier].numel() for earlier in list(state)[: list(state).index(path)])


def step_model(adapter: Auto, example: Tensor, std: Sequence[float]) -> onnx.ModelProto:
    """A model for images like those of `example`, which has three or more, and whose channels were divided by `std`.

    Zeros stand for the adapter's present state.
    """
    state = stream_state(adapter)
    adapter._running.channels_last = False
    answer = _add_pieces(unexported := Pieces(adapter, state), adapter, example, std)
    pieces, origin = unexported.export()
    initial = torch.cat([example.new_zeros(_HEADER), *(tensor.flatten() for tensor in state.values())]).numpy()
    initial[0] = _mark(origin, initial)

    graph = Graph()
    has_begun = graph.op("Equal", graph.op("Gather", "state", 0), initial[0])
    (before,) = graph.when(has_begun, lambda _: ["state"], [graph.constant(initial)])
    sizes = [1] * _HEADER + [tensor.numel() for tensor in state.values()]
    mark, last_frame, *parts = graph.op("Split", before, sizes, outputs=len(sizes))
    for (path, tensor), part in zip(state.items(), parts, strict=True):
        graph.state[path] = _unpacked(graph, part, tensor)

    finite, any_finite, images = finite_images(graph, "images")
    is_novel, last_frame = graph.call(pieces["screen"], images, graph.op("Squeeze", last_frame))
    logits = with_nan_rows(graph, _step(graph, pieces, images), finite, any_finite, answer.ndim)
    header = mark, graph.op("Reshape", last_frame, [1])
    packed = (_packed(graph, graph.state[path], tensor) for path, tensor in state.items())
    after = graph.op("Concat", *header, *packed, axis=0)

    def unlearnt(branch: Graph) -> list[str]:
        noted = branch.op("Concat", *header, branch.op("Slice", before, [_HEADER], [len(initial)]), axis=0)
        return [branch.op("Where", any_finite, noted, "state")]

    learns = graph.op("And", graph.op("And", any_finite, is_novel), is_finite(graph, after, [0]))
    (next_state,) = graph.either(learns, lambda _: [after], unlearnt)
    graph.nodes += [helper.make_node("Identity", [logits], ["logits"])]
    graph.nodes += [helper.make_node("Identity", [next_state], ["next_state"])]

    def declared(**shapes: Sequence[int | str]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    inputs = declared(images=["batch", *example.shape[1:]], state=initial.shape)
    outputs = declared(logits=["batch", *answer.shape[1:]], next_state=initial.shape)
    whole = helper.make_graph(graph.nodes, "auto", inputs, outputs, list(graph.weights.values()))
    return helper.make_model(
        whole,
        opset_imports=origin.opset_import,
        ir_version=origin.ir_version,
        functions=origin.functions,
        producer_name="driftwise",
    )


def _mark(origin: onnx.ModelProto, initial: np.ndarray) -> int:
    """A number, exact in float32 and not 0, that tells this file's states from those of another."""
    checksum = zlib.crc32(initial.tobytes())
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


def _add_pieces(pieces: Pieces, adapter: Auto, x: Tensor, std: Sequence[float]) -> Tensor:
    """Returns an answer of the form that the last piece gives."""

    def watch(x: Tensor) -> Sequence[Tensor]:
        batch = Batch(*adapter.watch(x))
        return *batch[:-1], *batch.due.unbind()

    def retune() -> Sequence[Tensor]:
        adapter.retune(adapter.window.chance)
        return ()

    def plan(familiar: Tensor, learn: Tensor, audit: Tensor, any_foreign: Tensor) -> Sequence[Tensor]:
        """Which candidates need an output, each one's place among those outputs, and whose the learning pass gave."""
        simplest, candidates = adapter.simplest(), torch.arange(len(Candidate))
        followed = (simplest * (candidates == adapter.audit.choice)).sum()
        wanted = audit | (candidates == followed) | (any_foreign & (candidates == int(Candidate.FROZEN)))
        needed = wanted & (simplest == candidates)
        places = (needed.long().cumsum(0) - 1)[simplest]
        return needed, places, torch.where(learn & familiar.all(), simplest[-1], -1)

    def compare(weights: Tensor, familiar: Tensor, logits: Tensor, features: Tensor) -> Sequence[Tensor]:
        adapter.compare(weights, familiar, *(part[int(each)] for each in Candidate for part in (logits, features)))
        return ()

    def finish(*arguments: Tensor) -> Sequence[Tensor]:
        return (main_tensor(adapter.task.answer(adapter.finish(*arguments))),)

    number = x.new_zeros(())
    # This comes first, so that a model which cannot be traced is refused at once.
    output = pieces.add("frozen", adapter.frozen, x, batch_axes=[0])
    pieces.add("screen", partial(novel_frames, std=std), x, number, batch_axes=[0, None])
    coefficients, weights, foreign, familiar, kept, *due = pieces.add("watch", watch, x, batch_axes=[0])
    pieces.add("retune", retune, batch_axes=[])
    pieces.add("filter", lambda *given: [adapter.filtered(*given)], x, coefficients, batch_axes=[0, 0])
    pieces.add("learn", adapter.learn, x, weights, familiar, batch_axes=[0, 0, 0])
    pieces.add("plan", plan, familiar, *due, batch_axes=[0, None, None, None])
    pieces.add("corrected", adapter.corrected, x, number, batch_axes=[0, None])
    of_each = [torch.stack([part] * len(Candidate)) for part in output]
    pieces.add("compare", compare, weights, familiar, *of_each, batch_axes=[0, 0, 1, 1])
    pieces.add("where_foreign", adapter.where_foreign, foreign, *output, *output, batch_axes=[0] * 5)
    (answer,) = pieces.add("finish", finish, *output, weights, foreign, familiar, kept, batch_axes=[0] * 5 + [None])
    return answer


def _step(graph: Graph, pieces: Mapping[str, Piece], x: str) -> str:
    coefficients, weights, foreign, familiar, kept, learn, audit, any_foreign = graph.call(pieces["watch"], x)
    graph.when(learn, lambda branch: branch.call(pieces["retune"]))
    filters = graph.op("Or", graph.op("Or", learn, audit), graph.op("Cast", graph.state[CHOICE], to=TensorProto.BOOL))
    (filtered,) = graph.when(filters, lambda branch: branch.call(pieces["filter"], x, coefficients), [x])
    # The last two only fill the places of outputs that are not read.
    learnt = graph.when(learn, lambda branch: branch.call(pieces["learn"], filtered, weights, familiar), [kept, kept])
    needed, places, learnt_for = graph.call(pieces["plan"], familiar, learn, audit, any_foreign)

    def output(body: Graph, candidate: str) -> list[str]:
        # With constant statistics, a runtime can fuse each BatchNorm into its convolution.
        def frozen(branch: Graph) -> list[str]:
            images = branch.when(branch.op("Equal", candidate, int(Candidate.FILTER)), lambda _: [filtered], [x])
            return branch.call(pieces["frozen"], *images)

        def corrected(branch: Graph) -> list[str]:
            return branch.call(pieces["corrected"], filtered, branch.op("Cast", candidate, to=TensorProto.FLOAT))

        def run(branch: Graph) -> list[str]:
            return branch.either(branch.op("Greater", candidate, int(Candidate.FILTER)), corrected, frozen)

        return body.either(body.op("Equal", candidate, learnt_for), lambda _: learnt, run)

    outputs = graph.stacked(graph.op("Reshape", graph.op("NonZero", needed), [-1]), output)

    def taken(branch: Graph, index: str | int) -> list[str]:
        return [branch.op("Gather", part, index) for part in outputs]

    graph.when(audit, lambda branch: branch.call(pieces["compare"], weights, familiar, *taken(branch, places)))
    chosen = taken(graph, graph.op("Gather", places, graph.op("Cast", graph.state[CHOICE], to=TensorProto.INT64)))
    chosen = graph.when(
        any_foreign, lambda branch: branch.call(pieces["where_foreign"], foreign, *taken(branch, 0), *chosen), chosen
    )
    return graph.call(pieces["finish"], *chosen, weights, foreign, familiar, kept)[0]
