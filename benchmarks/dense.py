"""Segmenters (mIoU in %) and a detector (COCO's mAP in %) on streams of real images, at batch size 1.

    python benchmarks/dense.py FOLDER --streams espnet,unet,detr-dark --methods source,auto

FOLDER holds camvid/ (images/, masks/, annotations.json), espnet/cityscapes.safetensors, coco/ (images/,
annotations.json) and dawn_fog/ (Pascal VOC's layout). The U-Net is trained once, in a few minutes, into FOLDER/models.

    espnet        ESPNet from Cityscapes, without source data, on every third frame of CamVid's four drives in turn
    unet          a U-Net trained on the first drive's other frames, 50 of which are its source data, on the same frames
    detr-clean    facebook/detr-resnet-50, with 50 other COCO images as source data, on COCO images at their stored size
    detr-dark     the same at 0.15 of their brightness, with noise of σ 0.01
    detr-noise    the same with noise of σ 0.15
    detr-fog      every third of DAWN's photographs of fog
"""

import argparse
import contextlib
import io
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import espnet
import numpy as np
import torch
import unet
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

import driftwise
from driftwise.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD

DRIVES = ("0016E5", "0006R0", "0001TP", "Seq05VD")
CAMVID_CLASSES = 11
"""The masks' next number marks unlabelled pixels."""
SOURCE_IMAGES = 50
STREAMS = ("espnet", "unet", "detr-clean", "detr-dark", "detr-noise", "detr-fog")

Normalization = tuple[Sequence[float], Sequence[float]]


class Stream(NamedTuple):
    model: nn.Module
    source: Tensor | None
    """Images as the model takes them."""
    normalization: Normalization
    parts: dict[str, Callable[[], Iterator[tuple[Tensor, Any]]]]
    """In the stream's order. Each gives pairs of a batch of one, as the model takes it, and its truth."""
    keep: Callable[[Any, Any], Any]
    """From the model's output for one image and its truth to the little that `score` needs."""
    score: Callable[[list[Any]], float]
    """From what was kept of a part's images to its mIoU or mAP in %."""


def load(root: Path, name: str, limit: int | None = None) -> Stream:
    """`limit` keeps the first images of each part."""
    if name not in STREAMS:
        raise SystemExit(f"There is no stream '{name}'. Choose from: {', '.join(STREAMS)}.")
    return _detr_stream(root, name[5:], limit) if name.startswith("detr-") else _camvid_stream(root, name, limit)


def adapter_for(stream: Stream, method: str, **options: Any) -> driftwise.Adapter:
    return driftwise.adapt(stream.model, method, source=stream.source, normalization=stream.normalization, **options)


def evaluate(stream: Stream, predict: Callable[[Tensor], Any]) -> dict[str, float]:
    """The score of the model, or of an adapter of it, on each part in turn and without a reset."""
    with torch.no_grad():
        return {
            name: stream.score([stream.keep(predict(x), truth) for x, truth in part()])
            for name, part in stream.parts.items()
        }


def pixels(path: Path, size: tuple[int, int] | None = None) -> Tensor:
    image = Image.open(path).convert("RGB")
    image = image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous() / 255


def _normalized(images: Tensor, normalization: Normalization) -> Tensor:
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in normalization)
    return (images - mean) / std


def _drive(root: Path, drive: str) -> list[Path]:
    frames = json.loads((root / "camvid/annotations.json").read_text(encoding="utf-8"))["images"]
    return [root / "camvid" / frame["file_name"] for frame in frames if frame["sequence"] == drive]


def _mask(image: Path) -> Tensor:
    return torch.from_numpy(np.array(Image.open(image.parent.with_name("masks") / f"{image.stem}.png")))[None]


def _unet(root: Path) -> tuple[nn.Module, Tensor]:
    """The model and its source images. It saw none of the frames that the stream shows, only their neighbours."""

    def images(paths: list[Path]) -> Tensor:
        return torch.cat([_normalized(pixels(path), unet.NORMALIZATION) for path in paths])

    frames = [path for row, path in enumerate(_drive(root, DRIVES[0])) if row % 3]
    weights = root / "models/camvid-unet.safetensors"
    if not weights.exists():
        weights.parent.mkdir(exist_ok=True)
        trained = unet.train(images(frames), torch.cat([_mask(path) for path in frames]), CAMVID_CLASSES)
        save_file(trained.state_dict(), weights)
    model = unet.UNet(CAMVID_CLASSES)
    model.load_state_dict(load_file(weights))
    return model.eval(), images(frames[:: len(frames) // SOURCE_IMAGES][:SOURCE_IMAGES])


def _camvid_stream(root: Path, name: str, limit: int | None) -> Stream:
    published = name == "espnet"
    model, source = (espnet.load_espnet(root), None) if published else _unet(root)
    normalization = (espnet if published else unet).NORMALIZATION

    def frames(drive: str) -> Iterator[tuple[Tensor, Tensor]]:
        for path in _drive(root, drive)[::3][:limit]:
            yield _normalized(pixels(path).flip(1) if published else pixels(path), normalization), _mask(path).long()

    def confusion(logits: Tensor, mask: Tensor) -> Tensor:
        logits = F.interpolate(logits, mask.shape[1:], mode="bilinear")
        pairs = mask * CAMVID_CLASSES + (espnet.camvid_classes(logits) if published else logits.max(1).indices)
        return pairs[mask < CAMVID_CLASSES].bincount(minlength=CAMVID_CLASSES**2).view(CAMVID_CLASSES, -1)

    def miou(counts: list[Tensor]) -> float:
        total = sum(counts)
        right, true = total.diag(), total.sum(1)
        return 100 * float((right / (true + total.sum(0) - right))[true > 0].mean())

    return Stream(model, source, normalization, {drive: partial(frames, drive) for drive in DRIVES}, confusion, miou)


@cache
def _detr() -> nn.Module:
    from transformers import AutoModelForObjectDetection

    return AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()


def coco(root: Path, split: str) -> list[tuple[Path, list[dict]]]:
    file = json.loads((root / "coco/annotations.json").read_text(encoding="utf-8"))
    return [
        (root / "coco/images" / image["file_name"], [a for a in file["annotations"] if a["image_id"] == image["id"]])
        for image in file["images"]
        if image["split"] == split
    ]


def fog(root: Path, numbers: dict[str, int]) -> list[tuple[Path, list[dict]]]:
    """`numbers` are the category ids by name."""

    def annotation(element: ElementTree.Element) -> dict:
        left, top, right, bottom = (float(element.findtext(f"bndbox/{k}")) for k in ("xmin", "ymin", "xmax", "ymax"))
        box = [left, top, right - left, bottom - top]
        return {"category_id": numbers[element.findtext("name")], "bbox": box, "area": box[2] * box[3], "iscrowd": 0}

    return [
        (root / f"dawn_fog/JPEGImages/{path.stem}.jpg", [annotation(e) for e in ElementTree.parse(path).iter("object")])
        for path in sorted((root / "dawn_fog/Annotations").glob("*.xml"))[::3]
    ]


def _detr_stream(root: Path, kind: str, limit: int | None) -> Stream:
    normalization = (IMAGENET_MEAN, IMAGENET_STD)
    source = torch.cat([pixels(path, (320, 416)) for path, _ in coco(root, "source")[:SOURCE_IMAGES]])
    numbers = {name: number for number, name in _detr().config.id2label.items()}
    gain, noise = {"dark": (0.15, 0.01), "noise": (1, 0.15)}.get(kind, (1, 0))

    def images() -> Iterator[tuple[Tensor, Any]]:
        generator = torch.Generator().manual_seed(0)
        for path, annotations in (fog(root, numbers) if kind == "fog" else coco(root, "test"))[:limit]:
            x = pixels(path)
            x = (gain * x + noise * torch.randn(x.shape, generator=generator)).clamp(0, 1)
            yield _normalized(x, normalization), (x.shape[2:], annotations)

    def detections(output: Any, truth: Any) -> tuple[list[dict], list[dict]]:
        (height, width), annotations = truth
        scores, labels = output.logits[0].softmax(-1)[:, :-1].max(1)
        boxes = box_convert(output.pred_boxes[0], "cxcywh", "xywh") * torch.tensor([width, height] * 2)
        rows = zip(labels.tolist(), boxes.tolist(), scores.tolist(), strict=True)
        return [{"category_id": label, "bbox": box, "score": score} for label, box, score in rows], annotations

    return Stream(_detr(), _normalized(source, normalization), normalization, {kind: images}, detections, coco_map)


def coco_map(kept: list[tuple[list[dict], list[dict]]]) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    found, true = ([{**box, "image_id": n} for n, pair in enumerate(kept) for box in pair[side]] for side in (0, 1))
    truth = COCO()
    truth.dataset = {
        "images": [{"id": number} for number in range(len(kept))],
        "annotations": [{**box, "id": number} for number, box in enumerate(true, 1)],
        "categories": [{"id": number} for number in {box["category_id"] for box in true}],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        scoring = COCOeval(truth, truth.loadRes(found), "bbox")
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
    return 100 * float(scoring.stats[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", default=",".join(STREAMS))
    parser.add_argument("--methods", default="source,auto")
    parser.add_argument("--limit", type=int, help="only the first images of each part")
    options = parser.parse_args()
    # Some of ESPNet's weights are denormal numbers, which slow some processors down tenfold.
    torch.set_flush_denormal(True)
    for name in options.streams.split(","):
        stream = load(options.folder, name, options.limit)
        for method in options.methods.split(","):
            scores = evaluate(stream, adapter_for(stream, method))
            parts = "  ".join(f"{part} {score:.1f}" for part, score in scores.items())
            mean = f"  mean {np.mean(list(scores.values())):.1f}" if len(scores) > 1 else ""
            print(f"{name:11}{method:9}{parts}{mean}", flush=True)


if __name__ == "__main__":
    main()
