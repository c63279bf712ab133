"""A live camera: an RTSP or HTTP stream, or a capture device."""

import itertools
import re
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from driftwise.data.images import check_size
from driftwise.data.preprocessing import Preprocessing
from driftwise.data.unlabelled import UnlabelledBatch, next_batches
from driftwise.data.video import CONTAINERS, Frame, as_shown
from driftwise.errors import DriftwiseError, DriftwiseWarning, require

_URL = re.compile(r"(rtsps?|https?)://(?:[^/?#]*@)?([^/?#]*)(.*)", re.IGNORECASE)
_DEVICE = re.compile(r"(?:(avfoundation|dshow):|(?=/dev/(?:video\d|v4l/)))(.+)")
_STREAM_OPTIONS = {
    "rtsp_transport": "tcp",  # Over UDP, a lost packet smears the picture up to the next key frame.
    "protocol_whitelist": "rtsp,rtsps,rtp,http,https,tcp,tls,crypto",
    "format_whitelist": f"{CONTAINERS},hls,mpjpeg,png_pipe,rtsp",
}
_TIMEOUT, _FIRST_PATIENCE = 10.0, 10.0
"""Seconds of silence that end a connection, and for which a camera that has never answered is tried again."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0


def is_camera(data: str) -> bool:
    return bool(_URL.match(data) or _DEVICE.match(data))


class Camera:
    """A thread decodes every frame and keeps only the newest, so a slow reader skips frames and never falls behind.

    A frame's name is the time at which it came, in UTC. The address is never shown, since a password may be in any
    part of it: `name` has only its host.
    """

    items: list[str] | None = None
    notes: tuple[str, ...] = ()

    def __init__(self, address: str, most: int | None = None) -> None:
        """It gives frames until it is stopped, or has given the `most`."""
        self._av = require("av", "video")
        if most is not None and most < 1:
            raise DriftwiseError(f"--frames cannot be {most}. Give 1 or more.")
        self._how: dict[str, Any]
        if url := _URL.match(address):
            # With an @ further on, it is unclear where the password ends.
            host = "…" if "@" in url[3] else url[2]
            self.name, address = f"{url[1].lower()}://{host}", url[1].lower() + address[len(url[1]) :]
            self._how = {"file": address, "container_options": _STREAM_OPTIONS}
        elif device := _DEVICE.match(address):
            self.name, kind = address, device[1] or "video4linux2,v4l2"
            if kind not in self._av.formats_available:
                raise DriftwiseError(f"PyAV cannot open {address} on this system. Serve the device as an RTSP stream.")
            self._how = {"file": f"video={device[2]}" if kind == "dshow" else device[2], "format": kind.split(",")[0]}
        self.skipped = 0
        """So far."""
        self._most, self._is_stopped = most, False
        self._arrival = threading.Condition()
        self._newest: tuple[int, Frame] | None = None
        self._failure: Exception | None = None

    def stop(self) -> None:
        """It takes no lock, so a signal handler can call it."""
        self._is_stopped = True

    def batches(self, batch_size: int, preprocessing: Preprocessing) -> Generator[UnlabelledBatch, None, None]:
        (reader := threading.Thread(target=self._keep_reading, name="driftwise-camera", daemon=True)).start()
        try:
            frames = itertools.islice(self._frames(), self._most)
            while batches := next_batches(frames, batch_size, preprocessing):
                yield from batches
        finally:
            self.stop()
            reader.join(1)

    def _frames(self) -> Iterator[Frame]:
        last = 0
        while not self._is_stopped:
            with self._arrival:
                self._arrival.wait_for(lambda: self._newest, 0.1)
                newest, self._newest = self._newest, None
            if newest:
                self.skipped, last = self.skipped + newest[0] - last - 1, newest[0]
                yield newest[1]
            elif self._failure:
                raise self._failure

    def _keep_reading(self) -> None:
        began, pause, count, is_lost = time.monotonic(), _SHORTEST_PAUSE, 0, False
        while not self._is_stopped:
            before, cause = count, "the stream ended"
            try:
                for frame in self._decoded():
                    if is_lost:
                        self._note("sends frames again.")
                    count, pause, is_lost = count + 1, _SHORTEST_PAUSE, False
                    with self._arrival:
                        self._newest = count, frame
                        self._arrival.notify()
            except (self._av.FFmpegError, OSError) as error:
                cause = str(error.strerror)  # The error's own text has the address.
            except Exception as error:
                self._failure = error
                return
            if not count and (re.search("40[13]", cause) or time.monotonic() - began > _FIRST_PATIENCE):
                remedy = "Check that it is on, and its address, user name and password."
                self._failure = DriftwiseError(f"Cannot read the camera {self.name}: {cause}. {remedy}")
                return
            # An address that gives one picture at a time has not failed when it ends.
            if count and count - before != 1 and not (is_lost or self._is_stopped):
                is_lost = True
                self._note(f"is lost: {cause}. Reconnecting.")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE if count else 1)

    def _decoded(self) -> Iterator[Frame]:
        with self._av.open(**self._how, timeout=_TIMEOUT, metadata_errors="replace") as container:
            if not container.streams.video or (container.duration or 0) > self._av.time_base:
                raise DriftwiseError(f"{self.name} sends no live video. If it is a recording, download it first.")
            stream = container.streams.video[0]
            for packet in container.demux(stream):
                if self._is_stopped:
                    return
                try:
                    frames = packet.decode()
                except self._av.InvalidDataError:  # As until the first key frame.
                    continue
                for frame in frames:
                    check_size(frame.width, frame.height, self.name)
                    name = datetime.now(UTC).isoformat(timespec="microseconds")
                    yield name, frame.time, partial(as_shown, frame, stream.sample_aspect_ratio, self.name)

    def _note(self, event: str) -> None:
        warnings.warn(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC: {self.name} {event}", DriftwiseWarning, stacklevel=1)
