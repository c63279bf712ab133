import av
import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from driftwise import DriftwiseError, DriftwiseWarning
from driftwise.data import Preprocessing, Unlabelled
from driftwise.data.image_files import open_image

DEEP = np.random.default_rng(0).integers(29000, 29200, (12, 16, 4), dtype=np.uint16)
UNIT = torch.from_numpy(DEEP / 65535).float().permute(2, 0, 1)
WRITERS = {
    "colour.png": lambda path, values: path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values))),
    "lzw.tif": lambda path, values: tifffile.imwrite(path, values, photometric="rgb", compression="lzw"),
    "planes.tif": lambda path, values: tifffile.imwrite(
        path, values.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"
    ),
    "float.tif": lambda path, values: tifffile.imwrite(path, values / 65535, photometric="rgb", byteorder=">"),
}


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("name", WRITERS)
def test_every_bit_and_band_reaches_the_model(tmp_path, name, channels):
    WRITERS[name](tmp_path / name, DEEP[..., :channels])
    assert torch.allclose(Preprocessing(channels=channels)(open_image(tmp_path / name)), UNIT[:channels], atol=1e-6)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "lanczos"])
@pytest.mark.parametrize("mode", ["center", "letterbox"])
def test_resizing_and_padding_do_not_round(tmp_path, mode, interpolation):
    Image.fromarray(DEEP[..., 0]).save(tmp_path / "a.png")
    fitted = Preprocessing(size=8, mode=mode, interpolation=interpolation)(open_image(tmp_path / "a.png"))
    assert fitted.shape == (3, 8, 8) and len(fitted[0, 1:7].unique()) > 20


def test_values_past_one_need_their_range(tmp_path):
    tifffile.imwrite(tmp_path / "celsius.tif", np.float32([[-20, 0], [10, 80]]))
    with pytest.raises(DriftwiseError, match=r"from -20 to 80.*--value-range"):
        Preprocessing()(open_image(tmp_path / "celsius.tif"))
    found = Preprocessing(channels=1, value_range=(-20, 20))(open_image(tmp_path / "celsius.tif"))
    assert found.flatten().tolist() == pytest.approx([0, 0.5, 0.75, 1])
    with pytest.raises(DriftwiseError, match="value_range is"):
        Preprocessing(value_range=(5, 5))


@pytest.mark.parametrize("tag", ["unspecified", "assocalpha", "unassalpha"])
def test_a_fourth_band_is_never_silently_transparency(tmp_path, tag):
    values = (DEEP - 29000).astype(np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extrasamples=[tag])
    with pytest.warns(DriftwiseWarning, match="fourth band, which is left out"):
        found = Preprocessing()(open_image(tmp_path / "a.tif"))
    assert np.allclose(255 * found.permute(1, 2, 0), values[..., :3], atol=1e-3)
    Image.fromarray(values).save(tmp_path / "a.png")
    with pytest.warns(DriftwiseWarning, match="transparency"):
        Preprocessing()(open_image(tmp_path / "a.png"))
    assert np.allclose(255 * Preprocessing(channels=4)(open_image(tmp_path / "a.png"))[3], values[..., 3], atol=1e-3)
    with pytest.raises(DriftwiseError, match="takes 4 bands"):
        Preprocessing(channels=4)(Image.new("RGB", (4, 4)))


def test_a_video_keeps_its_bits(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as video:
        stream = video.add_stream("ffv1", 10, width=16, height=12, pix_fmt="gray16le")
        video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(DEEP[..., 0]), "gray16le")))
        video.mux(stream.encode())
    (batch,) = Unlabelled(tmp_path / "a.mkv").batches(1, Preprocessing(channels=1))
    assert torch.allclose(batch.images[0, 0], UNIT[0], atol=2e-4) and len(batch.images.unique()) > 50
