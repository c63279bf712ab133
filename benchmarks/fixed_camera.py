"""YOLOv5n on a fixed camera with a clock, by day, at night and in haze: F1 in %.

    python benchmarks/fixed_camera.py FOLDER [--h264 1000] [--own-reference]

FOLDER holds yolo/yolov5n.onnx and fixed_camera/path.mp4. The first 60 frames are the reference, and frames 65 to 264
the stream, in which a fault comes on over 50 frames. The truth is model-labelled: the people and vehicles that the
frozen model scores above 0.4 in the clean frame. A box is right at that score and an IoU of 0.5.
"""

import argparse
import io
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import torch
from torch import Tensor
from torchvision.ops import box_iou
from yolo import LETTERBOX

import driftwise
from driftwise.core.model.onnx_file import OnnxModel

# The gain, the offset and the noise's standard deviation.
FAULTS = {"day": (1, 0, 0), "night": (0.08, 0.02, 0.02), "haze": (0.08, 0.7, 0.003)}
REFERENCE, START, ONSET = 60, 65, 50
MOVING = torch.tensor([0, 1, 2, 3, 5, 7])


def decoded(file) -> Iterator[Tensor]:
    with av.open(file) as video:
        for frame in video.decode(video=0):
            yield torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)


def filmed(clean: list[Tensor], fault: str) -> Iterator[Tensor]:
    draws, (gain, offset, noise) = torch.Generator().manual_seed(0), FAULTS[fault]
    for number, pixels in enumerate(clean):
        x, share = pixels / 255, min(max((number - START) / ONSET, 0), 1)
        x = x.lerp(gain * x + offset + noise * torch.randn(x.shape, generator=draws), share)
        x[:, 8:24, 8:200] = (torch.rand(4, 48, generator=draws) > 0.5).float().kron(torch.ones(4, 4))
        yield (255 * x).clamp(0, 255).round().byte()


def through_h264(frames: Iterable[Tensor], kilobits: int) -> Iterator[Tensor]:
    with av.open(file := io.BytesIO(), "w", "mp4") as video:
        stream = video.add_stream("libx264", 10, {"preset": "veryfast", "g": "20", "bf": "0"})
        stream.width, stream.height, stream.bit_rate = 640, 480, 1000 * kilobits
        for pixels in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.permute(1, 2, 0).contiguous().numpy())))
        video.mux(stream.encode())
    return decoded(io.BytesIO(file.getvalue()))


def f1(found: list, truth: list) -> float:
    hits = 0
    for (boxes, labels), (true_boxes, true_labels) in zip(found, truth, strict=True):
        overlaps = box_iou(boxes, true_boxes) * (labels[:, None] == true_labels)
        for row in overlaps if len(true_boxes) else ():
            if row.max() >= 0.5:
                overlaps[:, row.argmax()], hits = 0, hits + 1
    return 200 * hits / sum(len(boxes) for boxes, _ in found + truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", default=",".join(FAULTS))
    parser.add_argument("--h264", type=int, help="kbit/s, at 10 frames a second")
    parser.add_argument("--own-reference", action="store_true", help="reference_frames=, in place of source=")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model, clean = OnnxModel(options.folder / "yolo/yolov5n.onnx"), [*decoded(options.folder / "fixed_camera/path.mp4")]
    frozen, placement = driftwise.adapt(model, "source"), LETTERBOX.placement(clean[0])

    def seen(predict, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = predict(LETTERBOX(pixels / 255)[None])
        boxes, labels, scores = predict.task.located(output, placement)
        kept = (scores > 0.4) & torch.isin(labels, MOVING)
        return boxes[kept], labels[kept]

    truth = [seen(frozen, pixels) for pixels in list(filmed(clean, "day"))[START:]]
    print(f"{'':8}frozen    auto    time")
    for fault in options.streams.split(","):
        frames = list(through_h264(filmed(clean, fault), options.h264) if options.h264 else filmed(clean, fault))
        good = torch.stack([LETTERBOX(pixels / 255) for pixels in frames[:REFERENCE]])
        reference = {"reference_frames": REFERENCE} if options.own_reference else {"source": good}
        adapter = driftwise.adapt(model, monitor=True, **reference)
        for x in good if options.own_reference else ():
            adapter(x[None])
        found, seconds = ([], []), [0.0, 0.0]
        for pixels in frames[START:]:
            for side, predict in enumerate((frozen, adapter)):
                began = time.thread_time()
                found[side].append(seen(predict, pixels))
                seconds[side] += time.thread_time() - began
        print(
            f"{fault:6}{f1(found[0], truth):8.1f}{f1(found[1], truth):8.1f}{seconds[1] / seconds[0]:8.2f}", flush=True
        )


if __name__ == "__main__":
    main()
