"""A stream's own first frames in the place of source data. What they show is then part of each stream's state."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from driftwise.core.input.intake import Intake
from driftwise.core.model.probing import Shapes
from driftwise.core.state import Stored
from driftwise.methods.auto.evidence import CLASS_SHARE
from driftwise.methods.auto.input_shift import FLOOR, InputShift, Matched
from driftwise.methods.auto.stage import Shift
from driftwise.methods.auto.stream_screen import StreamScreen


class Reference(nn.Module):
    """The means of a value and of its square over the first frames that count."""

    stored = Stored("count", "moments")

    def __init__(self, frames: int, like: Tensor) -> None:
        super().__init__()
        self.frames = frames
        self.count = nn.Buffer(like.new_zeros(()))
        self.moments = nn.Buffer(like.new_zeros(2, *like.shape))

    @property
    def is_full(self) -> Tensor:
        return self.count >= self.frames

    def add(self, values: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean and the variance."""
        taken = counts * (self.count + counts.cumsum(0) <= self.frames)
        shares = taken / self.count.add_(taken.sum()).clamp(min=1)
        offsets = torch.stack([values, values.square()], 1) - self.moments
        mean, square = self.moments.add_((shares @ offsets.flatten(1)).view(self.moments.shape))
        return mean, (square - mean.square()).clamp(min=0)


class _OwnMatched(Matched):
    stored = Stored("source", "spreads", "by_class")

    def take(self, mean: Tensor, variance: Tensor) -> None:
        """The frames' classes are not known."""
        self.source.copy_(mean)
        self.by_class.copy_(CLASS_SHARE * variance)
        self.spreads.copy_(torch.stack([variance.mean(), self.by_class.mean()]))


class OwnShift(InputShift):
    stored = Stored("colour_var", "floor", "colours", "powers")
    colour: _OwnMatched
    power: _OwnMatched

    def __init__(self, shapes: Shapes, dense: bool, frames: int) -> None:
        super().__init__(shapes, dense, _OwnMatched)
        self.colours, self.powers = (Reference(frames, each.source) for each in (self.colour, self.power))

    def observe(self, colour: Tensor, power: Tensor, weights: Tensor, rate: Tensor) -> None:
        mean, variance = self.colours.add(colour, weights)
        self.colour.take(mean, variance)
        self.colour_var.copy_(variance)
        mean, variance = self.powers.add(power, weights)
        self.floor.copy_(FLOOR * mean.mean() + 1e-12)
        self.power.take(mean + self.floor, variance / (2 * (mean + self.floor)).square())
        super().observe(colour, power, weights, rate)

    def forward(self, allowance: Tensor, imbalance: Tensor) -> Shift:
        return Shift(*(torch.where(self.colours.is_full, part, 0) for part in super().forward(allowance, imbalance)))


class OwnScreen(StreamScreen):
    stored = Stored("common", "is_fixed", "layouts")

    def __init__(self, shapes: Shapes, intake: Intake, dense: bool, overlay: Tensor | None, frames: int) -> None:
        super().__init__(shapes, intake, dense, overlay)
        self.layouts = Reference(frames, self.common)

    def reference_share(self) -> Tensor:
        return ~self.layouts.is_full / (self.layouts.count + 1).clamp(max=4)

    def _novelty(self, layouts: Tensor, usable: Tensor) -> Tensor:
        self.calibrate(self.layouts.add(F.normalize(layouts), usable.to(layouts.dtype))[0])
        return super()._novelty(layouts, usable)
