import json
import struct
import zlib
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from timm.data import create_transform
from torchvision.models import ResNet50_Weights

from driftwise.data import Preprocessing
from driftwise.data.image_files import open_image
from driftwise.data.images import to_picture
from driftwise.errors import DriftwiseError


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@given(
    image=st.tuples(st.integers(9, 70), st.integers(9, 70)),
    size=st.sampled_from([(24, 24), (17, 17), (16, 30)]),
    crop_pct=st.sampled_from([0.875, 0.95, 1.0, 1.15]),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
)
def test_preprocessing_equals_timms(mode, image, size, crop_pct, interpolation):
    config = {"input_size": (3, *size), "crop_pct": crop_pct, "crop_mode": mode, "interpolation": interpolation}
    config |= {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
    ours = Preprocessing.from_timm(config)
    assert torch.equal(ours.normalize(ours(noise(*image))), create_transform(**config)(noise(*image)))


def test_preprocessing_equals_torchvisions():
    theirs = ResNet50_Weights.IMAGENET1K_V2.transforms()
    ours = Preprocessing(size=224, resize=232, mean=theirs.mean, std=theirs.std)
    assert torch.equal(ours.normalize(ours(noise(300, 411))), theirs(noise(300, 411)))


def test_resizing_without_antialiasing_is_torchs():
    image = noise(50, 50)
    expected = torch.nn.functional.interpolate(Preprocessing()(image)[None], 10, mode="bilinear")[0]
    assert torch.allclose(Preprocessing(size=10, antialias=False)(image), expected)


def test_preprocessing_survives_json():
    grey = Preprocessing(size=(8, 8), resize=10, mean=0.5, std=0.2, channels=1)
    assert Preprocessing(**json.loads(json.dumps(asdict(grey)))) == grey
    assert grey(noise(20, 30)).shape == grey(torch.rand(3, 20, 30)).shape == (1, 8, 8)


@pytest.mark.parametrize(
    "fields",
    [{"size": 0}, {"size": (1, 2, 3)}, {"mean": (123, 117, 104)}, {"std": 0}, {"mode": "fit"}, {"channels": 2}],
)
def test_bad_preprocessing_names_the_field(fields):
    with pytest.raises(DriftwiseError, match=f"^{next(iter(fields))} is"):
        Preprocessing(**fields)


def palette(**info):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    image.info.update(info)
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (4, 4), 77), (77, 77, 77)),
        ("bits.png", Image.new("1", (4, 4), 1), (255, 255, 255)),
        ("palette.png", palette(), (10, 200, 30)),
        ("clear.gif", palette(transparency=1), (255, 255, 255)),
        ("opaque.png", Image.new("RGBA", (4, 4), (1, 2, 3, 255)), (1, 2, 3)),
        ("half.png", Image.new("LA", (4, 4), (0, 128)), (127, 127, 127)),
        ("print.tif", Image.new("CMYK", (4, 4), (255, 0, 0, 0)), (0, 255, 255)),
        ("print.jpg", Image.new("CMYK", (4, 4), (255, 0, 0, 0)), (0, 255, 255)),
        ("deep.png", Image.new("I;16", (4, 4), 100 * 257), (100, 100, 100)),
        ("deep.pgm", Image.new("I;16", (4, 4), 100 * 257), (100, 100, 100)),
        ("deep.tif", Image.frombytes("I;16B", (1, 1), b"\x64\x00"), (100, 100, 100)),
        ("float.tif", Image.new("F", (4, 4), 0.2), (51, 51, 51)),
    ],
)
@pytest.mark.filterwarnings("ignore:Some images have a fourth band")
def test_every_mode_becomes_the_colour_that_a_viewer_shows(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    assert (255 * Preprocessing()(open_image(tmp_path / name))[:, 0, 0]).tolist() == pytest.approx(colour, abs=0.5)


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png", "turned.tif"])
def test_exif_rotation_is_applied_once(tmp_path, name):
    upright = Image.new("RGB", (16, 32), "black")
    upright.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / name, exif=exif)
    assert np.allclose(open_image(tmp_path / name), upright, atol=8)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 12_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    file = tmp_path / "huge.png"
    Image.new("L", (1, 1)).save(file)
    small = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    file.write_bytes(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
    with pytest.raises(DriftwiseError, match=r"huge\.png.*limit of 80,000,000"):
        open_image(file)


def test_a_strip_is_refused_before_it_is_blown_up():
    with pytest.raises(DriftwiseError, match="too narrow"):
        Preprocessing(size=224)(Image.new("RGB", (1, 50_000)))


@pytest.mark.parametrize("shape", [(4, 2000), (2001, 4)])
def test_only_the_middle_of_a_strip_is_resized(shape, monkeypatch):
    picture, sizes, resize = noise(*shape), [], Image.Image.resize
    whole = np.asarray(picture.resize((8 * shape[1], 8 * shape[0]), Image.Resampling.BILINEAR))
    top, left = (4 * side - 16 for side in shape)
    monkeypatch.setattr(Image.Image, "resize", lambda own, size, how: sizes.append(size) or resize(own, size, how))
    assert np.array_equal(Preprocessing(size=32).fit(picture), whole[top : top + 32, left : left + 32])
    assert max(*sizes) < 1100


@pytest.mark.parametrize("kept", [0, 10, 900])
def test_a_damaged_image_is_named(tmp_path, kept):
    file = tmp_path / "cut.jpg"
    noise(64, 64).save(file)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(DriftwiseError, match=r"cut\.jpg.*Replace"):
        open_image(file)


def test_arrays_of_any_layout_give_the_same_image():
    pixels = np.asarray(noise(6, 5))
    expected = Preprocessing()(noise(6, 5))
    forms = (pixels, pixels.transpose(2, 0, 1), pixels / 255, pixels.astype(np.uint16) * 257, pixels.astype(int))
    for form in (*forms, expected, expected.double()):
        assert torch.allclose(Preprocessing()(to_picture(form, "image")), expected)


@pytest.mark.parametrize(
    "image", [torch.full((3, 5, 5), -1.0), np.full((5, 5, 3), 200.0), np.zeros((5, 5, 7)), "a.png"]
)
def test_arrays_that_are_no_plain_image_are_refused(image):
    with pytest.raises(DriftwiseError, match="Image 3"):
        to_picture(image, "Image 3")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGB"), ("a.tif", "RGB"), ("a.tif", "L")])
def test_an_image_is_turned_only_if_asked(tmp_path, name, mode, orientation):
    stored = noise(6, 9).convert(mode)
    stored.getexif()[0x0112] = orientation
    stored.save(tmp_path / name, exif=stored.getexif())
    assert np.array_equal(open_image(tmp_path / name), ImageOps.exif_transpose(stored).convert("RGB"))
    assert np.array_equal(open_image(tmp_path / name, upright=False), stored.convert("RGB"))


@pytest.mark.parametrize("tag", [0x011A, 0x0128, 0x0213])
def test_a_number_stored_as_text_in_exif_does_no_harm(tmp_path, tag):
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", tag, 2, 3, b"72")
    noise(6, 9).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    assert open_image(tmp_path / "a.jpg").size == (6, 9)


@pytest.mark.parametrize("wrong", [{"crop_fraction": [0.9, 1]}, {"size": "large"}, {"channels": "3"}, {"mean": {}}])
def test_preprocessing_of_the_wrong_type_is_explained(wrong):
    with pytest.raises(DriftwiseError, match=f"{next(iter(wrong))} is .*: give"):
        Preprocessing(**wrong)
