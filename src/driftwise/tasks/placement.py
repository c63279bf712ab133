"""Where an image lies in the model's input, so that masks and boxes can be given in the image's own pixels."""

from typing import NamedTuple

from torch import Tensor


class Placement(NamedTuple):
    """Sizes are (height, width)."""

    image: tuple[int, int]
    input: tuple[int, int]
    scaled: tuple[int, int]
    """The image's size within the input. It is smaller than that where the input is padded."""

    @property
    def corner(self) -> tuple[int, int]:
        """The image's top and left in the input."""
        return (self.input[0] - self.scaled[0]) // 2, (self.input[1] - self.scaled[1]) // 2

    def unpadded(self, planes: Tensor) -> Tensor:
        """The image's part of a tensor whose last two dimensions are the input's."""
        (top, left), (height, width) = self.corner, self.scaled
        return planes[..., top : top + height, left : left + width]

    def boxes_in_image(self, boxes: Tensor) -> Tensor:
        """From (left, top, right, bottom) in the input's pixels."""
        corner, image, scaled = (boxes.new_tensor(pair[::-1] * 2) for pair in (self.corner, self.image, self.scaled))
        return (boxes - corner) * (image / scaled)

    def clipped(self, boxes: Tensor) -> Tensor:
        """Boxes in the image's pixels, cut at its edges."""
        return boxes.clamp(min=0).minimum(boxes.new_tensor(self.image[::-1] * 2))
