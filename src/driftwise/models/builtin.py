"""The papers' source models and the demo's by short names, each with the preprocessing that its weights expect."""

from collections.abc import Callable
from functools import partial

from torch import nn
from torchvision.models import resnet18, resnet50

from driftwise.core.state import State
from driftwise.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from driftwise.errors import DriftwiseError
from driftwise.models.architectures import BottleneckResNet50, ResNet20, ResNeXt29, WideResNet, digit_network
from driftwise.models.blueprint import Blueprint
from driftwise.models.zoos import from_torchvision

_CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_normalized = partial(Preprocessing, mean=IMAGENET_MEAN, std=IMAGENET_STD)


def _published(
    network: Callable[..., nn.Module],
    usual_count: int,
    preprocessing: Preprocessing,
    *,
    classes: tuple[str, ...] | None = None,
    start: Callable[[], nn.Module] | None = None,
    translate: Callable[[State, nn.Module], State] | None = None,
) -> Blueprint:
    """`start` gives the ImageNet weights that training begins from."""

    def build(count: int | None) -> nn.Module:
        return network(num_classes=count or usual_count)

    return Blueprint(build, start, preprocessing, classes, needs_weights=True, translate=translate)


def _imagenet(name: str) -> nn.Module:
    pretrained = from_torchvision(name).pretrained
    assert pretrained is not None
    return pretrained()


def _bottleneck_on_imagenet() -> nn.Module:
    network, backbone = BottleneckResNet50(), _imagenet("resnet50.IMAGENET1K_V1")
    backbone.fc = network.get_submodule("encoder.0.fc")
    network.encoder[0] = backbone
    return network


def _without_normalization(tensors: State, _: nn.Module) -> State:
    """RobustBench keeps the normalisation in two buffers; here it belongs to the preprocessing."""
    return {key: value for key, value in tensors.items() if key not in ("mu", "sigma")}


BUILTIN = {
    "resnet20": _published(ResNet20, 10, _normalized(size=(32, 32)), classes=_CIFAR10),
    "wrn28-10": _published(WideResNet, 10, Preprocessing(size=(32, 32)), classes=_CIFAR10),
    "resnext29": _published(
        ResNeXt29, 100, Preprocessing(size=(32, 32), mean=(0.5,), std=(0.5,)), translate=_without_normalization
    ),
    "clad": _published(
        resnet50,
        6,
        Preprocessing(size=(224, 224), mode="squash", interpolation="bicubic"),
        start=partial(_imagenet, "resnet50.IMAGENET1K_V2"),
    ),
    "shift": _published(
        resnet50,
        6,
        Preprocessing(size=(224, 224), mode="squash", antialias=False),
        start=partial(_imagenet, "resnet50.IMAGENET1K_V2"),
    ),
    "core50": _published(resnet18, 50, _normalized(size=(128, 128)), start=partial(_imagenet, "resnet18")),
    "domainnet": _published(
        BottleneckResNet50,
        126,
        _normalized(size=(224, 224), resize=(256, 256), mode="squash"),
        start=_bottleneck_on_imagenet,
    ),
    "digits": _published(digit_network, 10, Preprocessing(size=(28, 28), channels=1)),
}


def from_builtin(name: str) -> Blueprint:
    if name.lower() not in BUILTIN:
        raise DriftwiseError(f"There is no built-in model '{name}'. Choose: {', '.join(BUILTIN)}.")
    return BUILTIN[name.lower()]
