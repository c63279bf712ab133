import pytest
import torch
from tiny import source_data, trained_net
from torch import nn

import driftwise
from driftwise.cli import main

X = source_data()[0][:4]


class Returning(nn.Module):
    def __init__(self, form=lambda features, logits: (logits, features[:, :3])):
        super().__init__()
        self.body, self.form = trained_net(), form
        self.head, self.body.fc = self.body.fc, nn.Identity()

    def forward(self, x):
        return self.form(features := self.body(x), self.head(features))


@pytest.mark.parametrize(
    "form",
    [
        lambda features, logits: (features, logits),
        lambda features, logits: [logits.argmax(1), features[..., None, None], logits],
        lambda features, logits: (logits.sigmoid(), logits),
        lambda features, logits: {"embedding": features, "odds": logits.softmax(1), "raw": logits},
        lambda features, logits: {"embedding": features, "logits": logits},
    ],
)
def test_the_logits_are_found_and_no_output_vanishes_unsaid(form):
    with pytest.warns(driftwise.DriftwiseWarning, match="several outputs.*leaves the others out"):
        assert torch.allclose(driftwise.adapt(Returning(form).eval(), "source")(X), trained_net()(X), atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_another_output_can_be_chosen_and_the_choice_is_saved(tmp_path):
    model = Returning(lambda features, logits: {"kind": logits, "colour": features[:, :3] - 1}).eval()
    driftwise.adapt(model, "source", scores="colour").save(tmp_path / "a.state")
    assert torch.allclose(driftwise.load(tmp_path / "a.state", model)(X), model(X)["colour"])
    with pytest.raises(driftwise.DriftwiseError, match="kind of size 5, colour of size 3"):
        driftwise.adapt(model, scores="color")(X)


def test_a_segmenter_keeps_its_other_outputs():
    class Both(nn.Sequential):
        def forward(self, x):
            return (logits := super().forward(x)).softmax(1), logits

    model = Both(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval()
    with pytest.warns(driftwise.DriftwiseWarning, match="taken from 1. The others come back"):
        answer = driftwise.adapt(model)(X)
    assert all(torch.allclose(*pair, atol=1e-5) for pair in zip(answer, model(X), strict=True))


def test_the_commands_take_the_choice(tmp_path, capsys):
    flags = ["export", "--model", f"{__file__}:Returning", "--size", "12", "--out", str(tmp_path / "a.safetensors")]
    assert main([*flags, "--scores", "2"]) == 1 and "no output '2'" in capsys.readouterr().err
    assert main([*flags, "--scores", "1"]) == 0
    assert driftwise.models.load_model(f"{__file__}:Returning", tmp_path / "a.safetensors", scores=1).num_classes == 3
