"""A small U-Net that is trained here on one drive of CamVid, as a second segmenter for the streams of `dense.py`."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NORMALIZATION = ((0.4, 0.4, 0.4), (0.3, 0.3, 0.3))
_WIDTHS = (16, 24, 48, 64, 96)
_STEPS, _BATCH, _CROP = 900, 8, 192


def _unit(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    """Gives logits at a quarter of the image's size."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.stem = _unit(3, _WIDTHS[0], 2)
        self.down = nn.ModuleList(nn.Sequential(_unit(a, b, 2), _unit(b, b)) for a, b in pairwise(_WIDTHS))
        self.up = nn.ModuleList(_unit(a + b, b) for a, b in pairwise(_WIDTHS[:0:-1]))
        self.head = nn.Conv2d(_WIDTHS[1], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.stem(x)]
        for level in self.down:
            skips.append(level(skips[-1]))
        x = skips.pop()
        for level in self.up:
            skip = skips.pop()
            x = level(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)


def train(images: Tensor, masks: Tensor, classes: int) -> UNet:
    """On mirrored crops of normalised images, without changes of colour. Mask values from `classes` up are ignored."""
    torch.manual_seed(0)
    model = UNet(classes).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=_STEPS, pct_start=0.1)
    shares = masks.flatten().bincount(minlength=classes)[:classes] / masks.numel()
    weight = 1 / (1.1 + shares).log()

    def crop() -> tuple[Tensor, Tensor]:
        row, top, left = (int(torch.randint(n, ())) for n in (len(masks), *(side - _CROP for side in masks.shape[1:])))
        pair = [each[row, ..., top : top + _CROP, left : left + _CROP] for each in (images, masks)]
        return tuple(each.flip(-1) for each in pair) if torch.rand(()) < 0.5 else tuple(pair)

    for _ in range(_STEPS):
        x, y = map(torch.stack, zip(*(crop() for _ in range(_BATCH)), strict=True))
        logits = model(x.contiguous(memory_format=torch.channels_last))
        loss = F.cross_entropy(logits, y[:, 2::4, 2::4].long().clamp(max=classes), weight, ignore_index=classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.to(memory_format=torch.contiguous_format).eval()
