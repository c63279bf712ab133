"""The built-in networks. Attribute names are dictated by the keys of the published checkpoints."""

import torchvision
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _stage(unit: type[nn.Module], units: int, inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(unit(inputs, outputs, stride), *(unit(outputs, outputs, 1) for _ in range(units - 1)))


class _PaddedUnit(nn.Module):
    """A residual unit whose shortcut has no weights: it subsamples, and pads with empty channels."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.stride, self.padding = stride, (outputs - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.padding:
            x = F.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, self.padding, self.padding))
        return (residual + x).relu()


class ResNet20(nn.Module):
    """The CIFAR network of He et al. (2016), with the keys of Yerlan Idelbayev's checkpoint."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(3, 16, 3), nn.BatchNorm2d(16)
        self.layer1 = _stage(_PaddedUnit, 3, 16, 16, 1)
        self.layer2 = _stage(_PaddedUnit, 3, 16, 32, 2)
        self.layer3 = _stage(_PaddedUnit, 3, 32, 64, 2)
        self.linear = nn.Linear(64, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return self.linear(x.mean((2, 3)))


class _WideUnit(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), _conv(outputs, outputs, 3)
        self.convShortcut = _conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu()
        residual = self.conv2(self.bn2(self.conv1(activated)).relu())
        return residual + (x if self.convShortcut is None else self.convShortcut(activated))


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.layer = _stage(_WideUnit, 4, inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class WideResNet(nn.Module):
    """WideResNet-28-10 (Zagoruyko and Komodakis, 2016), with the keys of RobustBench's "Standard" checkpoint."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.conv1 = _conv(3, 16, 3)
        self.block1 = _WideBlock(16, 160, 1)
        self.block2 = _WideBlock(160, 320, 2)
        self.block3 = _WideBlock(320, 640, 2)
        self.bn1 = nn.BatchNorm2d(640)
        self.fc = nn.Linear(640, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(self.bn1(x).relu().mean((2, 3)))


class _GroupedUnit(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        # Four groups, each 32 channels wide where the unit puts out 256.
        width = outputs // 2
        self.conv_reduce, self.bn_reduce = _conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv_conv, self.bn = _conv(width, width, 3, stride, groups=4), nn.BatchNorm2d(width)
        self.conv_expand, self.bn_expand = _conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = (
            nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
            if inputs != outputs
            else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn(self.conv_conv(self.bn_reduce(self.conv_reduce(x)).relu())).relu()
        return (self.bn_expand(self.conv_expand(residual)) + self.downsample(x)).relu()


class ResNeXt29(nn.Module):
    """ResNeXt-29 (4×32d) of Xie et al. (2017), with the keys of RobustBench's AugMix checkpoint for CIFAR-100."""

    def __init__(self, num_classes: int = 100) -> None:
        super().__init__()
        self.conv_1_3x3, self.bn_1 = _conv(3, 64, 3), nn.BatchNorm2d(64)
        self.stage_1 = _stage(_GroupedUnit, 3, 64, 256, 1)
        self.stage_2 = _stage(_GroupedUnit, 3, 256, 512, 2)
        self.stage_3 = _stage(_GroupedUnit, 3, 512, 1024, 2)
        self.classifier = nn.Linear(1024, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stage_3(self.stage_2(self.stage_1(self.bn_1(self.conv_1_3x3(x)).relu())))
        return self.classifier(x.mean((2, 3)))


class BottleneckResNet50(nn.Module):
    """AdaContrast's network: ResNet-50, a bottleneck of 256 features and a weight-normalised classifier."""

    def __init__(self, num_classes: int = 126) -> None:
        super().__init__()
        self.encoder = nn.Sequential(torchvision.models.resnet50(num_classes=256), nn.BatchNorm1d(256))
        self.fc = weight_norm(nn.Linear(256, num_classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.encoder(x))


def digit_network(num_classes: int = 10) -> nn.Module:
    """The demo's network for grey images, small enough to train in seconds."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((1, 16, 2), (16, 32, 1), (32, 48, 2), (48, 64, 2)):
        layers += [_conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes))
