"""The gauntlet's images and models, each made once and then kept in FOLDER/cache."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from driftwise.data import read
from driftwise.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from driftwise.models import load_model

PROBE_SIZE = 98
NORMALIZATION = (IMAGENET_MEAN, IMAGENET_STD)
TIMM_NAMES = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenet": "mobilenetv3_large_100.ra_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "convnext": "convnext_tiny.fb_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}


class Images(NamedTuple):
    pixels: Tensor
    """uint8, (images, 3, height, width)."""
    labels: Tensor

    def take(self, rows) -> "Images":
        return Images(self.pixels[rows], self.labels[rows])

    def shuffled(self, seed: int, count: int | None = None) -> "Images":
        return self.take(torch.randperm(len(self.labels), generator=seeded(seed))[:count])


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def joined(parts) -> Images:
    return Images(*map(torch.cat, zip(*parts, strict=True)))


def normalized(pixels: Tensor) -> Tensor:
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in NORMALIZATION)
    return (pixels / 255 - mean) / std


def cached(root: Path, name: str, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    path = root / "cache" / f"{name}.safetensors"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        save_file({key: tensor.contiguous() for key, tensor in make().items()}, path)
    return load_file(path)


def images(root: Path, data: str, domain: str | None = None, size: int = PROBE_SIZE, corruption: str = "") -> Images:
    def decode():
        found = read(root / data)
        found = found.select(domain) if domain else found
        (chosen,) = (found.corrupted(corruption) if corruption else found).domains
        resize = Preprocessing(size=size, interpolation="bicubic")
        pixels = torch.stack([(255 * chosen.image(row, resize)).round().byte() for row in range(len(chosen))])
        return {"pixels": pixels, "labels": torch.from_numpy(chosen.labels)}

    return Images(**cached(root, f"{data.partition('/')[0]}-{domain}-{size}{corruption}", decode))


def cifar(root: Path, name: str) -> Images:
    with np.load(root / "cifar10" / f"{name}.npz") as file:
        pixels = torch.from_numpy(file["images"]).permute(0, 3, 1, 2).contiguous()
        return Images(pixels, torch.from_numpy(file["labels"]).long())


@cache
def trained(root: Path, name: str) -> nn.Module:
    """A whole trained model."""
    if name == "resnet20":
        return load_model("builtin:resnet20", root / "cifar10/resnet20.safetensors").module.requires_grad_(False)
    return load_model(name if ":" in name else str(root / f"models/{name}.safetensors")).module.requires_grad_(False)


class Dino(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.backbone = AutoModel.from_pretrained("facebook/dinov2-small")
        # The model would interpolate its positions to this size in every pass.
        embeddings = self.backbone.embeddings
        tokens = torch.zeros(1, 1 + (PROBE_SIZE // 14) ** 2, 384)
        embeddings.position_embeddings = nn.Parameter(embeddings.interpolate_pos_encoding(tokens, *[PROBE_SIZE] * 2))

    def forward(self, x: Tensor) -> Tensor:
        return self.backbone(x).pooler_output


@cache
def backbone(name: str) -> nn.Module:
    sized = {"img_size": PROBE_SIZE} if name == "vit" else {}
    model = Dino() if name == "dino" else timm.create_model(TIMM_NAMES[name], pretrained=True, num_classes=0, **sized)
    return model.eval().requires_grad_(False)


def probe(root: Path, name: str, source: Images, key: str) -> nn.Module:
    """A frozen backbone under a logistic regression that is fitted on `source`."""

    def fit():
        features = torch.cat([backbone(name)(normalized(part)) for part in source.pixels.split(25)])
        fitted = LogisticRegression(max_iter=2000).fit(features.numpy(), source.labels.numpy())
        weight, bias = torch.tensor(fitted.coef_).float(), torch.tensor(fitted.intercept_).float()
        if len(bias) == 1:
            weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
        return {"weight": weight, "bias": bias}

    weights = cached(root, f"probe-{name}-{key}", fit)
    head = nn.Linear(*reversed(weights["weight"].shape))
    head.load_state_dict(weights)
    return nn.Sequential(backbone(name), head).eval().requires_grad_(False)
