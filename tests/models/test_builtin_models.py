"""The built-in networks against what is published about their checkpoints."""

import numpy as np
import torch
import torchvision
from torch import nn

from driftwise.models import load_model
from driftwise.models.architectures import ResNeXt29, WideResNet


def test_resnet20_reaches_its_published_accuracy(shared_data):
    model = load_model("builtin:resnet20", shared_data / "cifar10" / "resnet20.safetensors")
    with np.load(shared_data / "cifar10" / "test.npz") as data, torch.no_grad():
        images = torch.from_numpy(data["images"][:500]).permute(0, 3, 1, 2) / 255
        right = model.module(model.preprocessing.normalize(images)).argmax(1).numpy() == data["labels"][:500]
    assert abs(right.mean() - 0.917) < 0.03
    assert model.classes[3] == "cat"


def test_wide_resnet_has_the_published_size_and_keys():
    with torch.device("meta"):
        model = WideResNet()
        assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 10)
    assert sum(weight.numel() for weight in model.parameters()) == 36_479_194
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()) == 25
    shapes = {key: tuple(value.shape) for key, value in model.state_dict().items()}
    assert shapes["block2.layer.0.convShortcut.weight"] == (320, 160, 1, 1)
    assert shapes["block3.layer.3.conv2.weight"] == (640, 640, 3, 3)
    assert sum("convShortcut" in key for key in shapes) == 3


def test_resnext_loads_with_its_normalisation_buffers(tmp_path):
    state = ResNeXt29().state_dict() | {name: torch.full((1, 3, 1, 1), 0.5) for name in ("mu", "sigma")}
    assert state["stage_2.0.conv_conv.weight"].shape == (256, 64, 3, 3)
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "augmix.pt")
    model = load_model("builtin:resnext29", tmp_path / "augmix.pt")
    assert (model.num_classes, model.preprocessing.std) == (100, (0.5, 0.5, 0.5))


def test_domainnet_network_computes_what_its_checkpoint_means(tmp_path):
    encoder = nn.Sequential(torchvision.models.resnet50(num_classes=256), nn.BatchNorm1d(256)).eval()
    gain, direction, bias = torch.rand(126, 1), torch.randn(126, 256), torch.randn(126)
    state = {f"module.encoder.{key}": value for key, value in encoder.state_dict().items()}
    state |= {"module.fc.weight_g": gain, "module.fc.weight_v": direction, "module.fc.bias": bias}
    torch.save({"epoch": 60, "state_dict": state}, tmp_path / "best_real_2020.pth.tar")
    model = load_model("builtin:domainnet", tmp_path / "best_real_2020.pth.tar")
    x = torch.rand(2, 3, 32, 32)
    with torch.no_grad():
        expected = encoder(x) @ (gain * direction / direction.norm(dim=1, keepdim=True)).T + bias
        torch.testing.assert_close(model.module(x), expected, atol=1e-4, rtol=1e-4)


def test_core50_network_loads_lightnings_keys(tmp_path):
    state = torchvision.models.resnet18(num_classes=50).state_dict()
    torch.save({"state_dict": {f"model.{key}": value for key, value in state.items()}}, tmp_path / "last.ckpt")
    model = load_model("builtin:core50", tmp_path / "last.ckpt")
    assert torch.equal(model.module.fc.weight, state["fc.weight"])
    assert model.preprocessing.size == (128, 128)
