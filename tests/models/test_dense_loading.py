"""Segmenters, detectors and zero-shot models by name."""

import pytest
import torch
import torchvision
import transformers
from dense_models import CLASSES, NAMES, build, pictures, save_clip
from PIL import Image
from safetensors.torch import save_file

from driftwise import DriftwiseError
from driftwise.models import load_model
from driftwise.models.loading import model_to_train
from driftwise.tasks import nested

pytestmark = pytest.mark.filterwarnings("ignore:The model brings no preprocessing")


def assert_saved_alike(model, path):
    model.save(path)
    again, x = load_model(path), pictures(1)
    assert (again.task, again.classes, again.preprocessing) == (model.task, model.classes, model.preprocessing)
    torch.testing.assert_close(nested.tensors(again.module(x)), nested.tensors(model.module(x)))


@pytest.mark.filterwarnings("error::driftwise.DriftwiseWarning")
@pytest.mark.parametrize(
    ("kind", "task", "processor", "size"),
    [
        ("segformer", "segmentation", "SegformerImageProcessor", {"height": 32, "width": 48}),
        ("detr", "detection", "DetrImageProcessor", {"shortest_edge": 30, "longest_edge": 50}),
    ],
)
def test_a_folder_of_transformers(tmp_path, kind, task, processor, size):
    build(kind).save_pretrained(tmp_path)
    (processor := getattr(transformers, processor)(size=size)).save_pretrained(tmp_path)
    model = load_model(f"hf:{tmp_path}")
    assert (model.task, model.num_classes) == (task, CLASSES)
    for picture in (Image.new("RGB", sides) for sides in ((64, 48), (48, 64), (200, 40))):
        assert model.preprocessing(picture).shape == processor(picture, return_tensors="pt")["pixel_values"].shape[1:]
    assert load_model(f"hf:{tmp_path}", preprocessing={"mode": "none"}).preprocessing.size is None
    assert_saved_alike(model, tmp_path / "saved.safetensors")
    with pytest.raises(DriftwiseError, match="only classifiers are trained"):
        model_to_train(f"hf:{tmp_path}", None, 3)


@pytest.mark.parametrize(
    ("name", "task"), [("lraspp_mobilenet_v3_large", "segmentation"), ("ssdlite320_mobilenet_v3_large", "detection")]
)
def test_torchvision_takes_the_size_of_a_fine_tuned_head(tmp_path, name, task):
    tuned = torchvision.models.get_model(name, weights_backbone=None, num_classes=3)
    save_file(tuned.state_dict(), tmp_path / "tuned.safetensors")
    model = load_model(f"torchvision:{name}", tmp_path / "tuned.safetensors", classes=NAMES)
    assert (model.task, model.num_classes) == (task, 3) and model.preprocessing.keeps_whole_image


def test_clip_becomes_a_classifier_of_the_named_classes(tmp_path):
    save_clip(tmp_path)
    with pytest.raises(DriftwiseError, match="--classes"):
        load_model(f"hf:{tmp_path}")
    model = load_model(f"hf:{tmp_path}", classes=NAMES)
    texts = [f"a photo of a {name}." for name in NAMES]
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    theirs = build("clip")(**tokens, pixel_values=pictures(2)).logits_per_image
    torch.testing.assert_close(model.module(pictures(2)), theirs)
    assert_saved_alike(model, tmp_path / "saved.safetensors")
