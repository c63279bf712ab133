import math

import miniatures
import numpy as np
import pytest
import tiny
import torch
from pictures import write_classes

from driftwise.cli import main
from driftwise.data import Preprocessing, read
from driftwise.errors import DriftwiseError
from driftwise.models import load_model, make_recipe, train
from driftwise.models.architectures import BottleneckResNet50
from driftwise.models.optimization import make_augmentation, make_optimizer, make_schedule
from driftwise.models.recipes import RECIPES
from driftwise.models.training import training_data

TINY = f"{tiny.__file__}:TinyNet"


def accuracy(model, images, labels):
    return 100 * float((model.module(model.preprocessing.normalize(images)).argmax(1) == labels).float().mean())


def test_the_command_writes_a_model_that_has_learnt(tmp_path, capsys):
    data, out = write_classes(tmp_path / "data"), tmp_path / "model.safetensors"
    command = ["train", "--model", TINY, "--data", str(data), "--out", str(out), "--mean", "0.5", "--size", "12"]
    command += ["--classes", "e,d,c,b,a", "--epochs", "8", "--batch-size", "16", "--lr", "0.02"]
    assert main([*command, "--set", "augmentation=none"]) == 0
    assert f"--weights {out}" in capsys.readouterr().out
    model = load_model(TINY, out)
    assert (model.classes, model.preprocessing) == (tuple("edcba"), Preprocessing(size=12, mean=0.5))
    images, labels = (part[:13].flatten(0, 1) for part in tiny.stream_data())
    assert accuracy(model, images, 4 - labels) > 70
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("name", RECIPES)
def test_a_seed_decides_the_weights(name):
    images, labels = tiny.source_data()
    data, recipe = read((images[:21], labels[:21])), make_recipe(name, epochs=1, batch_size=10)
    before = torch.get_rng_state()
    hashes = [train(TINY, data, recipe, seed=seed).classifier.weights_hash for seed in (1, 1, 2)]
    assert hashes[0] == hashes[1] != hashes[2]
    assert torch.equal(torch.get_rng_state(), before)


def test_the_best_epoch_on_the_held_out_images_is_kept():
    images, labels = tiny.source_data()
    # The held-out images have wrong labels, so their loss grows as the network learns the right ones.
    rows = list(map(int, np.random.RandomState(0).permutation(120)[60:]))
    labels[rows] = (labels[rows] + 1) % 5
    data = read((images[:120], labels[:120]))
    trained = train(TINY, data, make_recipe("core50", epochs=12, batch_size=8, lr=0.03, hold_out=0.5, keep="loss"))
    assert trained.kept.validation_loss == min(epoch.validation_loss for epoch in trained.epochs)
    assert trained.kept.number < 12
    held_out = data.joined().split(0, 0.5)[1].dataset(Preprocessing())
    x, y = torch.utils.data.default_collate(list(held_out))
    loss = torch.nn.functional.cross_entropy(trained.classifier.module(x), y)
    assert loss.item() == pytest.approx(trained.kept.validation_loss, abs=1e-4)


def test_fine_tuning_keeps_the_body_and_makes_a_new_head(tmp_path):
    first = train("builtin:resnet20", read((torch.rand(4, 3, 8, 8), [0, 1, 2, 3])), make_recipe("finetune", epochs=1))
    first.classifier.save(tmp_path / "first.safetensors")
    barely = make_recipe("finetune", epochs=1, lr=1e-12)
    second = train(tmp_path / "first.safetensors", read((torch.rand(2, 3, 8, 8), [0, 1])), barely, seed=1).classifier
    assert (second.num_classes, second.classes, second.spec) == (2, None, "builtin:resnet20")
    torch.testing.assert_close(second.module.conv1.weight, first.classifier.module.conv1.weight)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("artta", [0.01, 0.01, 0.0085, 0.0085]),
        ("core50", [1e-3] * 4),
        ("domainnet", [1e-4 * (1 + math.cos(math.pi * step / 4)) for step in range(4)]),
    ],
)
def test_schedules_give_the_papers_rates(name, expected):
    recipe = make_recipe(name, epochs=2)
    optimizer = make_optimizer(tiny.TinyNet(), recipe)
    schedule, rates = make_schedule(optimizer, recipe, 2), []
    for _ in range(4):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx(expected)


def test_domainnets_recipe_trains_all_after_the_backbone_ten_times_as_fast():
    with torch.device("meta"):
        head = make_optimizer(BottleneckResNet50(), make_recipe("domainnet")).param_groups[1]
    assert head["lr"] == pytest.approx(2e-3)
    assert sum(weight.numel() for weight in head["params"]) == 2049 * 256 + 2 * 256 + 258 * 126
    loading, augment = make_augmentation(make_recipe("domainnet"), Preprocessing(size=224, resize=256, mode="squash"))
    assert augment(loading(torch.rand(3, 40, 50))).shape == (3, 224, 224)
    assert loading.size == (256, 256)


def test_a_benchmark_is_trained_on_its_source_and_never_unasked_on_its_targets(tmp_path):
    clad, core50 = read(miniatures.ALL["cladc"](tmp_path)), read(miniatures.ALL["core50"](tmp_path))
    assert training_data(clad).source is clad.source
    assert training_data(clad, ["T1"]).validation is None
    assert training_data(core50, ["s4", "s10"]).source.name == "s4+s10"
    with pytest.raises(DriftwiseError, match="--domains"):
        training_data(core50)


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ([0, 0, 0, 0, 0], {}, "1 classes"),
        ([0, 1, 2, 0, 1], {}, "5 outputs, and the data 3"),
        ([0, 1, 2, 3, 4], {"keep": "loss"}, "needs validation images"),
        ([0, 1, 2, 3, 4], {"epochs": 0}, "epochs cannot be 0"),
        ([0, 1, 2, 3, 4], {"epoch": 1}, "Did you mean 'epochs'"),
        ([0, 1, 2, 3, 4], {"lr": 1e30, "optimizer": "sgd"}, "Lower the rate"),
    ],
)
def test_training_that_cannot_work_says_why(labels, settings, message):
    with pytest.raises(DriftwiseError, match=message):
        train(TINY, read((tiny.source_data()[0][:5], labels)), make_recipe("finetune", **settings))
