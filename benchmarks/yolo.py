"""YOLOv5n from its ONNX file, one letterboxed frame at a time: COCO's mAP in %, and the time over the bare model's.

    python benchmarks/yolo.py FOLDER

FOLDER holds yolo/yolov5n.onnx, and coco/ and dawn_fog/ as for dense.py. The source data is COCO's `source` images, and
each stream starts afresh. The adapter and ONNX Runtime run on one thread, in turns, and are timed by their CPU time.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path

import dense
import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

import driftwise
from driftwise.core.model.onnx_file import OnnxModel
from driftwise.data import Preprocessing
from driftwise.tasks.placement import Placement

# The gain, the offset and the noise's standard deviation.
FAULTS = {"clean": (1, 0, 0), "dark": (0.15, 0, 0.01), "noise": (1, 0, 0.1), "haze": (0.25, 0.6, 0), "fog": (1, 0, 0)}
LETTERBOX = Preprocessing(size=640, mode="letterbox", antialias=False)
SETTLED_FRAMES = 40


def frames(root: Path, kind: str, numbers: dict[str, int]) -> Iterator[tuple[Tensor, Placement, list[dict]]]:
    generator, (gain, offset, noise) = torch.Generator().manual_seed(0), FAULTS[kind]
    for path, annotations in dense.fog(root, numbers) if kind == "fog" else dense.coco(root, "test"):
        x = dense.pixels(path)[0]
        x = (gain * x + offset + noise * torch.randn(x.shape, generator=generator)).clamp(0, 1)
        yield LETTERBOX(x)[None], LETTERBOX.placement(x), annotations


def category_ids(root: Path) -> list[int]:
    return sorted(each["id"] for each in json.loads((root / "coco/annotations.json").read_bytes())["categories"])


def detections(task, output: Tensor, placement: Placement, ids: list[int]) -> list[dict]:
    boxes, labels, scores = task.located(output, placement)
    rows = zip(labels.tolist(), box_convert(boxes, "xyxy", "xywh").tolist(), scores.tolist(), strict=True)
    return [{"category_id": ids[label], "bbox": box, "score": score} for label, box, score in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", default=",".join(FAULTS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    root, model = options.folder, OnnxModel(options.folder / "yolo/yolov5n.onnx")
    source = [LETTERBOX(dense.pixels(path)[0]) for path, _ in dense.coco(root, "source")]
    adapter = driftwise.adapt(model, source=torch.stack(source), monitor=True)
    session, ids, every = model.file.session(torch.device("cpu")), category_ids(root), []
    print(f"{'':8}frozen    auto    time settled")
    for kind in options.streams.split(","):
        adapter.reset()
        kept, seconds = ([], []), []
        for x, placement, annotations in frames(root, kind, dict(zip(model.names, ids, strict=True))):
            began = time.thread_time()
            frozen = torch.from_numpy(session.run(None, {model.input_name: x.numpy()})[0])
            between = time.thread_time()
            adapted = adapter(x)
            seconds.append((between - began, time.thread_time() - between))
            for own, output in zip(kept, (frozen, adapted), strict=True):
                own.append((detections(adapter.task, output, placement, ids), annotations))
        every.append([np.sum(part, 0) for part in (seconds, seconds[-SETTLED_FRAMES:])])
        maps = "".join(f"{dense.coco_map(own):8.1f}" for own in kept)
        print(f"{kind:6}{maps}" + "".join(f"{ours / bare:8.2f}" for bare, ours in every[-1]), flush=True)
    print(f"{'all':22}" + "".join(f"{ours / bare:8.2f}" for bare, ours in np.sum(every, 0)))


if __name__ == "__main__":
    main()
