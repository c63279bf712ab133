import torch
from dense_models import NAMES, backbone, build, pictures, tokenizer
from torch import nn
from torch.nn import functional as F

import driftwise


def test_gives_clips_own_logits_and_loads_without_the_tokenizer(tmp_path):
    model, x = build("clip"), pictures(6)
    expected = model(tokenizer([f"a {name}" for name in NAMES]), x).logits_per_image
    adapter = driftwise.adapt(model, classes=NAMES, tokenizer=tokenizer, prompt="a {}")
    torch.testing.assert_close(adapter.export()(x), expected)
    assert adapter(x).shape == (6, 3) and adapter.task.name == "zero_shot"
    adapter.save(tmp_path / "state")
    assert torch.equal(driftwise.load(tmp_path / "state", model)(x / 2), adapter(x / 2))
    assert hasattr(model, "text_model") and not hasattr(adapter.export().model, "text_model")


def test_takes_a_tokenizer_of_transformers():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 1, "cat": 5, "big": 6, "dog": 7, "end": 127}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    ours = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    model, x = build("clip"), pictures(2)
    expected = model(**ours(["cat end", "big dog end"], padding=True, return_tensors="pt"), pixel_values=x)
    adapter = driftwise.adapt(model, "source", classes=["cat", "big dog"], tokenizer=ours, prompt="{} end")
    torch.testing.assert_close(adapter(x), expected.logits_per_image)


def test_text_features_are_computed_once():
    texts = []

    class OpenClip(nn.Module):
        def __init__(self):
            super().__init__()
            self.visual, self.token_embedding = backbone(), nn.Embedding(128, 8)

        def encode_image(self, x):
            return self.visual(x).mean((2, 3))

        def encode_text(self, tokens):
            texts.append(tokens)
            return self.token_embedding(tokens).mean(1)

    model, x = OpenClip().eval(), pictures(6)
    adapter = driftwise.adapt(model, "source", classes=tokenizer(NAMES))
    logits = [adapter(x), adapter(x)]
    assert len(texts) == 1
    expected = 100 * F.normalize(model.encode_image(x)) @ F.normalize(model.encode_text(texts[0])).T
    torch.testing.assert_close(logits[1], expected, atol=1e-4, rtol=0)
