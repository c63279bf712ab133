"""The adaptive ONNX file of the ResNet-20: its time over the frozen file's, and its accuracy beside torch's.

    python benchmarks/adaptive_onnx.py FOLDER

FOLDER holds cifar10/, as for gauntlet.py. The stream is corrupted_shuffled, whose first domain is gaussian_noise. Both
files run on one thread, in turns, and are timed by the CPU time that they take.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from gauntlet_models import NORMALIZATION, normalized
from gauntlet_streams import STREAMS

import driftwise
from driftwise.deploy.adaptive_onnx.export import export_adaptive
from driftwise.deploy.export import export_model, onnx_runtime
from driftwise.models import load_model

# The frozen file does the same work on every batch, so it need not see them all.
FROZEN_EVERY = 5
SETTLED_AFTER = 1000


def sessions(model, adapter):
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        frozen, adaptive = Path(folder, "frozen.onnx"), Path(folder, "adaptive.onnx")
        export_model(model, None, frozen)
        began = time.process_time()
        export_adaptive(model, adapter, adaptive)
        sizes = " and ".join(f"{path.stat().st_size / 1e6:.1f} MB" for path in (frozen, adaptive))
        print(f"The files take {sizes}. The adaptive export took {time.process_time() - began:.0f} CPU seconds.")
        return [runtime.InferenceSession(path, options) for path in (frozen, adaptive)]


def timed(session, **inputs):
    began = time.thread_time()
    outputs = session.run(None, inputs)
    return outputs, time.thread_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch-size", type=int, default=10)
    parser.add_argument("--domains", type=int, default=15)
    options = parser.parse_args()
    warnings.simplefilter("ignore", driftwise.DriftwiseWarning)
    stream = STREAMS["corrupted_shuffled"](options.folder, 0)
    model = load_model("builtin:resnet20", options.folder / "cifar10/resnet20.safetensors")
    source = normalized(stream.source.pixels), stream.source.labels
    adapter = driftwise.adapt(model.module, source=source, normalization=NORMALIZATION)
    frozen, adaptive = sessions(model, adapter)
    state, rows = np.zeros(adaptive.get_inputs()[1].shape, np.float32), []

    def report(name, steps):
        size, in_file, in_torch, seconds, frozen_seconds, settled = np.array(steps).T
        ratios = (seconds[part].mean() / np.nanmean(frozen_seconds[part]) for part in (slice(None), settled > 0))
        accuracies = (100 * right.sum() / size.sum() for right in (in_file, in_torch))
        figures = "".join(f"{each:9.2f}" for each in (*accuracies, *ratios, 1000 * np.nanmean(frozen_seconds)))
        print(f"{name:20}{figures}", flush=True)

    print(f"{'':20}   file %  torch %     time  settled  frozen ms")
    for part in stream.parts[: options.domains]:
        batches = list(zip(*(each.split(options.batch_size) for each in part.images), strict=True))
        in_torch = [int((adapter(normalized(pixels)).argmax(1) == labels).sum()) for pixels, labels in batches]
        for number, (pixels, labels) in enumerate(batches):
            images = normalized(pixels).numpy()
            frozen_seconds = np.nan if number % FROZEN_EVERY else timed(frozen, images=images)[1]
            (logits, state), seconds = timed(adaptive, images=images, state=state)
            right, settled = (logits.argmax(1) == labels.numpy()).sum(), number * options.batch_size >= SETTLED_AFTER
            rows.append((len(labels), right, in_torch[number], seconds, frozen_seconds, settled))
        report(part.name, rows[-len(batches) :])
    report("all", rows)


if __name__ == "__main__":
    main()
