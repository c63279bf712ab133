"""What a stage of `auto` is: one part of the correction, which it calibrates, learns, applies and exports itself."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from driftwise.core.input.sampling import Spectrum
from driftwise.core.model.probing import Shapes
from driftwise.methods.auto.aligned_layers import Layers


@dataclass(frozen=True)
class Setting:
    """What the model offers, and what else the stages have to work with."""

    shapes: Shapes
    answer: tuple[int, ...]
    """The shape of a classifier's logits for one image."""
    dense: bool
    has_source: bool
    knows_pictures: bool
    """Whether the input is pictures, and there are some to compare them with."""
    head: str | None
    """The layer whose input is the features. Without one, a classifier's logits stand for them."""
    layers: Layers
    label_memory: bool


class SourceSummary(NamedTuple):
    """What was measured on each source image."""

    labels: Tensor
    members: Tensor
    """(images, groups): whether it is in each of the `Groups`."""
    logits: Tensor
    features: Tensor
    contrasts: Tensor
    """What `Overlay` measures."""
    spectrum: Spectrum | None


class Shift(NamedTuple):
    """How the recent pictures differ from the source's, beyond what chance and their classes explain."""

    colour: Tensor
    amplitude: Tensor
    """(channels, bands, bands), as logarithms."""
    contrast: Tensor
    """The logarithm of the factor that would bring it back to the source's, 0 or more."""


class Stage(nn.Module):
    name: ClassVar[str]
    """In a state file."""
    title: ClassVar[str]
    """For the user."""

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.acts = nn.Buffer(setting.shapes.zeros(dtype=torch.bool))
        """Whether applying the stage would change anything."""

    @staticmethod
    def suits(setting: Setting) -> bool:
        raise NotImplementedError

    def calibrate(self, source: SourceSummary) -> None:
        """Called once, if there is source data."""

    def forget(self, kept: Tensor) -> None:
        """The input has changed, and only this share of the evidence still holds."""

    def derive(self) -> None:
        """Compute `acts` and all else that is applied to each frame, from what has been learnt."""

    def fold_into(self, model: nn.Module) -> None:
        """Write the stage's part into an ordinary model, as far as that can hold it."""

    export_note: ClassVar[str | None] = None
    """What is lost by that."""


class InputStage(Stage):
    """Changes the images, in place of the input stages before it. The audit decides whether it is applied."""

    @staticmethod
    def suits(setting: Setting) -> bool:
        return setting.knows_pictures

    def learn(self, shift: Shift) -> None:
        raise NotImplementedError

    def forward(self, x: Tensor, colour: Tensor) -> Tensor:
        """`colour` is each image's own mean."""
        raise NotImplementedError

    def is_plainly_needed(self) -> Tensor:
        """Whether the shift is so large that the stage is applied until the audit objects."""
        return torch.zeros_like(self.acts)

    offset: Tensor
    log_gain: Tensor
    """Of all frequencies, or of each channel and band. With `offset`, it is what an export folds into the model."""
    export_note = (
        "auto's correction of the input is folded only roughly, into the first convolution and the normalisation "
        "layers. `driftwise export --adaptive` keeps all of it."
    )


class AnswerStage(Stage):
    """Changes a classifier's logits. That needs no pass, so it judges for itself whether it helps."""

    gives_context: ClassVar[bool] = False
    """Whether its change is evidence from the preceding images, and not a better reading of this one."""

    def learn(self, logits: Tensor, features: Tensor, novelty: Tensor, usable: Tensor) -> None:
        """From a block of images that have been answered."""
        raise NotImplementedError

    def forward(self, logits: Tensor, features: Tensor, usable: Tensor, foreign: Tensor) -> Tensor:
        raise NotImplementedError


def ramp(x: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start` and 1 from `end` on, so that a stage fades in with its evidence."""
    return ((x - start) / (end - start)).clamp(0.0, 1.0)
