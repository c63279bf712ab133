"""Models that end in a sigmoid or a softmax adapt as they would without it."""

import warnings

import pytest
import torch
from dense_models import build, pictures
from tiny import source_data, stream_data, trained_net
from torch import nn

import driftwise


class Ending(nn.Module):
    def __init__(self, net, end):
        super().__init__()
        self.net, self.end = net, end

    def forward(self, x):
        return self.end(self.net(x))


def odds(logits):
    return logits[:, :1] - logits[:, 1:2]


@pytest.mark.parametrize(
    ("head", "activation", "form", "options"),
    [
        (odds, torch.sigmoid, lambda scores: scores[:, 0], {}),
        (odds, lambda x: 1 / (1 + (-x).exp()), lambda scores: {"probs": scores, "other": None}, {}),
        (torch.clone, torch.sigmoid, lambda scores: (scores, None), {"multilabel": True}),
        (torch.clone, lambda x: x.softmax(1), lambda scores: scores[..., None, None], {}),
    ],
)
def test_a_classifier(head, activation, form, options):
    net, options = trained_net(torch.float64), {"lr": 0.1, "optimizer": "sgd", **options}
    plain = driftwise.adapt(Ending(net, head), "tent", **options)
    ending = driftwise.adapt(Ending(net, lambda x: form(activation(head(x)))), "tent", **options)
    with pytest.warns(driftwise.DriftwiseWarning, match="returns probabilities"):
        for batch in stream_data(torch.float64)[0][28:31]:
            logits, probabilities = plain(batch), ending(batch)
    torch.testing.assert_close(probabilities, activation(logits))
    ours, theirs = ending.task.row(probabilities[:1], None), plain.task.row(logits[:1], None)
    assert ours["prediction"] == theirs["prediction"]
    assert ours["confidence"] == pytest.approx(theirs["confidence"], abs=1e-4)


@pytest.mark.filterwarnings("ignore::driftwise.DriftwiseWarning")
@pytest.mark.parametrize(("head", "activation"), [(odds, nn.Sigmoid()), (torch.clone, nn.Softmax(1))])
def test_auto_and_assess_see_the_same_model(head, activation):
    images, dark = source_data(torch.float64)[0][:60], stream_data(torch.float64)[0][27:33]
    models = [Ending(trained_net(torch.float64), end) for end in (head, lambda x: activation(head(x)))]
    plain, ending = (driftwise.adapt(model, source=images) for model in models)
    for batch in dark:
        torch.testing.assert_close(ending(batch), activation(plain(batch)), atol=1e-3, rtol=0)
    plain, ending = (driftwise.assess(model, source=images, data=dark.flatten(0, 1)) for model in models)
    assert ending.disagreement == plain.disagreement
    assert ending.frozen_accuracy == pytest.approx(plain.frozen_accuracy, abs=1)


@pytest.mark.parametrize(("kind", "activation"), [("one channel", nn.Sigmoid()), ("tensor", nn.Softmax(1))])
def test_a_segmenter(kind, activation):
    plain, ending = (driftwise.adapt(Ending(build(kind), end), "tent", lr=0.1) for end in (torch.clone, activation))
    with pytest.warns(driftwise.DriftwiseWarning, match="returns probabilities"):
        for x in pictures(2).split(1):
            torch.testing.assert_close(ending(x), activation(plain(x)), atol=1e-3, rtol=0)


def test_logits_that_happen_to_lie_between_0_and_1_stay_logits():
    net = trained_net()
    net.fc.weight.data.mul_(1e-3)
    net.fc.bias.data.fill_(0.2)
    with warnings.catch_warnings(action="error"):
        adapter = driftwise.adapt(net, "source")
        logits = adapter(stream_data()[0][0])
    assert logits.min() > 0 and logits.max() < 1 and adapter.task.activation is None


def test_a_model_that_returns_decisions_is_refused():
    with pytest.raises(driftwise.DriftwiseError, match="leave out the final argmax"):
        driftwise.adapt(Ending(trained_net(), lambda x: x.argmax(1)))(stream_data()[0][0])
