import argparse
import json
import warnings

import numpy as np
import pytest
import timm
import tiny
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from tiny import TinyNet, trained_net
from torch import nn

from driftwise.data import Preprocessing
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models import load_model

TINY = f"{tiny.__file__}:TinyNet"
TRAINED = f"{tiny.__file__}:trained_net"
PLAIN = {"mean": 0, "std": 1}
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 41, 3), dtype=np.uint8)).resize((410, 300))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def saved(tmp_path, content, name="weights.pt"):
    torch.save(content, tmp_path / name)
    return tmp_path / name


def assert_same_weights(module, expected):
    for key, value in expected.state_dict().items():
        assert "num_batches_tracked" in key or torch.equal(module.state_dict()[key], value), key


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: prefixed("module.", state),
        lambda state: prefixed("_orig_mod.module.", state),
        lambda state: {"state_dict": prefixed("model.", state), "hyper_parameters": argparse.Namespace(lr=0.1)},
        lambda state: {"model": prefixed("module.backbone.", state), "best": np.float64(0.9), "optimizer": {}},
        lambda state: {"model_state_dict": state, "loss": torch.tensor(0.1)},
        lambda state: {key: value for key, value in state.items() if "num_batches_tracked" not in key},
    ],
)
def test_checkpoints_load_however_they_were_wrapped(tmp_path, wrap):
    model = trained_net()
    loaded = load_model(TINY, saved(tmp_path, wrap(model.state_dict())), preprocessing=PLAIN)
    assert_same_weights(loaded.module, model)
    assert (loaded.num_classes, loaded.classes, loaded.module.training) == (5, None, False)
    assert loaded.weights_hash == load_model(TINY, tiny.ORACLES / "model.safetensors", preprocessing=PLAIN).weights_hash


def test_a_second_model_in_a_checkpoint_is_reported_or_refused(tmp_path):
    first, second = trained_net(), TinyNet().state_dict()
    path = saved(tmp_path, prefixed("ema.", second) | prefixed("model.", first.state_dict()))
    with pytest.warns(DriftwiseWarning, match="leaving out ema|not 'ema'"):
        assert_same_weights(load_model(TINY, path, preprocessing=PLAIN).module, first)
    with pytest.raises(DriftwiseError, match=r"several models, under student\., teacher\."):
        load_model(TINY, saved(tmp_path, prefixed("student.", second) | prefixed("teacher.", second)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TinyNet(7).state_dict(), r"do not fit.*fc.weight \(file \(7, 16\), model \(5, 16\)\)"),
        (TinyNet().state_dict() | {"extra.weight": torch.ones(1)}, "1 not in the model: extra.weight"),
        ({k: v for k, v in TinyNet().state_dict().items() if k != "fc.bias"}, "1 missing from the file: fc.bias"),
        (torch.nn.Linear(2, 2).state_dict(), "missing from the file"),
        (TinyNet(), "never loaded"),
        ({"epoch": 3}, "epoch, but no weights"),
        ([1, 2], "a list, but no weights"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, content, message):
    with pytest.raises(DriftwiseError, match=message):
        load_model(TINY, saved(tmp_path, content))


@pytest.mark.parametrize("name", ["cut.pt", "cut.safetensors"])
@pytest.mark.parametrize("kept", [0, 300])
def test_truncated_files_are_refused(tmp_path, name, kept):
    path = tmp_path / name
    (torch.save if name.endswith(".pt") else save_file)(TinyNet().state_dict(), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DriftwiseError, match=name):
        load_model(TINY, path)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resnet18", "names no model"),
        ("timm:resnet18.a1_in1kk", r"Did you mean resnet18\.a1_in1k"),
        ("torchvision:resnet-18", "Did you mean resnet18"),
        ("torchvision:resnet18.V9", "IMAGENET1K_V1"),
        ("builtin:lenet", "Choose: resnet20"),
        ("builtin:resnet20", "--weights"),
        ("nowhere.py:build", "no file"),
        ("model.pth", "Pass it as --weights"),
        ("nowhere.safetensors", "no weights file"),
        (tiny.ORACLES / "model.safetensors", "Pass it as --weights"),
        (f"{tiny.__file__}:ORACLES", "Name a function"),
        (f"{tiny.__file__}:source_data", "returns a tuple"),
    ],
)
def test_a_wrong_name_gets_its_remedy(spec, message):
    with pytest.raises(DriftwiseError, match=message):
        load_model(spec)


def test_flags_give_what_the_model_does_not_bring():
    with pytest.warns(DriftwiseWarning, match="--mean and --std"):
        assert load_model(TRAINED).preprocessing == Preprocessing()
    loaded = load_model(TRAINED, classes=list("abcde"), preprocessing={"size": 12, "mean": 0.5, "std": None})
    assert loaded.classes == tuple("abcde")
    assert loaded.preprocessing == Preprocessing(size=(12, 12), mean=(0.5,))
    with pytest.raises(DriftwiseError, match="5 classes, but 2 names"):
        load_model(TRAINED, classes=["a", "b"], preprocessing=PLAIN)
    with pytest.raises(DriftwiseError, match="no setting 'sise'"):
        load_model(TRAINED, preprocessing={"sise": 3})
    with pytest.raises(DriftwiseError, match="fails on images of 1×12×12"):
        load_model(TRAINED, preprocessing={"size": 12, "channels": 1, **PLAIN})


def test_forgotten_weights_are_noticed_and_the_global_generator_is_left_alone():
    before = torch.get_rng_state()
    with pytest.warns(DriftwiseWarning, match="random weights"):
        assert len({load_model(TINY, preprocessing=PLAIN).weights_hash for _ in range(2)}) == 1
    assert torch.equal(torch.get_rng_state(), before)


def test_own_grey_model_of_one_size_takes_its_head_from_the_weights(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch.nn import *\n"
        "def build(num_classes):\n"
        "    return DataParallel(Sequential(Conv2d(1, 2, 3), Flatten(), LazyLinear(8), Linear(8, num_classes)))\n"
    )
    state = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 8), nn.Linear(8, 4)).state_dict()
    loaded = load_model(f"{tmp_path / 'net.py'}:build", saved(tmp_path, state), preprocessing=PLAIN)
    assert (loaded.num_classes, loaded.preprocessing.channels) == (4, 1)


def test_timm_brings_its_preprocessing_and_imagenets_names(tmp_path):
    model = timm.create_model("test_resnet.r160_in1k")
    loaded = load_model("timm:test_resnet.r160_in1k", saved(tmp_path, model.state_dict()))
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(PICTURE)
    assert torch.equal(loaded.preprocessing.normalize(loaded.preprocessing(PICTURE)), theirs)
    assert (len(loaded.classes), loaded.classes[0]) == (1000, "tench, Tinca tinca")


def test_torchvision_brings_its_preprocessing_and_a_head_of_any_size(tmp_path):
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    path = saved(tmp_path, model.state_dict())
    loaded = load_model("torchvision:shufflenet_v2_x0_5", path)
    theirs = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()(PICTURE)
    assert torch.equal(loaded.preprocessing.normalize(loaded.preprocessing(PICTURE)), theirs)
    assert (loaded.num_classes, loaded.classes) == (3, None)
    smaller = load_model("torchvision:shufflenet_v2_x0_5", path, preprocessing={"size": 56}).preprocessing
    assert smaller == Preprocessing(size=(56, 56), crop_fraction=224 / 256, mean=smaller.mean, std=smaller.std)


@pytest.mark.parametrize(
    ("processor", "settings", "reproduced"),
    [
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}}, True),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}, True),
        ("ViTImageProcessor", {"size": {"height": 32, "width": 48}}, True),
        ("BitImageProcessor", {"size": {"shortest_edge": 40}, "crop_size": 32}, True),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 40}, "crop_size": 32}, False),  # swaps red and blue
    ],
)
def test_transformers_bring_their_processor_and_labels(tmp_path, processor, settings, reproduced):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "cat", 1: "dog"})
    model, processor = transformers.ResNetForImageClassification(config), getattr(transformers, processor)(**settings)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DriftwiseWarning)
        loaded = load_model(f"hf:{tmp_path}")
        loaded.save(tmp_path / "again.safetensors")
        assert load_model(tmp_path / "again.safetensors").weights_hash == loaded.weights_hash
    assert_same_weights(loaded.module, model)
    assert loaded.classes == ("cat", "dog")
    assert any("does more than resize" in str(warning.message) for warning in caught) != reproduced
    theirs = processor(PICTURE, return_tensors="pt")["pixel_values"][0]
    assert ((loaded.preprocessing.normalize(loaded.preprocessing(PICTURE)) - theirs).abs().mean() < 0.01) == reproduced


def test_weights_from_save_pretrained_load_under_their_older_keys(tmp_path):
    import transformers

    def saved_vit(name, **changes):
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
        model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, **sizes | changes))
        model.save_pretrained(tmp_path / name)
        return model

    saved_vit("base")
    tuned = saved_vit("tuned", num_labels=3)
    saved_vit("deeper", num_hidden_layers=2)
    loaded = load_model(f"hf:{tmp_path / 'base'}", tmp_path / "tuned" / "model.safetensors", preprocessing=PLAIN)
    assert_same_weights(loaded.module, tuned)
    with pytest.raises(DriftwiseError, match="not in the model"):
        load_model(f"hf:{tmp_path / 'base'}", tmp_path / "deeper" / "model.safetensors")


def test_a_saved_model_describes_itself(tmp_path):
    state = timm.create_model("test_resnet", num_classes=2).state_dict()
    first = load_model("timm:test_resnet", saved(tmp_path, state), classes=["a", "b"], preprocessing={"size": 40})
    first.save(tmp_path / "model.safetensors")
    again = load_model(tmp_path / "model.safetensors")
    assert (again.spec, again.classes, again.preprocessing) == (first.spec, first.classes, first.preprocessing)
    assert again.weights_hash == first.weights_hash


def test_a_file_of_weights_never_chooses_the_code_that_runs(tmp_path):
    path = tmp_path / "model.safetensors"
    load_model(TRAINED, classes=list("abcde"), preprocessing=PLAIN).save(path)
    with pytest.raises(DriftwiseError, match="run only if you name it"):
        load_model(path)
    assert load_model(TINY, path).classes == tuple("abcde")


def test_a_model_file_of_format_1_opens_whole(tmp_path):
    # As a release wrote it, so never change this text.
    description = (
        '{"version": 1, "model": "tiny.py:TinyNet", "num_classes": 5, "classes": ["a", "b", "c", "d", "e"], '
        '"preprocessing": {"size": [12, 12], "crop_fraction": 0.875, "resize": null, "mode": "center", '
        '"interpolation": "bicubic", "antialias": true, "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], '
        '"channels": 3}, "origin": {}}'
    )
    path = tmp_path / "old.safetensors"
    save_file(trained_net().state_dict(), path, {"format": "pt", "driftwise_model": description})
    model = load_model(TINY, path)
    assert model.classes == tuple("abcde")
    assert model.preprocessing == Preprocessing(
        size=(12, 12), crop_fraction=0.875, interpolation="bicubic", mean=(0.1, 0.2, 0.3), std=(0.4, 0.5, 0.6)
    )
    torch.testing.assert_close(model.module.state_dict(), trained_net().state_dict())


def test_a_later_format_is_refused(tmp_path):
    save_file(TinyNet().state_dict(), tmp_path / "new.safetensors", {"driftwise_model": json.dumps({"version": 2})})
    with pytest.raises(DriftwiseError, match="later release"):
        load_model(TINY, tmp_path / "new.safetensors")
