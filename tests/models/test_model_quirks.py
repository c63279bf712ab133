import pytest
import torch
import transformers
from tiny import source_data, trained_net
from torch import nn

import driftwise
from driftwise.data.masks import encode_mask
from driftwise.methods import Frozen
from driftwise.models.huggingface import _maker
from driftwise.models.zoos import from_torchvision
from driftwise.tasks import Detection, Segmentation
from driftwise.tasks.placement import Placement
from driftwise.tasks.zero_shot import tokenize

X = source_data()[0][:4]


def test_siglip_without_a_named_architecture_is_zero_shot_and_gets_whole_prompts():
    config = transformers.SiglipConfig()
    assert _maker("siglip", config).__name__.endswith("ZeroShotImageClassification")

    class Tokenizer:
        pad_token = "<pad>"

        def __call__(self, texts, max_length=20, **_):
            return {"input_ids": [[*text.encode().ljust(max_length, b"\0")] for text in texts]}

    tokens = tokenize(type("SiglipModel", (), {"config": config})(), ["Cat", "dog"], Tokenizer(), "{}")
    assert [bytes(row) for row in tokens["input_ids"]] == [b"cat".ljust(64, b"\0"), b"dog".ljust(64, b"\0")]


def test_rt_detr_keeps_as_many_boxes_as_it_has_queries():
    model = type("RTDetrForObjectDetection", (nn.Module,), {"config": transformers.PretrainedConfig(num_labels=3)})()
    output = {"logits": torch.zeros(1, 300, 3), "pred_boxes": torch.zeros(1, 300, 4)}
    assert len(Detection.of(model, output).boxes(output, (8, 8)).boxes) == 300


def test_torchvisions_first_detectors_have_no_epsilon_and_bn1_takes_that():
    with torch.device("meta"):
        assert from_torchvision("retinanet_resnet50_fpn").build(None).backbone.body.bn1.eps == 0
    (model := trained_net()).bn1.eps = 0.0
    assert driftwise.adapt(model, "bn1")(source_data()[0][:8]).isfinite().all()


def test_fast_leaves_a_detectors_boxes_in_full_precision(monkeypatch):
    monkeypatch.setattr("driftwise.core.adapter.has_bfloat16", lambda _: True)

    class Boxes(nn.Linear):
        def forward(self, x):
            return {"logits": x[:, 0], "pred_boxes": super().forward(x[:, 0]).sigmoid()}

    model = Boxes(12, 4).eval()
    assert torch.equal(driftwise.adapt(model, "source", fast=True)(X)["pred_boxes"], model(X)["pred_boxes"])


def test_a_method_may_make_its_state_in_the_default_type():
    class Averaging(Frozen):
        def allocate(self, shapes):
            self.level = nn.Buffer(torch.tensor(1.0))

        def step(self, x):
            self.level.lerp_(x.mean(), 0.1)
            return super().step(x)

    assert "resets" in driftwise.check_adapter(Averaging)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("classes", [2, 256])
def test_a_pixel_that_no_sigmoid_claims_has_no_class(classes):
    answer = torch.full((1, classes, 1, 2), 0.1)
    answer[0, -1, 0, 0] = 0.9
    row = Segmentation(activation="sigmoid").located_row(answer, None, Placement(*[(1, 2)] * 3), 0.5)
    assert row["prediction"] == [classes - 1] and row["mask"].tolist() == [[classes - 1, -1]]
    assert encode_mask(row["mask"].numpy())[24] == (8 if classes == 2 else 16)
