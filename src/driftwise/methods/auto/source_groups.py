"""The source images by class, for measuring how far one class alone moves a statistic."""

import torch
from torch import Tensor

_MOST_GROUPS = 50
"""The commonest classes, whose effect on each layer is kept. It bounds the size of the state."""
_IMAGES_TO_KNOW_A_CLASS = 20
"""With fewer, a class's effect on the layers is mostly sampling noise."""


class Groups:
    """All images, and then those of each of the commonest classes.

    A class with one or two images looks as unusual as they do, which errs on the side of caution.
    """

    def __init__(self, labels: Tensor, share_used: float) -> None:
        counts = labels.sum(0) if labels.ndim == 2 else labels.bincount()
        order = counts.argsort(descending=True, stable=True)[:_MOST_GROUPS]
        self.classes = order[counts[order] > 0]
        # The classes whose effect can be measured, and found again by the predictions.
        self.known = order[(counts[order] * share_used >= _IMAGES_TO_KNOW_A_CLASS) & (labels.ndim == 1)]

    def members(self, labels: Tensor) -> Tensor:
        """(images, groups): whether each image is in each group."""
        of_class = labels[:, self.classes] > 0 if labels.ndim == 2 else labels[:, None] == self.classes
        return torch.cat([of_class.new_ones(len(labels), 1), of_class], 1)

    @staticmethod
    def means(values: Tensor, members: Tensor) -> Tensor:
        members = members[:, members.any(0)].to(values.dtype)
        return torch.tensordot((members / members.sum(0)).T, values, 1)
