"""The small trained network and the synthetic images on which the official code's traces were recorded."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

ORACLES = Path(__file__).parent / "oracles"


class TinyNet(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 12, 3, 2, 1, bias=False), nn.BatchNorm2d(12)
        self.conv3, self.bn3 = nn.Conv2d(12, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16)
        self.fc = nn.Linear(16, classes)

    def forward(self, x):
        x = self.bn1(self.conv1(x)).relu()
        x = self.bn2(self.conv2(x)).relu()
        x = self.bn3(self.conv3(x)).relu()
        return self.fc(x.mean((2, 3)))


def trained_net(dtype=torch.float32):
    model = TinyNet()
    model.load_state_dict(load_file(ORACLES / "model.safetensors"))
    return model.to(dtype).eval()


def source_data(dtype=torch.float32):
    """200 clean 3x12x12 images in [0,1], and their labels."""
    with np.load(ORACLES / "data.npz") as data:
        return torch.from_numpy(data["source_x"]).to(dtype) / 255, torch.from_numpy(data["source_y"]).long()


def stream_data(dtype=torch.float32):
    """40 batches of 10 (13 clean, 14 noisy, 13 dark), and their labels."""
    with np.load(ORACLES / "data.npz") as data:
        return torch.from_numpy(data["stream_x"]).to(dtype) / 255, torch.from_numpy(data["stream_y"]).long()


class ChannelLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def layer_norm_net():
    """The trained network with LayerNorm in place of BatchNorm. It is a poor classifier, but the same everywhere."""
    model = trained_net()
    for name in ("bn1", "bn2", "bn3"):
        old = getattr(model, name)
        setattr(model, name, new := ChannelLayerNorm(old.num_features))
        new.weight, new.bias = old.weight, old.bias
    return model
