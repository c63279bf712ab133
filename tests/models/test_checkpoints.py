"""Checkpoints as training tools save them."""

import argparse
import collections
import datetime
import enum
import fractions
import pathlib
import re
import shlex
import warnings

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file
from tiny import TinyNet, trained_net
from torch.optim.swa_utils import AveragedModel

from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.models import load_model

TINY = f"{tiny.__file__}:TinyNet"
WANTED, OTHER = trained_net().state_dict(), TinyNet().state_dict()
RAN = []


class AttributeDict(dict):
    """As Lightning's hyper_parameters are."""


class History(list):
    """As fastai's lists are."""


class Stage(enum.Enum):
    FIT = 1


class Metadata(torch.Tensor):
    """As fastai's tensors are."""


def record():
    RAN.append(True)


class CallsOnLoading:
    def __reduce__(self):
        return record, ()


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def load(weights):
    """The module's state, and the notes given."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = load_model(TINY, weights, preprocessing={"mean": 0, "std": 1}).module
    return module.state_dict(), " ".join(str(each.message) for each in caught if each.category is DriftwiseWarning)


def same(state, expected):
    return all(torch.equal(state[key], value) for key, value in expected.items() if value.ndim)


def stepped_optimizer():
    model = TinyNet()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_whatever_lies_beside_the_weights_is_left_out_and_never_run(tmp_path, protocol, zipped):
    loop = AttributeDict(rate=fractions.Fraction(1, 3))
    loop["parent"] = loop
    extras = {
        "args": argparse.Namespace(out=pathlib.Path("runs"), when=datetime.datetime(2020, 1, 1), stage=Stage.FIT),
        "hyper_parameters": loop,
        "message_hub": {"loss": np.zeros(3), "best": np.float32(1), "seen": collections.deque([1], 5), "raw": b""},
        "opt": History([collections.defaultdict(list, a=[1]), frozenset({1}), {Stage.FIT}, 2**4000, range(3)]),
        "optimizer": stepped_optimizer(),
        "optimizer_states": [stepped_optimizer().state_dict()],
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}},
        "hook": CallsOnLoading(),
    }
    state = trained_net().state_dict(keep_vars=True)
    state["fc.bias"] = state["fc.bias"].detach().as_subclass(Metadata)
    path = tmp_path / "last.ckpt"
    torch.save(extras | {"state_dict": state}, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    loaded, notes = load(path)
    assert same(loaded, WANTED)
    assert not notes
    assert not RAN


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_plain_state_dict_of_protocol_4_loads(tmp_path, dtype):
    model = trained_net(dtype).to(memory_format=torch.channels_last)
    torch.save(model.state_dict(), tmp_path / "a.pt", pickle_protocol=4)
    assert same(load(tmp_path / "a.pt")[0], model.float().state_dict())


@pytest.mark.parametrize(
    ("content", "other"),
    [
        ({"state_dict": OTHER, "state_dict_ema": WANTED}, "state_dict"),  # timm
        ({"model": OTHER, "model_ema": AveragedModel(trained_net()).state_dict()}, "model"),  # torchvision
        ({"state_dict": WANTED, "ema_state_dict": prefixed("module.", OTHER)}, "ema_state_dict"),  # mmengine swaps them
        ({"state_dict": prefixed("model.", WANTED) | prefixed("module.ema.", OTHER)}, "state_dict.module.ema"),
        ({"model": WANTED, "extra": {"swa": OTHER}, "out": pathlib.Path()}, "extra.swa"),
        (OTHER | {"model_ema": WANTED}, ""),
    ],
)
def test_a_choice_between_weights_gets_a_note_whose_remedy_works(tmp_path, content, other):
    torch.save(content, path := tmp_path / "best one.pt")
    state, notes = load(path)
    assert same(state, WANTED)
    assert shlex.split(notes.partition("To choose, write ")[2]) == ["--weights", f"{path}:{other}"]
    state, notes = load(f"{path}:{other}")
    assert same(state, OTHER)
    assert not notes


def test_equal_rivals_are_refused_until_one_is_chosen(tmp_path):
    torch.save({"student": prefixed("module.", OTHER), "teacher": WANTED}, path := tmp_path / "a.pt")
    with pytest.raises(DriftwiseError, match=r"several models.*a\.pt:student"):
        load(path)
    assert same(load(f"{path}:teacher")[0], WANTED)
    with pytest.raises(DriftwiseError, match=r"no weights under 'techer'.*student, teacher"):
        load(f"{path}:techer")


@pytest.mark.parametrize("average", [{"decay": 0.9, "shadow_params": list(OTHER.values())}, TinyNet()])
def test_an_average_that_cannot_be_loaded_gets_a_note(tmp_path, average):
    torch.save({"model": WANTED, "ema": average}, tmp_path / "a.pt")
    assert "the entry 'ema'" in load(tmp_path / "a.pt")[1]


@pytest.mark.parametrize(
    "content",
    [
        {"model_ema": None, "use_ema": False, "model": WANTED},
        {"model_ema": {}, "model": WANTED},
        {"classifier": WANTED, "optimizer": stepped_optimizer().state_dict()},
        {"state_dict": WANTED, "model": WANTED},
        {name: layer.state_dict() for name, layer in trained_net().named_children()},
        WANTED | {"meters": {"loss": torch.zeros(3)}},
        {"model": WANTED, "criterion": {"weight": torch.ones(5)}, "args": {"mean": torch.ones(3)}},
        WANTED | {"total_ops": torch.zeros(1), "fc.total_params": torch.zeros(1)},
    ],
)
def test_one_set_of_weights_loads_without_a_note(tmp_path, content):
    torch.save(content, tmp_path / "a.pt")
    state, notes = load(tmp_path / "a.pt")
    assert same(state, WANTED)
    assert not notes


def test_safetensors_load_under_any_name(tmp_path):
    save_file(WANTED, tmp_path / "pytorch_model.bin")
    assert same(load(tmp_path / "pytorch_model.bin")[0], WANTED)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("<html>Quota exceeded</html>"), "damaged.*<html>Quota"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "damaged.*git-lfs"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: torch.save(TinyNet(), path), re.escape("a.pt is a pickled tiny.TinyNet")),
        (lambda path: torch.save(TinyNet(), path, _use_new_zipfile_serialization=False), "a pickled tiny.TinyNet"),
        (lambda path: torch.save({"model": TinyNet(), "loss": torch.tensor(1.0)}, path), "entry 'model'.*TinyNet"),
        (lambda path: torch.jit.trace(trained_net(), torch.rand(1, 3, 8, 8)).save(path), "TorchScript"),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_a_refusal_names_what_is_in_the_way(tmp_path, write, message):
    write(tmp_path / "a.pt")
    with pytest.raises(DriftwiseError, match=message):
        load(tmp_path / "a.pt")
