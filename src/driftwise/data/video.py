"""A video's frames as a player shows them. One that cannot be decoded is reported in its place."""

import heapq
import math
import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

from PIL import ImageOps

from driftwise.data.images import Picture, by_band, check_size, from_values
from driftwise.errors import DriftwiseError, require

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".h264", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".ogv", ".ts", ".webm", ".wmv"}
)
# FFmpeg goes by content, and would follow a playlist to other files and hosts.
CONTAINERS = "asf,avi,flv,h264,hevc,jpeg_pipe,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,ogg"

# A name, a time in seconds, and what loads the picture.
Frame = tuple[str, float | None, Callable[[], Picture]]


def video_frames(path: Path) -> Iterator[Frame]:
    av = require("av", "video")
    options = {"container_options": {"format_whitelist": CONTAINERS}, "metadata_errors": "replace"}
    number = 0
    try:
        with path.open("rb") as file, av.open(file, **options) as container:
            covers = av.stream.Disposition.attached_pic
            for stream in [each for each in container.streams.video if not each.disposition & covers][:1]:
                if stream.codec_context is None:
                    raise DriftwiseError(f"The video {path} has a codec that FFmpeg cannot decode. Encode it as H.264.")
                check_size(stream.width, stream.height, path)
                for seconds, frame in _decoded(container, stream):
                    if frame is None:
                        load = partial(_raise, _damaged(path, number))
                    else:
                        load = partial(as_shown, frame, stream.sample_aspect_ratio, path)
                    yield f"{path.name}#{number}", seconds, load
                    number += 1
    except (av.FFmpegError, OSError) as error:
        failure = f"Cannot read the video {path} from frame {number} on: {error.strerror}. Encode it again."
        if not number:
            raise DriftwiseError(failure) from error
        # A recording that breaks off ends with one unreadable frame, so those before it are not lost.
        yield f"{path.name}#{number}", None, partial(_raise, failure)
    if not number:
        raise DriftwiseError(f"{path} holds no video frames. Give another file.")


def _decoded(container: Any, stream: Any) -> Iterator[tuple[float | None, Any]]:
    """Each frame with its time, in the order of showing. A packet that the decoder rejects gives None."""
    import av

    # The decoder holds frames back and reorders them, so a failure waits until its time has come.
    failed: list[float] = []

    def failures(until: float) -> Iterator[tuple[float | None, None]]:
        while failed and failed[0] <= until:
            seconds = heapq.heappop(failed)
            yield seconds if math.isfinite(seconds) else None, None

    for packet in _packets(container, stream):
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            timed = packet is not None and packet.pts is not None
            heapq.heappush(failed, float(packet.pts * stream.time_base) if timed else -math.inf)
            continue
        for frame in frames:
            seconds = None if frame.pts is None else float(frame.pts * stream.time_base)
            yield from failures(math.inf if seconds is None else seconds)
            yield seconds, frame
    yield from failures(math.inf)


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    """The packets, and then None, which makes the decoder hand over its last frames, even if the file breaks off."""
    try:
        yield from (packet for packet in container.demux(stream) if packet.size)
    except Exception:
        yield None
        raise
    yield None


def as_shown(frame: Any, pixel_shape: Fraction | None, name: object) -> Picture:
    """Cameras store the sensor's picture, with the shape of its pixels and a matrix that turns or mirrors it."""
    from av.sidedata.sidedata import SideDataContainer

    is_deep = frame.format.components[0].bits > 8
    image = from_values(frame.to_ndarray(format="rgb48le"), name) if is_deep else frame.to_image()
    if pixel_shape and pixel_shape != 1:
        check_size(width := max(1, round(frame.width * pixel_shape)), frame.height, name)
        image = by_band(image, lambda band: band.resize((width, frame.height)))
    # frame.side_data would tie the frame into a reference cycle, which keeps its pixels until the next collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return image
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if a * d < b * c:
        image, a, b = by_band(image, ImageOps.mirror), -a, -b
    return by_band(image, lambda band: band.rotate(round(-math.degrees(math.atan2(b, a))), expand=True))


def _damaged(path: Path, number: int) -> str:
    return f"Cannot decode this frame of {path}. The picture may be damaged from frame {number} on, up to a key frame."


def _raise(message: str) -> Picture:
    raise DriftwiseError(message)
