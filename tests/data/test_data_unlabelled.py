import av
import numpy as np
import pytest
from miniatures import save

from driftwise.data import Preprocessing, Unlabelled
from driftwise.errors import DriftwiseError


def items(path, **options):
    return [batch.items for batch in Unlabelled(path).batches(2, Preprocessing(), **options)]


@pytest.fixture
def folder(tmp_path):
    for name in ("frame10.png", "frame2.png", "frame1.png", "later/frame1.png"):
        save(tmp_path / name, np.zeros((4, 4), np.uint8))
    return tmp_path


def test_a_folder_is_read_in_natural_order_and_can_be_resumed(folder):
    assert items(folder) == [("frame1.png", "frame2.png"), ("frame10.png", "later/frame1.png")]
    assert items(folder, start=1, skip={"frame10.png"}) == [("frame2.png", "later/frame1.png")]


def test_a_manifest_needs_no_labels(folder):
    (folder / "list.csv").write_text("Tuesday\ncamera;Path\n1;frame2.png\n1;frame1.png\n")
    assert items(folder / "list.csv") == [("frame2.png", "frame1.png")]
    assert items(folder / "frame2.png") == [("frame2.png",)]


def test_an_unreadable_image_is_reported_and_spoils_no_other(folder):
    (folder / "frame1.png").write_text("half an image")
    batch = next(Unlabelled(folder).batches(2, Preprocessing()))
    assert batch.images.isnan().flatten(1).all(1).tolist() == [True, False]
    assert "frame1.png" in batch.errors[0]
    assert batch.errors[1] is None


def write_video(path, frames, rotation=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=16)
        stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("name", ["clip.mp4", "clip.MKV", "clip.avi"])
def test_a_video_gives_its_frames_with_their_times(tmp_path, name):
    video = write_video(tmp_path / name, [np.full((16, 32, 3), 40 * step, np.uint8) for step in range(5)])
    (batch,) = Unlabelled(video).batches(8, Preprocessing(), start=2)
    assert batch.items == (f"{name}#2", f"{name}#3", f"{name}#4")
    assert batch.seconds == pytest.approx((0.2, 0.3, 0.4))
    assert (batch.images.mean((1, 2, 3)) * 255).tolist() == pytest.approx([80, 120, 160], abs=4)


def test_a_video_that_breaks_off_keeps_the_frames_before(tmp_path):
    video = write_video(tmp_path / "clip.mp4", [np.full((16, 32, 3), 40 * step, np.uint8) for step in range(5)])
    with av.open(str(video)) as container:
        fourth = list(container.demux())[3]
        start, size = fourth.pos, fourth.size
    content = video.read_bytes()
    video.write_bytes(content[:start] + bytes(size) + content[start + size :])
    (batch,) = Unlabelled(video).batches(8, Preprocessing())
    assert batch.errors[:3] == (None, None, None)
    assert "from frame 3 on" in batch.errors[3]


def test_a_phones_video_is_turned_upright(tmp_path):
    frame = np.zeros((16, 32, 3), np.uint8)
    frame[:, :16] = 255  # Held upright, a phone stores the top on the left, and the angle -90.
    (batch,) = Unlabelled(write_video(tmp_path / "phone.mp4", [frame], -90)).batches(1, Preprocessing())
    assert batch.images.shape == (1, 3, 32, 16)
    assert batch.images[..., :16, :].mean() > 0.9


@pytest.mark.parametrize("text", ["", "not a video", "ffconcat version 1.0\nfile real.mp4\n"])
def test_what_is_no_video_is_refused(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "real.mp4", [np.zeros((16, 32, 3), np.uint8)])
    (tmp_path / "clip.mp4").write_text(text)
    with pytest.raises(DriftwiseError, match=r"clip\.mp4"):
        items(tmp_path / "clip.mp4")
