"""The masks of Cityscapes and ACDC as they are downloaded, whose numbers are not those that models are trained on."""

from pathlib import Path

import numpy as np

from driftwise.data.annotations import USUALLY_IGNORED


def has_label_ids(mask: Path) -> bool:
    return mask.stem.endswith("_labelIds")


def scored_classes() -> dict[int, str]:
    """The 19 names, by their label ids and in the order of their training ids."""
    from torchvision.datasets import Cityscapes

    return {each.id: each.name for each in Cityscapes.classes if not each.ignore_in_eval}


def train_ids(label_ids: np.ndarray) -> np.ndarray:
    table, scored = np.full(256, USUALLY_IGNORED), scored_classes()
    table[list(scored)] = range(len(scored))
    return table[label_ids.clip(max=255)]
