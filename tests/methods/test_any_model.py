"""Every method on every kind of model: it works, or it is refused at once with the remedy."""

import warnings
from collections import OrderedDict
from functools import cache

import pytest
import timm
import torch
import torchvision
from tiny import TinyNet, source_data, stream_data, trained_net
from torch import nn

import driftwise
import driftwise.checks
from driftwise import DriftwiseError
from driftwise.core import BatchStatistics, Network
from driftwise.methods import METHODS
from driftwise.tasks.outputs import logits_of

pytestmark = pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning", "ignore::FutureWarning")


def with_norms(make):
    model = TinyNet()
    model.bn1, model.bn2, model.bn3 = make(8), make(12), make(16)
    return model


def with_head(*layers):
    model = trained_net()
    model.fc = nn.Sequential(*layers)
    return model


class Returning(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.net, self.wrap = trained_net(), wrap

    def forward(self, x):
        return self.wrap(self.net(x))


class ChannelsLastNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(2)).view_as(x).tanh()


def hugging_face(kind, **config):
    import transformers

    config = getattr(transformers, f"{kind}Config")(num_labels=5, **config)
    return getattr(transformers, f"{kind}ForImageClassification")(config)


def with_compiled_forward():
    model = trained_net()
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def small_torchvision():
    block = torchvision.models.efficientnet.MBConvConfig(1, 3, 2, 8, 8, 1)
    return torchvision.models.EfficientNet([block], 0.5, num_classes=5, last_channel=8)


SMALL_VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
MODELS = {
    "timm fused activation": lambda: with_norms(lambda n: timm.layers.BatchNormAct2d(n, act_layer=nn.SiLU)),
    "timm frozen fused": lambda: with_norms(timm.layers.norm_act.FrozenBatchNormAct2d),
    "timm vit": lambda: timm.models.VisionTransformer(12, 4, num_classes=5, embed_dim=8, depth=2, num_heads=1),
    "torchvision": small_torchvision,
    "transformers resnet": lambda: hugging_face("ResNet", embedding_size=8, hidden_sizes=[8], depths=[1]),
    "transformers vit": lambda: hugging_face("ViT", image_size=12, patch_size=4, **SMALL_VIT),
    "1-d batch norm": lambda: with_head(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 5)),
    "3-d batch norm": lambda: with_norms(
        lambda n: nn.Sequential(nn.Unflatten(2, (1, -1)), nn.BatchNorm3d(n), nn.Flatten(2, 3))
    ),
    "subclass": lambda: with_norms(ChannelsLastNorm),
    "no scale or shift": lambda: with_norms(lambda n: nn.BatchNorm2d(n, affine=False)),
    "no stored statistics": lambda: with_norms(lambda n: nn.BatchNorm2d(n, track_running_stats=False)),
    "sync": lambda: nn.SyncBatchNorm.convert_sync_batchnorm(trained_net()),
    "frozen": lambda: with_norms(torchvision.ops.FrozenBatchNorm2d),
    "group norm": lambda: with_norms(lambda n: nn.GroupNorm(2, n)),
    "layer norm": lambda: with_norms(timm.layers.LayerNorm2d),
    "no norm": lambda: with_norms(lambda n: nn.Identity()),
    "tuple": lambda: Returning(lambda logits: (logits, None)),
    "dict": lambda: Returning(lambda logits: OrderedDict(hidden=None, logits=logits)),
    "one logit": lambda: with_head(nn.Linear(16, 1), nn.Flatten(0)),
    "multi-label": trained_net,
    "weight norm": lambda: with_head(nn.utils.weight_norm(nn.Linear(16, 5))),
    "parametrised": lambda: with_head(nn.utils.parametrizations.weight_norm(nn.Linear(16, 5))),
    "compiled": lambda: torch.compile(trained_net(), backend="eager"),
    "compiled forward": with_compiled_forward,
    "data parallel": lambda: nn.DataParallel(trained_net()),
    "float16": lambda: trained_net().half(),
    "bfloat16": lambda: trained_net().bfloat16(),
}
NO_BATCH_NORM = {"timm vit", "transformers vit", "group norm", "layer norm", "no norm", "no stored statistics"}
NO_AFFINE = {"no scale or shift", "no norm"}
REFUSED = {
    **dict.fromkeys(["bn1", "alpha_bn", "norm", "dua"], NO_BATCH_NORM),
    **dict.fromkeys(["tent", "sar"], NO_AFFINE),
    **dict.fromkeys(["eata", "rdumb", "roid", "cmf", "deyo", "rotta"], NO_AFFINE | {"multi-label"}),
    **{name: {"multi-label"} for name in ("rmt", "lame", "adacontrast")},
}
SMALL = {
    "cotta": {"views": 2, "confidence_threshold": 1.0},
    "artta": {"memory_size": 20},
    "rmt": {"source_batch": 10},
    "rotta": {"capacity": 8, "update_every": 5},
    "adacontrast": {"queue_size": 16},
}


@cache
def build(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = MODELS[kind]().eval()
        for name, buffer in model.named_buffers():
            if "running" in name:
                buffer.mul_(0.5 + torch.rand_like(buffer)).add_(0.01)
    return model


def as_input(model, images):
    return images.to(next(model.parameters()).dtype)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", MODELS)
def test_works_or_is_refused(kind, method):
    model, (images, labels), batch = build(kind), source_data(), stream_data()[0][30]
    labels = {"one logit": labels % 2, "multi-label": nn.functional.one_hot(labels)}.get(kind, labels)
    options = {"source": (as_input(model, images[:20]), labels[:20]), "multilabel": kind == "multi-label"}
    if kind in REFUSED.get(method, ()):
        with pytest.raises(DriftwiseError, match=r"[Uu]se .*auto"):
            driftwise.adapt(model, method, **options)
        return
    adapter, batch = driftwise.adapt(model, method, **options, **SMALL.get(method, {})), as_input(model, batch)
    for x in (batch, batch[:1], batch.flip(3)):
        logits = adapter(x)
        assert logits.shape == (len(x), 1 if kind == "one logit" else 5)
        assert logits.dtype == x.dtype
        assert logits.isfinite().all()
    assert logits_of(adapter.export()(batch)).isfinite().all()


@pytest.mark.parametrize("kind", MODELS)
def test_source_statistics_give_the_original_output(kind):
    model = build(kind)
    batch = as_input(model, stream_data()[0][30])
    tolerance = {"float16": 0.05, "bfloat16": 0.3}.get(kind, 1e-5)
    with torch.no_grad():
        expected = logits_of(model(batch))
    torch.testing.assert_close(driftwise.adapt(model, "source")(batch), expected, atol=tolerance, rtol=0)
    if kind not in NO_BATCH_NORM:
        wrapped = driftwise.adapt(model, "alpha_bn", alpha=0)
        torch.testing.assert_close(wrapped(batch), expected, atol=tolerance, rtol=0)
        assert not torch.allclose(driftwise.adapt(model, "bn1")(batch), expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["timm fused activation", "subclass", "3-d batch norm", "1-d batch norm", "sync"])
def test_bn1_equals_torchs_training_mode(kind):
    model, batch = MODELS[kind]().eval(), stream_data()[0][30]
    torch.testing.assert_close(driftwise.adapt(model, "bn1")(batch), model.train()(batch))


def test_frozen_batch_norm_adapts_like_the_ordinary_kind():
    frozen, ordinary = with_norms(torchvision.ops.FrozenBatchNorm2d).double(), trained_net(torch.float64)
    frozen.load_state_dict(ordinary.state_dict())
    ours, theirs = (driftwise.adapt(model, "tent", lr=0.01) for model in (frozen, ordinary))
    for batch in stream_data(torch.float64)[0][27:32]:
        torch.testing.assert_close(ours(batch), theirs(batch))
    torch.testing.assert_close(ours.export()(batch), theirs.export()(batch))
    assert dict(ours.export().named_buffers()).keys() == dict(frozen.named_buffers()).keys()


def test_a_single_image_keeps_its_class_through_a_1d_batch_norm():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)).eval()
    x = torch.randn(1, 4)
    for method in ("bn1", "tent", "alpha_bn", "artta"):
        torch.testing.assert_close(driftwise.adapt(model, method)(x), model(x))


def test_half_precision_accumulates_updates_too_small_for_its_type():
    adapter = driftwise.adapt(trained_net().bfloat16(), "tent", lr=1e-5)
    before = adapter.network.model.bn1.weight.clone()
    adapter(stream_data(torch.bfloat16)[0][0])
    assert (adapter.network.model.bn1.weight != before).all()
    assert adapter.export().bn1.weight.dtype == torch.bfloat16


def test_multi_label_tent_minimises_each_labels_own_entropy():
    model, batch = trained_net(torch.float64), stream_data(torch.float64)[0][30]
    adapter = driftwise.adapt(model, "tent", multilabel=True, optimizer="sgd", lr=0.1)
    adapter(batch)
    torch.distributions.Bernoulli(logits=model.train()(batch)).entropy().mean().backward()
    torch.testing.assert_close(adapter.export().bn2.bias, model.bn2.bias - 0.1 * model.bn2.bias.grad)


@pytest.mark.parametrize("kind", ["timm fused activation", "transformers vit", "weight norm", "frozen", "one logit"])
def test_unusual_models_can_be_captured_copied_and_saved(kind):
    trial = driftwise.checks.Trial("tent", {"optimizer": "sgd"}, build(kind), stream_data()[0][:2])
    for check in ("can_be_captured", "copies", "resumes", "exports", "leaves_the_caller_alone"):
        assert driftwise.checks.CHECKS[check](trial) is None


def test_masked_rows_and_views_equal_separate_batches():
    network, batches = Network(trained_net(torch.float64), BatchStatistics), stream_data(torch.float64)[0][25:29]
    kept = torch.arange(10) % 3 > 0
    torch.testing.assert_close(network(batches[0], mask=kept)[kept], network(batches[0][kept]))
    torch.testing.assert_close(network(batches.flatten(0, 1), views=4), torch.cat([network(x) for x in batches]))


def test_says_what_it_adapts_and_takes_a_selection():
    assert str(driftwise.adapt(trained_net(), "tent").describe()) == (
        "tent adapts the statistics of 3 layers, and trains 72 of 2,965 parameters in 3 layers."
    )
    adapter = driftwise.adapt(model := trained_net(), "cotta", layers=["conv3", "fc"], augment=False)
    adapter(stream_data()[0][0])
    assert adapter.describe().trained_layers == ("conv3", "fc")
    assert torch.equal(adapter.student.model.conv1.weight, model.conv1.weight)


@pytest.mark.parametrize(
    ("make", "method", "options", "message"),
    [
        (trained_net, "tent", {"layers": "bn9"}, "no parameters under 'bn9'. Its parts are: conv1, bn1"),
        (trained_net, "tent", {"layers": "fc"}, "has none in fc"),
        (trained_net, "lame", {"features": "pool"}, "no module 'pool'"),
        (lambda: nn.Sequential(nn.Conv2d(3, 5, 12)), "lame", {}, "features="),
        (lambda: torch.jit.script(trained_net()), "tent", {}, "TorchScript"),
        (lambda: trained_net().state_dict(), "tent", {}, "must be a torch.nn.Module"),
        (lambda: nn.LazyLinear(3), "source", {}, "lazy"),
    ],
)
def test_refusals_name_the_remedy(make, method, options, message):
    with warnings.catch_warnings(action="ignore"), pytest.raises(DriftwiseError, match=message):
        driftwise.adapt(make(), method, **options)


class NormalisesInPlace(nn.Sequential):
    def forward(self, x):
        return super().forward(x.sub_(0.1))


def test_a_model_that_changes_its_input_does_so_once():
    batch = stream_data()[0][0]
    given, adapter = batch.clone(), driftwise.adapt(NormalisesInPlace(trained_net()), "cotta", confidence_threshold=0)
    torch.testing.assert_close(adapter(given), driftwise.adapt(trained_net(), "bn1")(batch - 0.1))
    assert torch.equal(given, batch)


def test_a_final_softmax_and_a_model_under_no_grad_are_named():
    batch = stream_data()[0][0]
    with pytest.warns(driftwise.DriftwiseWarning, match="leave out the final softmax"):
        driftwise.adapt(nn.Sequential(trained_net(), nn.Softmax(1)), "tent")(batch)
    for method in ("tent", "sar"):
        with pytest.raises(DriftwiseError, match="No gradient reaches"):
            driftwise.adapt(Returning(torch.Tensor.detach), method)(batch)
    with pytest.raises(DriftwiseError, match="type cannot change"):
        driftwise.adapt(trained_net(), "tent").half()
