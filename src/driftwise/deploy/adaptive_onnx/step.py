"""`Auto.step` as an ONNX model. The pieces are the adapter's own; only the branching between them is written anew."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

from driftwise.core.state import Scope
from driftwise.deploy.adaptive_onnx.graph import Graph
from driftwise.deploy.adaptive_onnx.pieces import Piece, export_piece
from driftwise.methods import Auto
from driftwise.methods.auto.audit import Candidate
from driftwise.methods.auto.method import Batch
from driftwise.tasks.outputs import main_tensor

_NOT_OF_THE_STEP = ("random.", "intake.", "monitor.", "guard.")
_CHOICE, _CHANCE = "audit.choice", "window.chance"


class _Pieces(NamedTuple):
    watch: Piece
    retune: Piece
    filter: Piece
    learn: Piece
    corrected: Piece
    compare: Piece
    finish: Piece


def step_model(adapter: Auto, example: Tensor) -> onnx.ModelProto:
    """A model for images of the size of `example`, which has three or more. Zeros stand for the adapter's present state."""
    found = adapter._layout.find(Scope.STREAM).values()
    state = {path: t.detach() for path, t in found if t.numel() and not path.startswith(_NOT_OF_THE_STEP)}
    adapter._running.channels_last = False
    pieces, answer = _export_pieces(adapter, example, state)
    initial = torch.cat([example.new_ones(1), *(tensor.flatten() for tensor in state.values())]).numpy()

    graph = Graph()
    # The first number says whether the stream has begun.
    begun = graph.op("Cast", graph.op("Gather", "state", 0), to=TensorProto.BOOL)
    sizes = [1, *(tensor.numel() for tensor in state.values())]
    mark, *parts = graph.op("Split", graph.op("Where", begun, "state", initial), sizes, outputs=len(sizes))
    for (path, tensor), part in zip(state.items(), parts, strict=True):
        graph.state[path] = graph.op("Reshape", part, np.array(tensor.shape, np.int64))

    finite, any_finite, images = _finite_images(graph, example.ndim)
    logits = _step(graph, pieces, images)
    after = graph.op("Concat", mark, *(graph.op("Reshape", graph.state[path], [-1]) for path in state), axis=0)
    results = {"logits": _with_nan_rows(graph, logits, finite, answer.ndim)}
    results["next_state"] = graph.op("Where", any_finite, after, "state")
    graph.nodes += [helper.make_node("Identity", [value], [name]) for name, value in results.items()]

    def declared(**shapes: Sequence[int | str]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    inputs = declared(images=["batch", *example.shape[1:]], state=initial.shape)
    outputs = declared(logits=["batch", *answer.shape[1:]], next_state=initial.shape)
    whole = helper.make_graph(graph.nodes, "auto", inputs, outputs, list(graph.weights.values()))
    like = pieces.watch.model
    return helper.make_model(
        whole, opset_imports=like.opset_import, ir_version=like.ir_version, producer_name="driftwise"
    )


def _export_pieces(adapter: Auto, x: Tensor, state: dict[str, Tensor]) -> tuple[_Pieces, Tensor]:
    """The pieces, and an answer of the form that the last one gives."""

    def watch(x: Tensor) -> Sequence[Tensor]:
        batch = Batch(*adapter.watch(x))
        return *batch[:-1], *batch.due.unbind(), batch.familiar.all()

    def retune(chance: Tensor) -> Sequence[Tensor]:
        return (adapter.retune(chance),)

    def apply_filter(x: Tensor, coefficients: Tensor) -> Sequence[Tensor]:
        return (adapter.filtered(x, coefficients),)

    def compare(weights: Tensor, familiar: Tensor, logits: Tensor, features: Tensor) -> Sequence[Tensor]:
        adapter.compare(weights, familiar, *(part[int(each)] for each in Candidate for part in (logits, features)))
        return ()

    def finish(weights: Tensor, foreign: Tensor, familiar: Tensor, kept: Tensor, *outputs: Tensor) -> Sequence[Tensor]:
        logits = adapter.finish(*adapter.where_foreign(foreign, *outputs), weights, foreign, familiar, kept)
        return (main_tensor(adapter.task.answer(logits)),)

    watching, (coefficients, weights, foreign, familiar, kept, *_) = export_piece(adapter, watch, [x], [0], state)
    retuning, _ = export_piece(adapter, retune, [state[_CHANCE]], [None], state)
    filtering, (filtered,) = export_piece(adapter, apply_filter, [x, coefficients], [0, 0], state)
    learning, _ = export_piece(adapter, adapter.learn, [filtered, weights, familiar], [0, 0, 0], state)
    correcting, output = export_piece(adapter, adapter.corrected, [filtered, state[_CHOICE]], [0, None], state)
    of_each = [torch.stack([part] * len(Candidate)) for part in output]
    comparing, _ = export_piece(adapter, compare, [weights, familiar, *of_each], [0, 0, 1, 1], state)
    last = [weights, foreign, familiar, kept, *output, *output]
    finishing, (answer,) = export_piece(adapter, finish, last, [0, 0, 0, None, 0, 0, 0, 0], state)
    return _Pieces(watching, retuning, filtering, learning, correcting, comparing, finishing), answer


def _step(graph: Graph, pieces: _Pieces, x: str) -> str:
    coefficients, weights, foreign, familiar, kept, learn, audit, any_foreign, all_familiar = graph.call(
        pieces.watch, x
    )
    graph.when(learn, lambda branch: branch.call(pieces.retune, branch.state[_CHANCE]), [graph.state[_CHANCE]])
    (filtered,) = graph.call(pieces.filter, x, coefficients)
    zero, nothing = graph.constant(np.zeros((), np.float32)), [x, x]

    def output(branch: Graph, candidate: str) -> list[str]:
        images = branch.when(branch.op("Greater", candidate, zero), lambda _: [filtered], [x])
        return branch.call(pieces.corrected, *images, candidate)

    def compare(branch: Graph) -> list[str]:
        outputs = branch.stacked(len(Candidate), lambda body, n: output(body, body.op("Cast", n, to=TensorProto.FLOAT)))
        return branch.call(pieces.compare, weights, familiar, *outputs)

    learnt = graph.when(learn, lambda branch: branch.call(pieces.learn, filtered, weights, familiar), nothing)
    graph.when(audit, compare)
    choice = graph.state[_CHOICE]
    follows_all = graph.op("Equal", choice, np.float32(Candidate.ALL_LAYERS))
    answered = graph.op("And", graph.op("And", learn, all_familiar), follows_all)
    chosen = graph.when(graph.op("Not", answered), lambda branch: output(branch, choice), learnt)
    frozen = graph.when(any_foreign, lambda branch: branch.call(pieces.corrected, x, zero), chosen)
    (logits,) = graph.call(pieces.finish, weights, foreign, familiar, kept, *frozen, *chosen)
    return logits


def _finite_images(graph: Graph, dimensions: int) -> tuple[str, str, str]:
    """Whether each image is finite, whether any is, and those that are. If none is, one image of zeros."""
    # Times zero, an infinite value is NaN too.
    sums = graph.op("ReduceSum", graph.op("Mul", "images", np.float32(0)), list(range(1, dimensions)), keepdims=0)
    finite = graph.op("Not", graph.op("IsNaN", sums))
    any_finite = graph.op("ReduceMax", graph.op("Cast", finite, to=TensorProto.INT32), keepdims=0)
    any_finite = graph.op("Cast", any_finite, to=TensorProto.BOOL)
    zeros = graph.op("ConstantOfShape", graph.op("Concat", [1], graph.op("Shape", "images", start=1), axis=0))
    rows = graph.op("Reshape", graph.op("NonZero", finite), [-1])
    (images,) = graph.when(any_finite, lambda branch: [branch.op("Gather", "images", rows)], [zeros])
    return finite, any_finite, images


def _with_nan_rows(graph: Graph, logits: str, finite: str, dimensions: int) -> str:
    """The logits of the finite images, back in their rows."""
    rows = graph.op("CumSum", graph.op("Cast", finite, to=TensorProto.INT64), 0)
    spread = graph.op("Gather", logits, graph.op("Sub", rows, 1))
    return str(graph.op("Where", graph.op("Unsqueeze", finite, list(range(1, dimensions))), spread, np.float32("nan")))
