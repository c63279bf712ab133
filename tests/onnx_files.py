"""Small ONNX files in the forms that deployed models have."""

import warnings

import onnx
import torch
from tiny import trained_net
from torch import nn
from torch.nn import functional as F

COLOURS = ("red", "green", "blue")


class Around(nn.Module):
    def __init__(self, model, before=None, after=None):
        super().__init__()
        self.model, self.before, self.after = model, before or nn.Identity(), after or nn.Identity()

    def forward(self, x):
        return self.after(self.model(self.before(x)))


class Yolo(nn.Module):
    """Each cell of 8×8 pixels is a box, whose class is its colour."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.head, self.names = layout, nn.Conv2d(3, 3, 1), dict(enumerate(COLOURS))
        self.head.weight.data = (18 * torch.eye(3) - 6)[..., None, None]
        self.head.bias.data.fill_(-6)

    def forward(self, x):
        scores = self.head(F.avg_pool2d(x, 8)).sigmoid()
        rows, columns = torch.meshgrid(
            *(4 + 8 * torch.arange(side).float() for side in scores.shape[2:]), indexing="ij"
        )
        boxes = torch.stack([columns, rows, 8 + 0 * rows, 8 + 0 * rows]).flatten(1) + 0 * x[:, :1, 0, :1]
        scores = scores.flatten(2)
        if self.layout == "v8":
            return torch.cat([boxes, scores], 1)
        best, labels = scores.max(1, keepdim=True)
        if self.layout == "v5":
            return torch.cat([boxes, best, scores / best], 1).transpose(1, 2)
        return torch.cat([boxes[:, :2] - 4, boxes[:, :2] + 4, best, labels.float()], 1).transpose(1, 2)


def write(path, module, example, batch=None, outputs=("y",), **metadata):
    """`batch` is the only length that the file takes, if it is given."""
    axes = {} if batch else {name: {0: "batch"} for name in ("x", *outputs)}
    examples = (example.expand(batch or 2, *example.shape),)
    with warnings.catch_warnings(action="ignore"):
        # The older exporter takes a tenth of a second.
        options = {"input_names": ["x"], "output_names": [*outputs], "dynamic_axes": axes, "opset_version": 13}
        torch.onnx.export(module.eval(), examples, path, dynamo=False, **options)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def write_yolo(path, layout="v8", **more):
    return write(path, Yolo(layout), torch.zeros(3, 64, 64), batch=1, names=dict(enumerate(COLOURS)), **more)


def write_classifier(path, form="plain"):
    net, image = trained_net(), torch.zeros(3, 12, 12)
    arguments = {
        "fixed batch": (net, image, 3),
        "half": (trained_net().half(), image.half()),
        "bytes": (Around(net, lambda x: x.permute(0, 3, 1, 2).float() / 255), image.permute(1, 2, 0).byte()),
        "several": (Around(net, after=lambda y: (y.argmax(1), y, y.exp())), image, None, ("top", "y", "odds")),
    }
    write(path, *arguments.get(form, (net, image)), names=list("abcde"))
    if form == "external":
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path
