"""A small kernel that also gives the input the source's power spectrum, which undoes noise and some blur."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.input.sampling import BANDS, bands, cosines
from driftwise.core.state import Stored
from driftwise.methods.auto.colour import LARGEST_LOG_GAIN
from driftwise.methods.auto.stage import InputStage, Setting, Shift

_SHORTEST_REACH, _LONGEST_REACH = 2, 7
"""Pixels to each side. A small image can afford a wide kernel, and a large one costs too much with more than 5×5."""
_RESTORED_DETAIL, _RESTORED_ALONE = 0.5, 0.7
"""Missing detail may be lost and not just faint, so only a share is restored. It is larger where no layer's statistics
can make up for the rest."""
_PLAIN_NOISE = math.log(5)
"""No change of content gives a whole stream five times the source's power in a band."""
_FREQUENCIES = 32


class _Axis(nn.Module):
    """Along one side: from bands to frequencies, and from a response at those to the nearest symmetric kernel."""

    def __init__(self, side: int, reach: int) -> None:
        super().__init__()
        count = min(side, _FREQUENCIES)
        frequencies = math.pi * torch.arange(count, dtype=torch.float64)[:, None] / count
        responses = torch.cos(frequencies * torch.arange(-reach, reach + 1))
        # Pictures have most of their power at low frequencies, so errors count most there.
        weights = (frequencies + math.pi / (2 * reach + 1)).reciprocal()
        self.bands = nn.Buffer(bands(count), persistent=False)
        self.taps = nn.Buffer((weights * responses).pinverse(1e-9) * weights.T, persistent=False)


class InputFilter(InputStage):
    name, title = "filter", "a filter against noise and blur"
    stored = Stored("acts", "offset", "log_gain", "kernel", "mean_gain")

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        shapes = setting.shapes
        channels, *sides = shapes.input
        side = min(sides)
        self.restored = _RESTORED_DETAIL if setting.layers.stored else _RESTORED_ALONE
        self.reach = min(max(32 * _LONGEST_REACH // side, _SHORTEST_REACH), _LONGEST_REACH, side // 2 - 1)
        self.offset = nn.Buffer(shapes.zeros(channels))
        self.log_gain = nn.Buffer(shapes.zeros(channels, BANDS, BANDS))
        self.kernel = nn.Buffer(shapes.zeros(channels, 1, *[2 * self.reach + 1] * 2))
        self.mean_gain = nn.Buffer(shapes.zeros(channels))
        self.colours = nn.Buffer(cosines(channels).to(self.offset), persistent=False)
        self.rows, self.columns = (_Axis(each, self.reach).to(self.offset) for each in sides)
        self.derive()

    def learn(self, shift: Shift) -> None:
        self.offset.copy_(-shift.colour)
        excess = shift.amplitude + shift.contrast
        # Added power is taken for noise, and gets Wiener's gain: the ratio of the powers, not of the amplitudes.
        log_gain = shift.contrast - 2 * excess.clamp(min=0)
        # Detail is restored in brightness alone, where most of it is.
        log_gain[0] -= self.restored * excess[0].clamp(max=0)
        self.log_gain.copy_(log_gain.clamp(max=LARGEST_LOG_GAIN))
        self.derive()

    def derive(self) -> None:
        rows, columns = self.rows, self.columns
        kernels = rows.taps @ (rows.bands @ self.log_gain @ columns.bands.T).exp() @ columns.taps.T
        self.kernel.copy_(kernels[:, None])
        self.mean_gain.copy_(kernels.sum((1, 2)))
        self.acts.copy_(self.log_gain.abs().sum() > 0)

    def is_plainly_needed(self) -> Tensor:
        return self.log_gain[0].diagonal().amin(0) < -_PLAIN_NOISE

    def forward(self, x: Tensor, colour: Tensor) -> Tensor:
        offset = torch.addcmul(self.offset + colour, colour, self.mean_gain, value=-1)
        colours = self.colours.expand(x.shape[0], -1, -1)
        mixed = F.pad(colours.bmm(x.flatten(2)).view(x.shape), [self.reach] * 4, "reflect")
        return colours.mT.bmm(self._convolved(mixed).add_(offset[..., None])).view(x.shape)

    def _convolved(self, padded: Tensor) -> Tensor:
        """(images, channels, pixels). A CPU filters eight channels at a time, so strips of the image stand for more."""
        height = padded.shape[2] - 2 * self.reach
        kernel: Tensor = self.kernel
        if not torch.compiler.is_exporting() and (strips := math.gcd(height, 8)) > 1:
            padded = padded.unfold(2, height // strips + 2 * self.reach, height // strips).mT.flatten(1, 2)
            kernel = kernel.repeat_interleave(strips, 0)
        return F.conv2d(padded, kernel, groups=len(kernel)).reshape(padded.shape[0], len(self.kernel), -1)
