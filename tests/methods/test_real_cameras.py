from itertools import product

import pytest
import torch
from tiny import source_data, trained_net
from torch.nn import functional as F

import driftwise

SIZE = 48
DRAWS = torch.Generator().manual_seed(0)
DAY = F.interpolate(source_data()[0], SIZE, mode="bilinear")
SCENE = (DAY[:1] + 0.003 * torch.randn(60, 3, SIZE, SIZE, generator=DRAWS)).clamp(0, 1)
PLACE = torch.arange(SIZE) - (SIZE - 1) / 2


def clock(count):
    mask = torch.zeros(count, 1, SIZE, SIZE, dtype=torch.bool)
    mask[..., 1:5, 2:20] = torch.rand(count, 1, 4, 18, generator=torch.Generator().manual_seed(1)) > 0.4
    return mask


def letterbox(count):
    bars = PLACE.abs() > SIZE / 2 - 3 - torch.arange(count)[:, None] % 5
    lines = [each[:, None] if row % 2 else each[None] for row, each in enumerate(bars)]
    return torch.stack([each.expand(1, SIZE, SIZE) for each in lines])


def feed(adapter, frames, size=5, **options):
    return torch.cat([adapter(batch, **options) for batch in frames.split(size)])


@pytest.mark.parametrize(
    ("mask", "offset", "value"),
    [
        (clock(40), 0, 1.0),
        (letterbox(40), 0.7, 0.06),
        ((PLACE[:, None].hypot(PLACE) > 24).expand(40, 1, -1, -1), 0.7, 0),
    ],
    ids=["clock", "letterbox", "corners"],
)
def test_an_overlay_is_found_and_kept_out_of_the_statistics(mask, offset, value):
    plain = offset + 0.1 * DAY[:40]
    frames = torch.where(mask, value + 0.01 * torch.rand(plain.shape, generator=DRAWS), plain)
    adapter, without = (driftwise.adapt(trained_net(), source=DAY[100:]) for _ in range(2))
    feed(adapter, frames), feed(without, plain)
    assert (adapter.overlay.mask(frames) != mask).float().mean() < 0.01 and not without.overlay.acts
    assert float(adapter.stages.colour.log_gain) == pytest.approx(float(without.stages.colour.log_gain), abs=0.2)


def test_a_fixed_cameras_sky_is_picture():
    scene = 0.3 + 0.1 * SCENE
    scene[:, :, :9] = 0.95
    adapter = driftwise.adapt(trained_net(), source=scene[:30])
    feed(adapter, 0.3 * scene[30:])
    assert not adapter.overlay.acts


def test_a_given_mask_is_left_out_and_saved(tmp_path):
    mask = torch.zeros(SIZE, SIZE, dtype=torch.bool)
    mask[20:30, :10] = True
    driftwise.adapt(trained_net(), source=DAY[100:], overlay=mask.numpy()).save(tmp_path / "a.state")
    ours, theirs = (driftwise.load(tmp_path / "a.state", trained_net()) for _ in range(2))
    feed(ours, 0.2 * DAY[:20]), feed(theirs, (0.2 * DAY[:20]).masked_fill(mask, 0.15))
    assert torch.allclose(ours.input_shift.colour.pooled, theirs.input_shift.colour.pooled, atol=2e-3)
    for method, given, message in (("tent", mask, "Use auto"), ("auto", "mask.png", "must be an array")):
        with pytest.raises(driftwise.DriftwiseError, match=message):
            driftwise.adapt(trained_net(), method, overlay=given)


def test_each_stream_reads_its_light_off_its_own_first_frames(tmp_path):
    adapter = driftwise.adapt(trained_net(), reference_frames=20)
    for name, light in (("yard", 1), ("cellar", 0.5)):
        feed(adapter, light * SCENE[:20], 1, stream=name)
    adapter.save(tmp_path / "a.state")
    adapter = driftwise.load(tmp_path / "a.state", trained_net())
    for name, gain in (("yard", 5), ("cellar", 2.5)):
        feed(adapter, SCENE[20:] * torch.linspace(1, -1, 40).clamp(min=0.2)[:, None, None, None], 1, stream=name)
        with adapter.stream_states.entered(name):
            assert float(adapter.stages.colour.log_gain.exp()) == pytest.approx(gain, rel=0.15)


def static(count):
    noise = torch.rand(count, 1, 4 * SIZE, 4 * SIZE, generator=DRAWS).expand(-1, 3, -1, -1)
    return F.interpolate(noise, SIZE, mode="bilinear", antialias=True)


@pytest.mark.parametrize(
    ("method", "dead"), [*product(["auto", "source"], ["black", "blue", "frozen"]), ("auto", "static")]
)
def test_a_dead_camera_is_called_dead_under_its_clock(method, dead):
    blue = torch.tensor([0.0, 0.0, 1.0])[:, None, None] + 0.005 * torch.rand(12, 3, SIZE, SIZE, generator=DRAWS)
    frames = {"black": 0 * DAY[:12], "blue": blue, "frozen": DAY[[7] * 12], "static": static(12)}[dead]
    adapter = driftwise.adapt(trained_net(), method, monitor=True)
    feed(adapter, DAY[:10].masked_fill(clock(10), 1), 1)
    assert adapter.health.status != "input unusable"
    feed(adapter, frames.masked_fill(clock(12), 1), 1)
    assert adapter.health.status == "input unusable"
