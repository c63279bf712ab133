"""Models load as they do in timm, torchvision and transformers, and what is left open gets a note."""

import argparse
import json
import re
import shutil
import warnings
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.models._hub import save_for_hf
from torchvision import models

from driftwise.data import Preprocessing, read
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models import load_model, make_recipe, train
from driftwise.models.loading import model_to_train
from driftwise.models.zoos import from_timm, from_torchvision

SMALL = {"size": 32}
FLAGS = {"size": 32, "mean": 0.5, "std": 0.5}


def saved(tmp_path, content, **options):
    torch.save(content, tmp_path / "weights.pt", **options)
    return tmp_path / "weights.pt"


def silently():
    return warnings.catch_warnings(action="error", category=DriftwiseWarning)


def assert_same_weights(module, expected):
    torch.testing.assert_close(dict(module.named_parameters()), dict(expected.named_parameters()), atol=0, rtol=0)


def test_mnasnet_loads_trains_and_is_saved(tmp_path):
    model = models.mnasnet0_5(num_classes=3)
    path = saved(tmp_path, {"model": torch.nn.DataParallel(model).state_dict()})
    assert_same_weights(load_model("torchvision:mnasnet0_5", path, preprocessing=SMALL).module, model)
    data = read((torch.rand(8, 3, 32, 32), torch.arange(8) % 2))
    recipe = make_recipe("finetune", epochs=1, hold_out=0.25, keep="loss")
    trained = train("torchvision:mnasnet0_5", data, recipe, weights=path, preprocessing=SMALL).classifier
    trained.save(tmp_path / "model.safetensors")
    assert load_model(tmp_path / "model.safetensors").weights_hash == trained.weights_hash


@pytest.mark.filterwarnings("ignore:A new version of MNASNet")
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_layers_recorded_version_is_passed_on(tmp_path, protocol):
    old = models.mnasnet0_5()
    old._load_from_state_dict({}, "", {"version": 1}, False, [], [], [])  # Turns it into the first version.
    path = saved(tmp_path, {"model": torch.nn.DataParallel(old).state_dict()}, pickle_protocol=protocol)
    assert_same_weights(load_model("torchvision:mnasnet0_5", path, preprocessing=SMALL).module, old)


@pytest.mark.parametrize(
    ("build", "old_name"),
    [
        ("DenseNet(2, (1, 1), 4)", lambda key: re.sub(r"(denselayer\d\.[a-z]+)([12])", r"\1.\2", key)),
        (
            "VisionTransformer(64, 32, 1, 1, 4, 4)",
            lambda key: key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"),
        ),
    ],
)
def test_the_keys_of_torchvisions_published_files_load(tmp_path, build, old_name):
    (tmp_path / "net.py").write_text(f"from torchvision.models import *\ndef build():\n    return {build}\n")
    spec = f"{tmp_path / 'net.py'}:build"
    model = model_to_train(spec, None, 1000, seed=1).module
    state = {old_name(key): value for key, value in model.state_dict().items() if "num_batches" not in key}
    assert state.keys() - model.state_dict().keys()
    save_file(state, path := tmp_path / "old.safetensors")
    assert_same_weights(load_model(spec, path, preprocessing={"mean": 0}).module, model)


def test_transform_input_is_noted_and_can_be_chosen_and_saved(tmp_path):
    path = saved(tmp_path, models.googlenet(num_classes=4, init_weights=False).state_dict())
    with pytest.warns(DriftwiseWarning, match="torchvision:googlenet,transform_input=false"):
        assert load_model("torchvision:googlenet", path, preprocessing=SMALL).module.transform_input
    with silently():
        chosen = load_model("torchvision:googlenet,transform_input=False", path, preprocessing=SMALL)
        chosen.save(tmp_path / "model.safetensors")
        assert not load_model(tmp_path / "model.safetensors").module.transform_input
    with pytest.raises(DriftwiseError, match="no option"):
        load_model("torchvision:resnet18,transform_input=false")


def test_inception_loads_with_only_its_main_head_replaced(tmp_path):
    model = models.inception_v3(init_weights=False)
    model.fc = torch.nn.Linear(2048, 3)
    with pytest.warns(DriftwiseWarning, match="transform_input"):
        loaded = load_model("torchvision:inception_v3", saved(tmp_path, model.state_dict()), preprocessing={"size": 75})
    model.AuxLogits = None
    assert_same_weights(loaded.module, model)


@pytest.mark.parametrize(
    ("name", "size", "mean"),
    [("tf_efficientnet_b4_ns", 380, 0.485), ("xception", 299, 0.5), ("vit_base_patch16_224_in21k", 224, 0.5)],
)
def test_timms_old_names_bring_the_preprocessing_of_the_current_ones(name, size, mean):
    found = from_timm(name).preprocessing
    assert (found.size, found.mean[0]) == ((size, size), mean)


def test_own_weights_get_a_note_where_the_published_ones_differ_in_their_input(tmp_path):
    path = saved(tmp_path, timm.create_model("lcnet_050").state_dict())
    with silently():
        load_model("timm:lcnet_050", path)
    path = saved(tmp_path, timm.create_model("mobilenetv4_conv_small").state_dict())
    with pytest.warns(DriftwiseWarning, match=r"preprocessing of timm:mobilenetv4_conv_small\.\w+ is used") as caught:
        loaded = load_model("timm:mobilenetv4_conv_small", path)
    with silently():
        assert load_model(re.search(r"timm:\S+", str(caught[0].message))[0], path).preprocessing == loaded.preprocessing
    assert "SWAG_E2E" in from_torchvision("vit_b_16").preprocessing_note
    assert from_torchvision("vit_b_16.IMAGENET1K_V1").preprocessing_note is None


@pytest.mark.parametrize("protocol", [2, 4])
def test_training_arguments_that_loading_does_not_apply_get_a_note(tmp_path, protocol):
    state = timm.create_model("test_resnet").state_dict()

    def load(arguments, **flags):
        path = saved(tmp_path, {"state_dict": state, "args": argparse.Namespace(**arguments)}, pickle_protocol=protocol)
        load_model("timm:test_resnet", path, preprocessing=flags)

    with pytest.warns(DriftwiseWarning, match="img_size=96, gp=max"):
        load({"img_size": 96, "gp": "max", "mean": None})
    with silently():
        load({"img_size": 96, "model_kwargs": {}}, size=96)
        load({"input_size": [3, 160, 160], "mean": [0.5]})


@pytest.fixture
def timm_folder(tmp_path):
    def write(classes):
        model = timm.create_model("test_resnet.r160_in1k", num_classes=classes)
        save_for_hf(model, tmp_path / "folder", safe_serialization=True)
        return model, tmp_path / "folder"

    return write


def test_a_model_without_a_head_is_refused_but_can_be_trained_or_given_one(tmp_path, timm_folder):
    for name in ("vit_small_patch16_224.dino", "vit_small_patch14_dinov2"):
        with pytest.raises(DriftwiseError, match="no classification head"):
            load_model(f"timm:{name}")
    body, folder = timm_folder(0)
    spec = f"timm:local-dir:{folder}"
    with pytest.raises(DriftwiseError, match="no classification head"):
        load_model(spec, saved(tmp_path, body.state_dict()))
    # As many classes as features, so that the number of outputs does not show what is missing.
    headed = model_to_train(spec, None, body.num_features).module
    assert headed.fc.out_features == body.num_features
    assert torch.equal(headed.conv1[0].weight, body.conv1[0].weight)
    assert_same_weights(load_model(spec, saved(tmp_path, headed.state_dict())).module, headed)
    with pytest.warns(DriftwiseWarning, match="no weights for"):
        assert model_to_train(f"hf:{folder}", None, 3).num_classes == 3


@pytest.mark.parametrize("library", ["hf", "timm:local-dir"])
def test_a_timm_folder_brings_its_preprocessing_and_is_not_needed_after_saving(tmp_path, timm_folder, library):
    model, folder = timm_folder(3)
    with silently():
        loaded = load_model(f"{library}:{folder}")
    assert loaded.preprocessing == Preprocessing.from_timm(timm.data.resolve_model_data_config(model))
    loaded.save(tmp_path / "model.safetensors")
    shutil.rmtree(folder)
    assert load_model(tmp_path / "model.safetensors").weights_hash == loaded.weights_hash


@pytest.fixture
def hf_folder(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.ViTConfig(image_size=32, hidden_act="relu", id2label={0: "cat", 1: "dog"}, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "folder")
    return tmp_path / "folder"


def test_a_saved_hf_model_outlives_its_folder(tmp_path, hf_folder):
    first = model_to_train(f"hf:{hf_folder}", None, 3, preprocessing=FLAGS)
    first.save(tmp_path / "first.safetensors")
    shutil.rmtree(hf_folder)
    load_model(tmp_path / "first.safetensors").save(tmp_path / "second.safetensors")
    again, x = load_model(tmp_path / "second.safetensors"), torch.rand(2, 3, 32, 32)
    assert again.spec == first.spec
    torch.testing.assert_close(again.module(x).logits, first.module(x).logits)


def test_a_saved_hf_model_without_a_configuration_still_opens_from_its_folder(tmp_path, hf_folder):
    first = load_model(f"hf:{hf_folder}", preprocessing=FLAGS)
    card = json.loads(first.card()["driftwise_model"])
    del card["config"]
    save_file(first.module.state_dict(), tmp_path / "old.safetensors", {"driftwise_model": json.dumps(card)})
    assert load_model(tmp_path / "old.safetensors").weights_hash == first.weights_hash


def test_a_saved_configuration_does_not_choose_the_attention_code(tmp_path, hf_folder):
    first = load_model(f"hf:{hf_folder}", preprocessing=FLAGS)
    replace(first, config=first.config | {"attn_implementation": "unheard_of"}).save(tmp_path / "model.safetensors")
    assert "unheard_of" not in load_model(tmp_path / "model.safetensors").config.values()


@pytest.mark.parametrize(
    "text",
    [
        '{"image_processor_type": "ViTImageProcessor", "size": {"hei',
        "",
        '{"image_processor_type": "HouseImageProcessor"}',
        '{"image_processor_type": "ViTImageProcessor", "size": "large"}',
    ],
)
def test_a_processor_that_cannot_be_used_is_refused_until_flags_replace_it(hf_folder, text):
    (hf_folder / "preprocessor_config.json").write_text(text)
    with pytest.raises(DriftwiseError, match=r"preprocessor_config\.json.*give --size, --mean and --std"):
        model_to_train(f"hf:{hf_folder}", None, 2)
    assert load_model(f"hf:{hf_folder}", preprocessing=FLAGS).preprocessing == Preprocessing(**FLAGS)


def test_fine_tuning_without_a_processor_gets_a_note(hf_folder):
    with pytest.warns(DriftwiseWarning, match="brings no preprocessing"):
        model_to_train(f"hf:{hf_folder}", None, 2, preprocessing=SMALL)


def test_a_peft_folder_is_refused_with_its_remedy(hf_folder):
    (hf_folder / "adapter_config.json").write_text("{}")
    with pytest.raises(DriftwiseError, match="merge_and_unload"):
        load_model(f"hf:{hf_folder}")
