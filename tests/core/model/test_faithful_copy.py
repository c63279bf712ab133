"""What is adapted is the user's model, whatever is bound to the original or cached from its weights."""

import functools
import types

import pytest
import timm
import torch
from tiny import TinyNet, stream_data, trained_net
from torch import nn

import driftwise
from driftwise import DriftwiseError

BATCHES = stream_data()[0][28:31]


def decorated(model):
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)


def in_a_script(model):
    exec("old = model.forward\nmodel.forward = lambda x: old(x)", {"model": model})


def as_a_default(model):
    model.conv2.forward = functools.partial(lambda x, old=model.conv2.forward: old(x))


def as_a_method(model):
    old = model.forward
    model.forward = types.MethodType(lambda self, x: old(x), model)


def in_a_hook(model):
    model.fc.register_forward_hook(
        lambda _, inputs, output: nn.functional.linear(*inputs, model.fc.weight, model.fc.bias)
    )


@pytest.mark.parametrize("bind", [decorated, in_a_script, as_a_default, as_a_method, in_a_hook])
def test_what_is_bound_to_the_original_follows_the_copy(bind):
    bind(model := trained_net())
    ours, plain = (
        driftwise.adapt(each, "cotta", augment=False, teacher_momentum=0.5) for each in (model, trained_net())
    )
    for batch in BATCHES:
        ours = ours.copy()
        assert torch.equal(ours(batch), plain(batch))
    assert torch.equal(ours.export()(batch), plain.export()(batch))
    assert torch.equal(model(batch), trained_net()(batch))


def test_a_copy_that_reaches_the_original_is_refused_before_it_can_change_that():
    model = trained_net().train()

    class Reaching(TinyNet):
        def forward(self, x):
            return self.fc(model.bn3(self.conv3(self.conv2(self.conv1(x)))).mean((2, 3)))

    model.__class__ = Reaching
    with pytest.raises(DriftwiseError, match="still uses the original's 'bn3"):
        driftwise.adapt(model, "bn1")(BATCHES[0])
    assert model.bn3.num_batches_tracked == trained_net().bn3.num_batches_tracked


class Forgetful(nn.Sequential):
    scale = 1

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "scale"}

    def forward(self, x):
        return super().forward(x) * self.scale


def test_a_copy_that_gives_another_output_is_refused():
    model = Forgetful(trained_net()).eval()
    model.scale = 2
    with pytest.raises(DriftwiseError, match="gives another output"):
        driftwise.adapt(model, "bn1")(BATCHES[0])


def test_the_user_may_go_on_changing_their_model():
    adapter = driftwise.adapt(model := trained_net(), "source")
    model.fc.bias.data.add_(1)
    assert torch.equal(adapter(BATCHES[0]), trained_net()(BATCHES[0]))


class Lazy(nn.Linear):
    kept = None

    def forward(self, x):
        if self.kept is None:
            self.kept = self.weight.T * 1
        return x @ self.kept + self.bias


class OnEval(Lazy):
    def train(self, mode=True):
        self.kept = self.weight.detach().T * 1
        return super().train(mode)

    def forward(self, x):
        return x @ self.kept + self.bias


class Property(nn.Linear):
    @functools.cached_property
    def kept(self):
        return self.weight.T * 1

    forward = OnEval.forward


@pytest.mark.parametrize("kind", [Lazy, Property])
def test_a_cache_follows_the_weights(kind):
    model = trained_net()
    model.fc.__class__ = kind
    with torch.no_grad():
        model(BATCHES[0])
    ours, plain = (
        driftwise.adapt(each, "cotta", augment=False, teacher_momentum=0.5) for each in (model, trained_net())
    )
    for batch in BATCHES:
        torch.testing.assert_close(ours(batch), plain(batch), atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.export()(batch), plain.export()(batch), atol=1e-4, rtol=0)


def test_a_cache_that_eval_fills_follows_too():
    model = trained_net()
    model.fc.__class__ = OnEval
    adapter = driftwise.adapt(model.eval(), "cotta", augment=False, restore_prob=0)
    adapter(BATCHES[0])
    adapter.teacher.model.fc.weight.zero_()
    assert not adapter.export().fc.kept.any()


def test_training_a_weight_that_is_never_read_is_refused():
    class Once(nn.Linear):
        forward = OnEval.forward

    model = trained_net()
    model.fc.__class__, model.fc.kept = Once, model.fc.weight.detach().T.clone()
    with pytest.raises(DriftwiseError, match=r"reads its attribute 'kept' and never the weight 'fc\.weight'"):
        driftwise.adapt(model, "cotta")(BATCHES[0])


@torch.no_grad()
def test_levits_attention_biases_follow_the_teacher():
    attention = timm.models.levit.Attention(16, 4, 2, resolution=3)
    model, x = trained_net(), BATCHES[0]
    model.bn3 = nn.Sequential(nn.Flatten(2), Transposed(attention), nn.Unflatten(2, (3, 3)))
    adapter = driftwise.adapt(model.eval(), "cotta", augment=False, lr=0.1, teacher_momentum=0, monitor=True)
    assert adapter(x).isfinite().all()
    adapter.teacher.model.bn3[1].inner.attention_bias_cache["cpu"] = torch.zeros(2, 9, 9)
    adapter.teacher.model.bn3[1].inner.attention_biases.fill_(1)
    assert adapter.export().bn3[1].inner.get_attention_biases(x.device).eq(1).all()


class Transposed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x.transpose(1, 2)).transpose(1, 2)
