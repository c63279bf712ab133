"""Pictures of coloured rectangles with their masks and boxes, and a segmenter and a detector that go by colour."""

import json

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.ops import masks_to_boxes

NAMES = ("background", "red", "green", "blue")
SIZES = ((24, 32), (30, 20), (28, 28))


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm2d(3), nn.Conv2d(3, 4, 1, bias=False)
        self.norm.running_mean.fill_(0.3)
        self.norm.running_var.fill_(0.1)
        self.head.weight.data = torch.cat([torch.full((1, 3), -0.3), torch.eye(3)])[..., None, None]

    def forward(self, x):
        return self.head(self.norm(x))


class Detector(Segmenter):
    def forward(self, x):
        found = []
        for logits in super().forward(x):
            labels = logits.argmax(0).unique()
            labels = labels[labels > 0]
            regions = logits.argmax(0) == labels[:, None, None]
            scores = logits.softmax(0)[labels].amax((1, 2))
            found.append(
                {"boxes": masks_to_boxes(regions) + torch.tensor([0, 0, 1, 1]), "labels": labels, "scores": scores}
            )
        return found


def scene(number, gain=1.0):
    """The image, its mask, and its boxes as (label, left, top, right, bottom). Scene 3 is empty."""
    random, (height, width) = np.random.default_rng(number), SIZES[number % 3]
    mask, boxes = np.zeros((height, width), np.uint8), []
    for label in () if number == 3 else (1, 2, 3):
        left, top = int(random.integers(width - 12)), (label - 1) * 8
        boxes.append((label, left, top, left + int(random.integers(6, 12)), top + 6))
        mask[top : top + 6, left : boxes[-1][3]] = label
    colours = np.eye(4)[mask][..., 1:] * 200 + random.integers(0, 40, (height, width, 3))
    return Image.fromarray((gain * colours).astype(np.uint8)), mask, boxes


def write_scenes(folder, count=4):
    """images/ and masks/ with the domains day and night, and the boxes as coco.json and in Annotations/."""
    coco = {"images": [], "annotations": [], "categories": [{"id": 10 * n, "name": NAMES[n]} for n in (3, 1, 2)]}
    for domain, gain in (("day", 1.0), ("night", 0.35)):
        for kind in ("images", "masks", "Annotations"):
            (folder / kind / domain).mkdir(parents=True)
        for number in range(count):
            image, mask, boxes = scene(number, gain)
            image.save(folder / "images" / (name := f"{domain}/{number}.png"))
            Image.fromarray(mask).save(folder / "masks" / name)
            (folder / "Annotations" / domain / f"{number}.xml").write_text(voc(image.size, boxes))
            size = {"width": image.width, "height": image.height}
            coco["images"].append({"id": name, "file_name": f"images/{name}", "domain": domain, **size})
            for label, left, top, right, bottom in boxes:
                shape = {"bbox": [left, top, right - left, bottom - top]}
                shape["segmentation"] = [[left, top, right, top, right, bottom, left, bottom]]
                coco["annotations"].append({"image_id": name, "category_id": 10 * label, **shape})
    (folder / "coco.json").write_text(json.dumps(coco))
    return folder


def voc(size, boxes):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = [f"<object><name>{NAMES[n]}</name><bndbox>{corners.format(*box)}</bndbox></object>" for n, *box in boxes]
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{''.join(objects)}</annotation>"


def flags(kind):
    return ["--model", f"{__file__}:{kind}", "--std", "1", "--classes", ",".join(NAMES)]
