"""Judging frames before anything is learnt from them: whether they are blank, stuck or plain noise."""

import torch
from torch import Tensor, nn

from driftwise.core.input.intake import Intake
from driftwise.core.input.sampling import LONGEST_SIDE, Sampler, Spectrum, is_picture
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored

_BLANK_SPAN = 4 / 255
# A model that was trained on images with a lower standard deviation than this, as thermal ones have, sees finer steps.
_USUAL_STD = 0.1
# Of the height and the width. Clocks, logos and bars lie in these margins, and say nothing of the camera's health.
_MARGIN = 1 / 6
# Of `structure`. Static stays below the first, also scaled down. Photographs, even tiny and noisy ones, lie far above.
_NOISE_BELOW, _PICTURES_ABOVE = 3.0, 6.0
# A fine weave or grating has no structure either, but its neighbouring pixels are correlated.
_TEXTURE_ABOVE = 0.35


class Screen(nn.Module):
    """It reads nothing back from the device, so it is the same in a captured step and in an ONNX file."""

    stored = Stored("last_frame", "has_seen_pictures", constant=("longest_side",))

    def __init__(self, shapes: Shapes, intake: Intake, longest: int = LONGEST_SIDE) -> None:
        super().__init__()
        example = shapes.zeros(1, *shapes.input)
        self.last_frame = nn.Buffer(example.new_zeros(()))
        # Some models' ordinary input looks like noise, so none is called that until the input has shown pictures.
        self.has_seen_pictures = nn.Buffer(example.new_zeros((), dtype=torch.bool))
        # Earlier releases measured their source data on whole frames, so their states have a larger one.
        self.longest_side = nn.Buffer(torch.tensor(longest, device=example.device))
        takes_bytes = (255 * intake.std - 1).abs() < 1e-3
        self.blank_span = nn.Buffer(_BLANK_SPAN / intake.std.clamp(min=_USUAL_STD * ~takes_bytes), persistent=False)
        self._channel_axis, self._knows_scale = intake.channel_axis(example), intake.declared
        self._longest = longest
        self.sampler = Sampler(example, longest) if is_picture(example.shape[1:]) else None

    def refresh(self) -> None:
        """Call it once a state has been loaded."""
        self._longest = int(self.longest_side)
        if self.sampler:
            self.sampler = Sampler(self.last_frame.expand(1, *self.sampler.size), self._longest)

    def sampler_for(self, x: Tensor) -> Sampler | None:
        return Sampler(x, self._longest) if self.sampler and self.sampler.size != x.shape[1:] else self.sampler

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Spectrum | None]:
        """For each frame, whether it is blank or stuck, and whether it is noise. And the spectrum, if it has one."""
        blank, noise, spectrum = self.look(x)
        return blank | self._is_stuck(x), noise, spectrum

    def look(self, x: Tensor) -> tuple[Tensor, Tensor, Spectrum | None]:
        """The same, but a frame may repeat."""
        if (sampler := self.sampler_for(x)) is None:
            return (blank := self._is_blank(x, None)), torch.zeros_like(blank), None
        spectrum = sampler.analyse(sample := sampler.sample(x))
        blank = self._is_blank(_without_margins(sample, 2, 3), spectrum)
        self.has_seen_pictures.logical_or_(((spectrum.structure > _PICTURES_ABOVE) & ~blank).all())
        noise = (spectrum.structure < _NOISE_BELOW) & (spectrum.texture < _TEXTURE_ABOVE) & self.has_seen_pictures
        return blank, noise, spectrum

    def _is_stuck(self, x: Tensor) -> Tensor:
        """Whether the batch is one frame over and over. All but a clock's lines count: a small thing may move."""
        x = _without_margins(x, 2) if self.sampler else x
        lines = x[-1].reshape(-1, x.shape[-1])
        down, across = (torch.arange(1, side + 1, dtype=x.dtype, device=x.device).sin() for side in lines.shape)
        checksum = down @ (lines @ across)
        stuck = checksum == self.last_frame
        self.last_frame.copy_(checksum)
        if isinstance(x.shape[0], int) and x.shape[0] == 1:
            return stuck
        return (x == x[:1]).all() & (stuck | (x.new_ones(x.shape[0]).sum() > 1))

    def _is_blank(self, x: Tensor, spectrum: Spectrum | None) -> Tensor:
        if x.ndim < 4 or x[0].numel() == x.shape[self._channel_axis]:
            return x.new_zeros(x.shape[0], dtype=torch.bool)
        channels = x.movedim(self._channel_axis, 1).flatten(2)
        low = channels.amin(2)
        spans = channels.amax(2) - low
        blank = (spans <= self.blank_span).all(1)
        if self._knows_scale or spectrum is None:
            return blank
        # Some models take centred images of a tiny scale. A picture is then wide for its scale, and not noise.
        is_wide = spans.amax(1) > -4 * _BLANK_SPAN * low.amin(1)
        return blank & ~(is_wide & (low.amin(1) < 0) & (spectrum.texture > _TEXTURE_ABOVE))


def _without_margins(x: Tensor, *axes: int) -> Tensor:
    for axis in axes:
        margin = int(_MARGIN * x.shape[axis])
        x = x.narrow(axis, margin, x.shape[axis] - 2 * margin)
    return x
