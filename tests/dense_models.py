"""Small untrained segmenters, detectors and zero-shot models, of the classes that users have."""

from functools import cache

import torch
from torch import nn
from torchvision.models import detection, segmentation
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.segmentation.fcn import FCNHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

CLASSES = 4
NAMES = ["cat", "dog", "horse"]


def backbone(norm=nn.BatchNorm2d):
    layers = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), norm(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), norm(8), nn.ReLU())
    layers.out_channels = 8
    return layers


def fcn():
    layers = IntermediateLayerGetter(backbone(), {"2": "aux", "5": "out"})
    return segmentation.FCN(layers, FCNHead(8, CLASSES), FCNHead(8, CLASSES))


def segformer():
    import transformers

    sizes = {"hidden_sizes": [8], "depths": [1], "sr_ratios": [2], "patch_sizes": [7], "strides": [4]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, num_attention_heads=[1], mlp_ratios=[1], decoder_hidden_size=8, num_labels=4, **sizes
    )
    return transformers.SegformerForSemanticSegmentation(config)


def faster_rcnn():
    return detection.FasterRCNN(
        backbone(FrozenBatchNorm2d),
        min_size=16,
        max_size=32,
        rpn_anchor_generator=AnchorGenerator(((8,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        box_head=TwoMLPHead(32, 8),
        box_predictor=FastRCNNPredictor(8, CLASSES),
    )


def retinanet():
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    return detection.RetinaNet(backbone(), CLASSES, 16, 32, anchor_generator=anchors, score_thresh=0.005)


def ssd():
    layers = backbone()
    layers.out_channels = [8]
    return detection.ssd.SSD(layers, DefaultBoxGenerator([[2]]), (16, 16), CLASSES)


def detr(kind="Detr"):
    import transformers

    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"layers": 1, "ffn_dim": 8, "attention_heads": 1}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = getattr(transformers, f"{kind}Config")(
        backbone_config=resnet, d_model=8, num_queries=5, num_labels=CLASSES, init_std=0.5, **halves
    )
    return getattr(transformers, f"{kind}ForObjectDetection")(config)


class Yolo(nn.Module):
    """The form of YOLO's output: (images, 4 + classes, boxes), and then the feature maps."""

    def __init__(self):
        super().__init__()
        self.body, self.head = backbone(), nn.Conv2d(8, 4 + CLASSES, 1)

    def forward(self, x):
        raw = self.head(features := self.body(x)).flatten(2)
        return torch.cat([20 * raw[:, :4], raw[:, 4:].sigmoid()], 1), [features]


def yolo_scores(output):
    return output[0][:, 4:].transpose(1, 2)


def clip():
    import transformers

    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {"vocab_size": 128, "bos_token_id": 0, "eos_token_id": 127, "pad_token_id": 1, **tower}
    vision = {"image_size": 16, "patch_size": 8, **tower}
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=6))


def tokenizer(texts):
    return torch.tensor([[*text.ljust(24).encode(), 127] for text in texts])


MODELS = {
    "tensor": lambda: nn.Sequential(backbone(), nn.Conv2d(8, CLASSES, 1)),
    "one channel": lambda: nn.Sequential(backbone(), nn.Conv2d(8, 1, 1)),
    "fcn": fcn,
    "segformer": segformer,
    "faster_rcnn": faster_rcnn,
    "retinanet": retinanet,
    "ssd": ssd,
    "detr": detr,
    "conditional_detr": lambda: detr("ConditionalDetr"),
    "yolo": Yolo,
    "clip": clip,
}
SEGMENTERS = ("tensor", "one channel", "fcn", "segformer")
DETECTORS = ("faster_rcnn", "retinanet", "ssd", "detr", "conditional_detr", "yolo")
OPTIONS = {"yolo": {"scores": yolo_scores}, "clip": {"classes": NAMES, "tokenizer": tokenizer}}


@cache
def build(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return MODELS[kind]().eval()


def save_clip(folder):
    """With a tokenizer of single letters."""
    import transformers

    letters = [*"abcdefghijklmnopqrstuvwxyz."]
    words = ["<|startoftext|>", "!", *letters, *(f"{letter}</w>" for letter in letters)]
    words += [f"unused{number}" for number in range(127 - len(words))] + ["<|endoftext|>"]
    transformers.CLIPTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[]).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16).save_pretrained(folder)
    build("clip").save_pretrained(folder)


def pictures(count, height=16, width=16, seed=0):
    return torch.rand(count, 3, height, width, generator=torch.Generator().manual_seed(seed))
