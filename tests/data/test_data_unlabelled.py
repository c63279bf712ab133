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


def test_a_manifests_column_can_be_named(folder):
    (folder / "list.csv").write_text("photo\nframe2.png\n")
    assert Unlabelled(folder / "list.csv", columns="path=photo").items == ["frame2.png"]


def test_an_unreadable_image_is_reported_and_spoils_no_other(folder):
    (folder / "frame1.png").write_text("half an image")
    batch = next(Unlabelled(folder).batches(2, Preprocessing()))
    assert batch.images.isnan().flatten(1).all(1).tolist() == [True, False]
    assert "frame1.png" in batch.errors[0]
    assert batch.errors[1] is None


def write_video(path, frames, *turn, codec="mpeg4", form=None, title="", **options):
    with av.open(str(path), "w", form) as container:
        container.metadata["title"] = title
        stream = container.add_stream(codec, rate=10, width=32, height=16, options=options)
        stream.set_display_rotation(*turn or [0])
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return path


def greys(count):
    return [np.full((16, 32, 3), 4 * step, np.uint8) for step in range(count)]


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


@pytest.mark.parametrize(
    ("codec", "bad"), [("libx264", [13]), ("libx264", [7, 8, 41]), ("mpeg4", [13]), ("mpeg4", [59])]
)
def test_a_bad_packet_costs_one_frame_and_the_others_keep_their_numbers(tmp_path, codec, bad):
    video = write_video(tmp_path / "clip.mp4", greys(60), codec=codec)
    content = bytearray(video.read_bytes())
    with av.open(str(video)) as container:
        packets = list(container.demux())
        lost = sorted(round(packets[at].pts * packets[at].time_base * 10) for at in bad)
        for at in bad:
            content[packets[at].pos : packets[at].pos + packets[at].size] = b"\xff" * packets[at].size
    video.write_bytes(content)
    (batch,) = Unlabelled(video).batches(99, Preprocessing())
    assert batch.seconds == pytest.approx(np.arange(60) / 10)
    assert [number for number, error in enumerate(batch.errors) if error] == lost


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True)])
def test_a_video_is_turned_and_mirrored_as_a_player_does(tmp_path, degrees, flips):
    frame = np.zeros((16, 32, 3), np.uint8)
    frame[:8, :16] = 255
    (batch,) = Unlabelled(write_video(tmp_path / "a.mov", [frame], degrees, *flips)).batches(1, Preprocessing())
    shown = np.flip(np.rot90(frame[..., 0], degrees // 90), [axis for axis in (0, 1) if flips[1 - axis]])
    assert np.array_equal(batch.images[0, 0] > 0.5, shown > 0)


def test_wide_pixels_are_stretched(tmp_path):
    video = write_video(tmp_path / "a.mp4", greys(1), codec="libx264", **{"x264-params": "sar=2/1"})
    assert next(Unlabelled(video).batches(1, Preprocessing())).images.shape == (1, 3, 16, 64)


@pytest.mark.parametrize(("name", "form"), [("a.mp4", None), ("a.avi", None), ("a.m4v", "m4v")])
def test_a_latin_1_title_and_a_raw_stream_are_read(tmp_path, name, form):
    video = write_video(tmp_path / name, greys(4), form=form, title="cafe au lait")
    video.write_bytes(video.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert next(Unlabelled(video).batches(9, Preprocessing())).errors == (None,) * 4


@pytest.mark.parametrize(("name", "codec"), [("a.h264", "libx264"), ("a.mpg", "mpeg2video")])
def test_other_streams_without_an_index_are_read(tmp_path, name, codec):
    video = write_video(tmp_path / name, greys(4), codec=codec)
    assert next(Unlabelled(video).batches(9, Preprocessing())).errors == (None,) * 4


@pytest.mark.parametrize(
    ("name", "codec", "tag"),
    [("a.avi", "mpeg4", b"FMP4"), ("a.mov", "mpeg2video", b"m2v1"), ("a.mkv", "mpeg4", b"V_MP")],
)
def test_an_unknown_codec_is_named(tmp_path, name, codec, tag):
    video = write_video(tmp_path / name, greys(2), codec=codec)
    video.write_bytes(video.read_bytes().replace(tag, b"QQQQ"))
    with pytest.raises(DriftwiseError, match="codec"):
        items(video)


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
