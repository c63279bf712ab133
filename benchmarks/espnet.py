"""ESPNet (Mehta et al., 2018), trained on Cityscapes, for the streams of `dense.py`."""

from itertools import accumulate
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

AS_CAMVID = torch.tensor([3, 4, 1, 1, 7, 2, 6, 6, 5, 5, 0, 9, 10, 8, 8, 8, 8, 10, 10])
# For BGR images in [0,1]. Its authors divide by 255 once more after standardising.
NORMALIZATION = (tuple(mean / 255 for mean in (72.392, 82.909, 73.158)), (45.319, 46.153, 44.915))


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
    """Takes BGR images under NORMALIZATION, with sides that are multiples of 8."""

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


def camvid_classes(logits: Tensor) -> Tensor:
    return AS_CAMVID[logits[:, : len(AS_CAMVID)].max(1).indices]
