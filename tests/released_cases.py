"""The models and streams behind the kept states of `auto`. Earlier releases adapted to these, so never edit them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scenes
import tiny
import torch
from torch import Tensor, nn

ADAPTED_IMAGES = 400
"""The states were saved after this many images, in batches of 10. Dense ones were saved after 40 single frames."""
ADAPTED_FRAMES = 40


class Case(NamedTuple):
    model: nn.Module
    source: object
    shifted: Callable[[int], tuple[Tensor, Tensor]]
    """The stream's first images and their labels."""


def laps(images, labels):
    def first(count):
        draws = np.random.RandomState(0)
        rows = np.concatenate([draws.permutation(len(labels)) for _ in range(count // len(labels) + 1)])[:count]
        return images[rows], labels[rows]

    return first


def tiny_part(batches):
    return tuple(part[batches].flatten(0, 1) for part in tiny.stream_data())


def noisy():
    return Case(tiny.trained_net(), tiny.source_data(), laps(*tiny_part(slice(14, 27))))


def dark():
    return Case(tiny.trained_net(), tiny.source_data(), laps(*tiny_part(slice(27, 40))))


def without_source():
    return dark()._replace(source=None)


def two_classes():
    model, head = tiny.trained_net(), nn.Linear(16, 2)
    head.load_state_dict({name: tensor[3:] for name, tensor in model.fc.state_dict().items()})
    model.fc = head
    source, shown = ((x[y >= 3], y[y >= 3] - 3) for x, y in (tiny.source_data(), tiny_part(slice(27, 40))))
    return Case(model, source, laps(*shown))


def moved_classes():
    """Features alone, which only class means can follow."""
    draws = np.random.RandomState(0)
    means, labels = torch.from_numpy(draws.randn(5, 32)).float(), torch.arange(600) % 5
    rows = means[labels] + 1.2 * torch.from_numpy(draws.randn(600, 32)).float()
    head = nn.Linear(32, 5)
    head.load_state_dict({"weight": means, "bias": (-means.double().square().sum(1) / 2).round()})
    shifted = rows[300:] + 0.6 * (means[0] - means[1:].mean(0))
    return Case(nn.Sequential(head).eval(), (rows[:300], labels[:300]), laps(shifted, labels[300:]))


def scene_frames(numbers, gain):
    """At 168×224, which is large enough to be described from a sample of its pixels."""
    shown = [scenes.scene(3 * number, gain) for number in numbers]
    images = torch.stack([torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 for image, _, _ in shown])
    masks = torch.stack([torch.from_numpy(mask).long() for _, mask, _ in shown])
    return tuple(part.repeat_interleave(7, -1).repeat_interleave(7, -2) for part in (images, masks))


def dense(kind):
    return Case(kind().eval(), scene_frames(range(2, 22), 1.0)[0], laps(*scene_frames(range(22, 42), 0.2)))


CASES = {
    "noisy": noisy,
    "dark": dark,
    "without_source": without_source,
    "two_classes": two_classes,
    "moved_classes": moved_classes,
    "segmenter": lambda: dense(scenes.Segmenter),
    "detector": lambda: dense(scenes.Detector),
}


@torch.no_grad()
def accuracy(predict, images, labels):
    """In %: of the images, of the objects' pixels, or of the three objects that each scene has."""
    if labels.ndim == 1:
        return 100 * (torch.cat([predict(x) for x in images.split(10)]).argmax(1) == labels).float().mean().item()
    answers = [predict(x) for x in images.split(1)]
    if isinstance(answers[0], list):
        return 100 * sum(len(found["labels"]) for (found,) in answers) / (3 * len(answers))
    return 100 * (torch.cat(answers).argmax(1) == labels)[labels > 0].float().mean().item()
