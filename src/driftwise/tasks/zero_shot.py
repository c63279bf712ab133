"""Making a classifier of a CLIP-style model and the names of its classes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.errors import DriftwiseError, require

Tokens = dict[str, list[list[int]]]
"""A row for each class. They are plain lists, so that a state file can hold them and loading needs no tokenizer."""
Classes = Sequence[str] | Tensor | Mapping[str, Any]

PROMPT = "a photo of a {}."
# The image and text encoders' methods in transformers, and in OpenAI's CLIP and OpenCLIP.
_ENCODERS = (("get_image_features", "get_text_features"), ("encode_image", "encode_text"))
_TEXT_TOWER = ("text_model", "text_projection", "text", "transformer", "token_embedding", "ln_final")


def encoders(model: nn.Module) -> tuple[str, str] | None:
    """The names of the model's two encoders, if it has both."""
    return next((pair for pair in _ENCODERS if all(hasattr(model, name) for name in pair)), None)


def tokenize(model: nn.Module, classes: Classes, tokenizer: Callable[..., Any] | None, prompt: str) -> Tokens:
    """The tokens of each class's prompt. `classes` may be tokens already."""
    tokens: Any = classes
    if not isinstance(classes, Tensor | Mapping):
        names = [] if isinstance(classes, str) else list(classes)
        if len(set(map(str, names))) < max(len(names), 2) or not all(isinstance(name, str) for name in names):
            raise DriftwiseError("classes= must be a list of two or more different names, such as ['cat', 'dog'].")
        if "{}" not in prompt:
            raise DriftwiseError(f"The prompt {prompt!r} has no place for the class's name. Mark that with {{}}.")
        texts, tokenizer = [prompt.replace("{}", name) for name in names], tokenizer or _own_tokenizer(model)
        if hasattr(tokenizer, "pad_token"):
            if type(model).__name__.startswith("Siglip"):
                # It reads its last position, and was trained on texts in lower case, at full length and with no mask.
                length, texts = getattr(model, "config").text_config.max_position_embeddings, [*map(str.lower, texts)]  # noqa: B009
                tokens = tokenizer(texts, padding="max_length", max_length=length, truncation=True)["input_ids"]
            else:
                tokens = tokenizer(texts, padding=True, truncation=True)
        else:
            tokens = tokenizer(texts)
    named = tokens if isinstance(tokens, Mapping) else {"input_ids": tokens}
    rows = {key: torch.as_tensor(named[key]).tolist() for key in ("input_ids", "attention_mask") if key in named}
    if len({str(row) for row in rows.get("input_ids", [])}) < max(len(rows.get("input_ids", [])), 2):
        raise DriftwiseError("The classes do not each have tokens of their own. Pass the model's own tokenizer=.")
    return rows


def _own_tokenizer(model: nn.Module) -> Any:
    remedy = "The class names must be turned into tokens. Pass the model's tokenizer as tokenizer=."
    if not (origin := getattr(model, "name_or_path", "")):
        raise DriftwiseError(remedy)
    try:
        return require("transformers", "hf").AutoTokenizer.from_pretrained(origin)
    except OSError as error:
        raise DriftwiseError(remedy) from error


class ZeroShotClassifier(nn.Module):
    """The image encoder of `model`, and a linear head that holds the text features. It takes `model` for its own."""

    def __init__(self, model: nn.Module, tokens: Tokens) -> None:
        super().__init__()
        if (names := encoders(model)) is None:
            raise DriftwiseError(
                "classes= is for CLIP-style models, which have get_image_features and get_text_features, or "
                "encode_image and encode_text. Leave it out for a model that has a head of its own."
            )
        self.image_encoder, text_encoder = names
        device = next(model.parameters()).device
        inputs = {key: torch.tensor(rows, device=device) for key, rows in tokens.items()}
        ids = inputs.pop("input_ids")
        with torch.no_grad():
            try:
                text = _unit(getattr(model, text_encoder)(ids, **(inputs if names == _ENCODERS[0] else {})))
            except (IndexError, ValueError, RuntimeError) as error:
                raise DriftwiseError(f"The model fails on the tokens ({error}). Pass its own tokenizer=.") from error
            scale = getattr(model, "logit_scale", None)
            self.head = nn.Linear(text.shape[1], len(text), bias=False, device="meta")
            self.head.weight = nn.Parameter(text * (100.0 if scale is None else scale.exp()), requires_grad=False)
        for name in _TEXT_TOWER:
            if name in model._modules:
                delattr(model, name)
        self.model = model
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(_unit(getattr(self.model, self.image_encoder)(images)))


def _unit(features: Any) -> Tensor:
    return F.normalize(getattr(features, "pooler_output", features), dim=-1)
