"""The graph of the user's ONNX file, as a piece that the adaptive file can hold."""

import onnx
import onnx_ir
from onnx import inliner, version_converter

from driftwise.core.model.onnx_file import OnnxModel
from driftwise.deploy.adaptive_onnx.pieces import LEAST_OPSET, Piece


class OwnGraph:
    def __init__(self, module: OnnxModel) -> None:
        # ONNX Runtime takes nodes in any order, and the converter does not.
        sortable = onnx_ir.from_proto(inliner.inline_local_functions(onnx.load_from_string(module.file.content)))
        sortable.graph.sort()
        model = onnx_ir.to_proto(sortable)
        graph, count = model.graph, len(module.file.outputs)
        self.input = next(each for each in graph.input if each.name == module.input_name)
        self.outputs = list(graph.output[:count])
        self.metadata = module.file.metadata
        self.opset = max(LEAST_OPSET, sortable.opset_imports[""])
        self.other_opsets = [each for each in model.opset_import if each.domain not in ("", "ai.onnx")]
        graph = version_converter.convert_version(model, self.opset).graph
        results = [each.name for each in graph.output]
        self.piece = Piece(list(graph.node), list(graph.initializer), [module.input_name], {}, results, {})
