"""The plainest correction: the source's mean colour and contrast, which undoes dusk, haze and a tint."""

import math

import torch
from torch import Tensor, nn

from driftwise.core.input.sampling import cosines
from driftwise.core.state import Stored
from driftwise.methods.auto.stage import InputStage, Setting, Shift

LARGEST_LOG_GAIN = math.log(16)
"""More would mostly amplify the rounding of 8-bit pixels."""
_PLAIN_LOG_GAIN = math.log(2)
"""No change of content halves the contrast of a whole stream."""


class Colour(InputStage):
    """Contrast is scaled about each image's own mean, so an error in the stream's mean is not amplified."""

    name, title = "colour", "colour and contrast"
    stored = Stored("acts", "offset", "log_gain")

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        shapes = setting.shapes
        self.offset = nn.Buffer(shapes.zeros(shapes.input[0]))
        self.log_gain = nn.Buffer(shapes.zeros())
        self.colours = nn.Buffer(cosines(shapes.input[0]).to(self.offset), persistent=False)

    def learn(self, shift: Shift) -> None:
        self.offset.copy_(-shift.colour)
        self.log_gain.copy_(shift.contrast.clamp(max=LARGEST_LOG_GAIN))
        self.derive()

    def derive(self) -> None:
        self.acts.copy_(self.offset.abs().sum() + self.log_gain > 0)

    def is_plainly_needed(self) -> Tensor:
        return self.log_gain > _PLAIN_LOG_GAIN

    def forward(self, x: Tensor, colour: Tensor) -> Tensor:
        offset = (self.offset - colour * self.log_gain.expm1()) @ self.colours
        return torch.addcmul(offset[..., None, None], x, self.log_gain.exp())
