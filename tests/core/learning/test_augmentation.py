"""The vectorised image operations against torchvision's, which the official code uses."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from driftwise.core import Random, image_ops
from driftwise.core.learning.augmentation import cotta_views, shuffle_patches, strong_view, weak_view

IMAGES = torch.rand(4, 3, 16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
COLOUR_STEPS = [tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue, tv.adjust_gamma]


@given(st.permutations(range(5)), st.floats(0.6, 1.4), st.floats(-0.1, 0.1))
def test_colour_jitter(order, factor, hue):
    amounts, expected = [factor, 2 - factor, factor + 0.1, hue, factor], IMAGES
    for step in order:
        expected = COLOUR_STEPS[step](expected.clamp(min=1e-8) if step == 4 else expected, amounts[step])
    ours = image_ops.jitter_colours(IMAGES[None], IMAGES.new_tensor([amounts]), torch.tensor([order]))
    torch.testing.assert_close(ours[0], expected, atol=1e-4, rtol=0)


class Fixed(Random):
    """Neutral colours and no noise; the geometry's five draws are `unit`."""

    def __init__(self, unit):
        super().__init__()
        self.units = iter([0.5, unit])

    def uniform(self, *shape):
        return torch.full(shape, next(self.units), dtype=torch.float64)

    def normal(self, *shape):
        return torch.zeros(shape)

    def chance(self, probability, *shape):
        return torch.ones(shape, dtype=torch.bool)


@pytest.mark.parametrize("soft", [True, False])
@pytest.mark.parametrize("unit", [0.0, 0.3, 0.9])
def test_cottas_geometry(unit, soft):
    expected = tv.pad(IMAGES, [8], padding_mode="edge" if soft else "reflect")
    shift = round(-2 + 4 * unit)
    expected = tv.affine(expected, -15 + 30 * unit, [shift, shift], 0.9 + 0.2 * unit, [0.0], InterpolationMode.BILINEAR)
    if soft:
        expected = tv.gaussian_blur(expected, [5, 5], [0.001 + 0.499 * unit])
    expected = tv.center_crop(expected, [16]).flip(3)
    torch.testing.assert_close(cotta_views(IMAGES, Fixed(unit), soft=soft), expected, atol=1e-5, rtol=0)


def test_each_view_has_one_draw_for_its_whole_batch():
    views = cotta_views(IMAGES[:1].expand(2, -1, -1, -1), Random(), views=8).unflatten(0, (8, 2))
    assert float((views[:, 0] - views[:, 1]).std()) == pytest.approx(0.005 * math.sqrt(2), rel=0.1)
    assert (views[1:] - views[:-1]).flatten(1).std(1).min() > 0.05


def test_patches_are_rearranged_for_each_image():
    shuffled = shuffle_patches(IMAGES[:1].expand(2, -1, -1, -1), Random(), 4)
    sums = [torch.nn.functional.avg_pool2d(x, 4).flatten().sort().values for x in (*shuffled, IMAGES[0])]
    torch.testing.assert_close(sums[:2], [sums[2]] * 2)
    assert not torch.equal(shuffled[0], shuffled[1])


@pytest.mark.parametrize("shape", [(3, 1, 9, 14), (1, 3, 7, 5), (2, 4, 8, 8)])
def test_views_keep_shape_and_range(shape):
    x, random = torch.rand(shape), Random()
    for view in (
        cotta_views(x, random),
        weak_view(x, random, 0.8),
        strong_view(x, random, 0.2),
        shuffle_patches(x, random, 4),
    ):
        assert view.shape == shape
        assert -1e-6 <= view.min() <= view.max() <= 1 + 1e-6
