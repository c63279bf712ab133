"""Judging each frame for `auto`: also whether it repeats a recent scene, and whether it is foreign to the stream."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.input.intake import Intake
from driftwise.core.input.sampling import LAYOUT, LONGEST_PADDED_SIDE, LONGEST_SIDE, Spectrum
from driftwise.core.input.screen import Screen
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.block import BLOCK, Block
from driftwise.methods.auto.overlay import Overlay
from driftwise.methods.auto.window import RECENT_IMAGES, Window

_FOREIGN = 6.0
"""The mean squared deviation from which an image is not of the window's kind. Few of its kind pass 4."""
_FOREIGN_IN_A_ROW = 3
"""One or two such images are an accident. Three are a new condition, and all evidence expires."""
_NEW_BELOW, _REPEAT_ABOVE = 0.7, 0.85
"""Correlations of coarse layouts. Unrelated images rarely reach the first; a shaking camera keeps the second."""
_TELLING_REPEAT = 0.5
"""What a repeat still counts for if each frame holds many samples, or if the source is a fixed scene too."""
_FIXED_ABOVE = 0.95
"""The mean correlation of such a source's layouts with their mean. Pictures of one kind, as X-rays are, stay below."""


class Frames(NamedTuple):
    """The screen's verdict on a batch. The first six have a row for each frame."""

    novelty: Tensor
    """How far the frame counts: from 1 down to 0 for a repeat, and 0 unless it is familiar."""
    familiar: Tensor
    """1 if it is usable and not foreign."""
    foreign: Tensor
    """Whether it is unlike the images in the window, so that the correction does not fit it."""
    colour: Tensor
    power: Tensor
    description: Tensor
    restart: Tensor
    """Whether a new condition has begun."""
    holds: Tensor
    """Whether the batch joins a block that is not yet full."""
    closes: Tensor
    """Whether it ends one. A batch with no usable frame does neither."""


def describe(x: Tensor, spectrum: Spectrum | None) -> Tensor:
    """A few nearly independent numbers for each image: its colour, its contrast and its spectrum's slopes."""
    if spectrum is None:
        flat = x.flatten(1)[:, None]
        level, power = (F.adaptive_avg_pool1d(values, 16)[:, 0] for values in (flat, flat.square()))
        return torch.cat([level, power.sqrt()], 1)
    logs = (spectrum.power + 1e-5).log()
    rings = (logs[:, :, 1:, :5].mean(3) + logs[:, :, :5, 1:].mean(2) + logs.diagonal(dim1=2, dim2=3)[..., 1:]) / 3
    return torch.cat([spectrum.colour[..., None], rings[..., :1], rings.diff(dim=2)], 2).flatten(1)


class StreamScreen(Screen):
    stored = Stored("window", "block", "held", "foreign_run", "scenes", "overlay", constant=("common", "is_fixed"))

    def __init__(self, shapes: Shapes, intake: Intake, dense: bool, overlay: Tensor | None) -> None:
        super().__init__(shapes, intake, LONGEST_PADDED_SIDE if dense else LONGEST_SIDE)
        example = shapes.zeros(1, *shapes.input)
        spectrum = self.sampler.analyse(self.sampler.sample(example)) if self.sampler else None
        colour, power, description = self._columns(example, spectrum)
        self.window = Window(description.shape[1], shapes, dense)
        self.block = Block(shapes, colour.shape[1:], power.shape[1:], description.shape[1:])
        self.held = nn.Buffer(shapes.zeros())
        self.foreign_run = nn.Buffer(shapes.zeros())
        # The layouts of the latest images that were new, not of the latest frames, so that a slow pan counts too.
        self.scenes = nn.Buffer(shapes.zeros(RECENT_IMAGES, shapes.input[0] * LAYOUT**2 if spectrum else 0))
        self.common = nn.Buffer(torch.zeros_like(self.scenes[0]))
        self.is_fixed = nn.Buffer(shapes.zeros())
        """1 if the source's frames all show one scene."""
        least_range = float(self.blank_span.amin())
        self.overlay = Overlay(shapes, least_range, self.sampler.skips_padding, overlay) if self.sampler else None
        # A change of light moves few descriptors: the contrast, and the brightness, which in a crop shows its class.
        self.emphasis = nn.Buffer(torch.full_like(description[0], 1 / description.shape[1]), persistent=False)
        self.emphasis[:2] += self.emphasis.new_tensor([0.125 * dense, 0.25])
        self._dense = dense

    def calibrate(self, mean_layout: Tensor) -> None:
        """What all source images share, as X-rays or a fixed camera's do, is no sign of a repeat."""
        self.common.copy_(F.normalize(mean_layout, dim=0))
        self.is_fixed.copy_(mean_layout.norm() > _FIXED_ABOVE)

    def reference_share(self) -> Tensor | float:
        """That of the next frames in what is known of the source."""
        return 0.0

    def judge(self, x: Tensor) -> Frames:
        dead, noise, spectrum = self(x)
        usable = ~(dead | noise)
        colour, power, description = self._columns(x, spectrum)
        novelty = self._novelty(spectrum.layout, usable) if spectrum else usable.to(x.dtype)
        foreign = (self._distances(description) > _FOREIGN) & usable
        familiar = (usable ^ foreign).to(x.dtype)
        # The foreign images after which no familiar one came.
        latest = (foreign & (familiar.cumsum(0) == (known := familiar.sum()))).to(x.dtype)
        run = self.foreign_run * (known == 0) + latest.sum()
        restart = run >= _FOREIGN_IN_A_ROW
        self.foreign_run.copy_(run.masked_fill(restart, 0))
        # A scene that returns is no repeat, once all that it had shown has expired.
        novelty = novelty.maximum(restart & (latest.cumsum(0) == 1))
        familiar = torch.where(restart, latest, familiar)

        # A young window learns from shorter blocks.
        is_used = usable.any()
        held = self.held + is_used * torch.ones_like(familiar).sum()
        closes = is_used & (restart | (held >= self.window.length.clamp(2, BLOCK)))
        self.held.copy_(held.masked_fill(closes, 0))
        columns = novelty * familiar, familiar, usable & (familiar == 0), colour, power, description
        return Frames(*columns, restart, is_used ^ closes, closes)

    def described(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's colour and description. It changes nothing."""
        sampler = self.sampler_for(x)
        colour, _, description = self._columns(x, sampler.analyse(sampler.sample(x)) if sampler else None)
        return colour, description

    def kinship(self, descriptions: Tensor) -> Tensor:
        """From 1 for an image of the window's kind to 0 for a foreign one."""
        return (2 - 2 / _FOREIGN * self._distances(descriptions)).clamp(0, 1)

    def _distances(self, descriptions: Tensor) -> Tensor:
        return self.window.deviations(descriptions).square() @ self.emphasis

    @staticmethod
    def _columns(x: Tensor, spectrum: Spectrum | None) -> tuple[Tensor, Tensor, Tensor]:
        description = describe(x, spectrum)
        colour, power = spectrum[:2] if spectrum else (description[:, :1].clone(), description[:, :1].clone())
        return colour, power, description

    def _novelty(self, layouts: Tensor, usable: Tensor) -> Tensor:
        layouts = F.normalize(layouts.addr(layouts @ self.common, self.common, alpha=-1))
        pool = torch.cat([self.scenes, layouts])
        likeness = (layouts @ pool.T).tril(RECENT_IMAGES - 1).amax(1)
        novelty = ((_REPEAT_ABOVE - likeness) / (_REPEAT_ABOVE - _NEW_BELOW)).clamp(0, 1) * usable
        is_scene = F.pad(novelty.sign(), (RECENT_IMAGES, 0), value=1)
        places = is_scene * torch.arange(1, pool.shape[0] + 1, device=pool.device)
        self.scenes.copy_(pool.index_select(0, places.topk(RECENT_IMAGES).indices.flip(0)))
        return novelty.clamp(min=_TELLING_REPEAT * (self._dense or self.is_fixed))
