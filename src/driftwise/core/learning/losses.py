"""Losses with one value an image. Logits for several labels, pixels or boxes give the mean over those."""

from torch import Tensor
from torch.nn import functional as F


def per_image(values: Tensor) -> Tensor:
    return values if values.ndim == 1 else values.flatten(1).mean(1)


def soft_cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    return per_image(-(probabilities * logits.log_softmax(-1)).sum(-1))


def entropy(logits: Tensor) -> Tensor:
    return soft_cross_entropy(logits, logits.softmax(-1))


def symmetric_cross_entropy(a: Tensor, b: Tensor) -> Tensor:
    return 0.5 * (soft_cross_entropy(a, b.softmax(-1)) + soft_cross_entropy(b, a.softmax(-1)))


def one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    """`labels` as probabilities over the classes of `logits`. F.one_hot would read them back to check their range."""
    return logits.new_zeros(*labels.shape, logits.shape[-1]).scatter(-1, labels[..., None], 1.0)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return soft_cross_entropy(logits, one_hot(labels, logits))


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the rows in `mask`; zero, with a zero gradient, if there are none."""
    rows = mask.view(-1, *[1] * (values.ndim - 1))
    return values.where(rows, 0.0).sum(0) / mask.sum().clamp(min=1)


def cosine_table(a: Tensor, b: Tensor) -> Tensor:
    """The cosine between every row of `a` and every row of `b`."""
    return F.normalize(a, dim=1) @ F.normalize(b, dim=1).T
