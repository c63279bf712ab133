"""`auto` around the ResNet-20 as an ONNX file, and around its int8 build: accuracy in %, in batches of 10.

    python benchmarks/closed_classifier.py FOLDER

FOLDER is as for gauntlet.py.
"""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from gauntlet import accuracies, answers
from gauntlet_models import NORMALIZATION, normalized
from gauntlet_streams import STREAMS

import driftwise
from driftwise.core.model.onnx_file import OnnxModel, onnx_runtime
from driftwise.deploy.export import export_model
from driftwise.models import load_model


def quantize(plain: Path, path: Path, images: torch.Tensor) -> None:
    onnx_runtime()
    from onnxruntime.quantization import QuantType, quantize_static

    batches = ({"images": batch.numpy()} for batch in images.split(50))
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    # Without VNNI, a processor's sums of full-range products overflow.
    quantize_static(plain, path, reader, per_channel=True, reduce_range=True, activation_type=QuantType.QUInt8)


def main(root: Path, folder: Path) -> None:
    streams = {name: STREAMS[name](root, 0) for name in ("corrupted_shuffled", "clean_shuffled")}
    pixels, labels = streams["clean_shuffled"].source
    files = folder / "float32.onnx", folder / "int8.onnx"
    export_model(load_model("builtin:resnet20", root / "cifar10/resnet20.safetensors"), None, files[0])
    quantize(*files, normalized(pixels[:500]))
    for file in files:
        adapter = driftwise.adapt(file, source=(normalized(pixels), labels), normalization=NORMALIZATION)
        for name, stream in streams.items():
            adapter.reset()
            frozen, adapted = (
                accuracies(stream, answers(stream, each, 10))["all"] for each in (OnnxModel(file), adapter)
            )
            print(f"{file.stem:10}{name:20} frozen {frozen:.2f}, auto {adapted:.2f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
