"""ESPNet (Mehta et al., 2018), trained on Cityscapes, on the drives of CamVid: mIoU in %, at batch size 1.

    python benchmarks/espnet.py DATA --methods source,norm

DATA holds espnet/cityscapes.safetensors, and camvid/ with images/, masks/ and annotations.json.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

import driftwise

DRIVES = ("0016E5", "0006R0", "0001TP", "Seq05VD")
CAMVID_CLASSES = 11
"""The masks' next number marks unlabelled pixels."""
AS_CAMVID = torch.tensor([3, 4, 1, 1, 7, 2, 6, 6, 5, 5, 0, 9, 10, 8, 8, 8, 8, 10, 10])
_MEAN_BGR = torch.tensor([72.392, 82.909, 73.158]).view(3, 1, 1)
_STD_BGR = torch.tensor([45.319, 46.153, 44.915]).view(3, 1, 1)


def _named(**layers: nn.Module) -> nn.Sequential:
    """The layers in turn, under the names that the weights have."""
    sequence = nn.Sequential()
    for name, layer in layers.items():
        sequence.add_module(name, layer)
    return sequence


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    return _named(conv=nn.Conv2d(inputs, outputs, size, stride, size // 2 * dilation, dilation, bias=False))


def _activation(width: int) -> nn.Sequential:
    return _named(bn=nn.BatchNorm2d(width, eps=1e-3), act=nn.PReLU(width))


def _doubling(width: int) -> nn.Module:
    return nn.ConvTranspose2d(width, width, 2, 2, bias=False)


class Pyramid(nn.Module):
    """Five dilated convolutions side by side. `kind` is "down" (stride 2), "residual" or "plain"."""

    def __init__(self, inputs: int, outputs: int, kind: str) -> None:
        super().__init__()
        self.kind, narrow = kind, outputs // 5
        self.c1 = _conv(inputs, narrow, 3, 2) if kind == "down" else _conv(inputs, narrow, 1)
        self.d1 = _conv(narrow, outputs - 4 * narrow, 3)
        self.d2, self.d4, self.d8, self.d16 = (_conv(narrow, narrow, 3, dilation=step) for step in (2, 4, 8, 16))
        activation = _activation(outputs)
        self.bn, self.act = activation if kind == "down" else (activation, nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.c1(x)
        sums = accumulate(branch(reduced) for branch in (self.d2, self.d4, self.d8, self.d16))
        joined = torch.cat([self.d1(reduced), *sums], 1)
        return self.act(self.bn(x + joined if self.kind == "residual" else joined))


class Encoder(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.level1, self.b1 = _named(**_conv(3, 16, 3, 2)._modules, **_activation(16)._modules), _activation(19)
        self.level2_0 = Pyramid(19, 64, "down")
        self.level2, self.b2 = nn.Sequential(*(Pyramid(64, 64, "residual") for _ in range(2))), _activation(131)
        self.level3_0 = Pyramid(131, 128, "down")
        self.level3, self.b3 = nn.Sequential(*(Pyramid(128, 128, "residual") for _ in range(8))), _activation(256)
        self.classifier = _conv(256, classes, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features at strides 2 and 4, and class scores at stride 8."""
        half, pooled = self.level1(x), F.avg_pool2d(x, 3, 2, 1)
        first = self.level2_0(self.b1(torch.cat([half, pooled], 1)))
        quarter = self.b2(torch.cat([self.level2(first), first, F.avg_pool2d(pooled, 3, 2, 1)], 1))
        first = self.level3_0(quarter)
        return half, quarter, self.classifier(self.b3(torch.cat([first, self.level3(first)], 1)))


class ESPNet(nn.Module):
    """Takes what `preprocess` gives, with sides that are multiples of 8."""

    def __init__(self, classes: int = 20) -> None:
        super().__init__()
        self.encoder, self.level3_C = Encoder(classes), _conv(131, classes, 1)
        self.br, self.up_l3 = nn.BatchNorm2d(classes, eps=1e-3), nn.Sequential(_doubling(classes))
        self.combine_l2_l3 = nn.Sequential(_activation(2 * classes), Pyramid(2 * classes, classes, "plain"))
        self.up_l2 = nn.Sequential(_doubling(classes), _activation(classes))
        self.conv = _named(**_conv(16 + classes, classes, 3)._modules, **_activation(classes)._modules)
        self.classifier = _doubling(classes)

    def forward(self, x: Tensor) -> Tensor:
        half, quarter, coarse = self.encoder(x)
        joined = self.combine_l2_l3(torch.cat([self.level3_C(quarter), self.up_l3(self.br(coarse))], 1))
        return self.classifier(self.conv(torch.cat([self.up_l2(joined), half], 1)))


def load_espnet(data: Path) -> ESPNet:
    model = ESPNet()
    model.load_state_dict(load_file(data / "espnet" / "cityscapes.safetensors"))
    return model.eval()


def preprocess(images: Tensor) -> Tensor:
    """ESPNet's input for RGB images in [0,1]."""
    return (images.flip(1) * 255 - _MEAN_BGR) / _STD_BGR / 255


def camvid_classes(logits: Tensor) -> Tensor:
    return AS_CAMVID[logits[:, : len(AS_CAMVID)].max(1).indices]


def camvid_stream(data: Path, drives: Sequence[str] = DRIVES, every: int = 3) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each drive's frames in time order: the drive, an RGB batch of one in [0,1], and its mask (1, H, W)."""
    folder = data / "camvid"
    frames = json.loads((folder / "annotations.json").read_text(encoding="utf-8"))["images"]
    for drive in drives:
        for path in [folder / frame["file_name"] for frame in frames if frame["sequence"] == drive][::every]:
            image, mask = (np.array(Image.open(each)) for each in (path, folder / "masks" / f"{path.stem}.png"))
            pixels = torch.from_numpy(image).permute(2, 0, 1)[None].contiguous()
            yield drive, pixels / 255, torch.from_numpy(mask)[None].long()


@torch.no_grad()
def miou_by_drive(
    segment: Callable[[Tensor], Tensor], stream: Iterator[tuple[str, Tensor, Tensor]]
) -> dict[str, float]:
    """`segment` gives CamVid's class for each pixel. The mean is over the classes that a drive's masks have."""
    counts: dict[str, Tensor] = {}
    for drive, image, mask in stream:
        pairs = (mask * CAMVID_CLASSES + segment(image))[mask < CAMVID_CLASSES]
        counts[drive] = counts.get(drive, 0) + pairs.bincount(minlength=CAMVID_CLASSES**2).view(CAMVID_CLASSES, -1)
    scores = {}
    for drive, confusion in counts.items():
        right, true = confusion.diag(), confusion.sum(1)
        scores[drive] = 100 * float((right / (true + confusion.sum(0) - right))[true > 0].mean())
    return scores


def score(model: Callable[[Tensor], Tensor], data: Path, drives: Sequence[str] = DRIVES) -> dict[str, float]:
    """The mIoU of ESPNet, or of an adapter of it, on each drive in turn and without a reset."""
    return miou_by_drive(lambda image: camvid_classes(model(preprocess(image))), camvid_stream(data, drives))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--methods", default="source,auto")
    parser.add_argument("--drives", default=",".join(DRIVES))
    options = parser.parse_args()
    for method in options.methods.split(","):
        found = score(driftwise.adapt(load_espnet(options.data), method), options.data, options.drives.split(","))
        by_drive = "  ".join(f"{drive} {value:.1f}" for drive, value in found.items())
        print(f"{method:10} {by_drive}  mean {sum(found.values()) / len(found):.1f}", flush=True)
