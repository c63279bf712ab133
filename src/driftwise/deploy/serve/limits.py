"""What a server refuses, and with which HTTP status."""

import unicodedata
from dataclasses import asdict, dataclass

from driftwise.errors import DriftwiseError

LONGEST_NAME = 64
"""In bytes of UTF-8. Each may take three characters in a file's name, which has room for 255."""
UPLOAD_SECONDS = 30.0
STOPPING = "The server is stopping, and has not used this request. Send it again later."


class Refusal(DriftwiseError):
    """A request that gets no answer. The message goes to the client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each is the flag `--max-NAME` of `driftwise serve`."""

    megabytes: float = 16
    pixels: int = 16_000_000
    streams: int = 1000
    queue: int = 256
    batch: int = 32

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 < value < float("inf"):
                raise DriftwiseError(f"--max-{name} cannot be {value:g}. Give a number above 0.")

    def check_body(self, size: int) -> None:
        if size > self.megabytes * 1e6:
            raise Refusal(
                413, f"The body is past the limit of {self.megabytes:g} MB. Send less, or raise --max-megabytes."
            )

    def check_images(self, count: int) -> None:
        if count > self.batch:
            raise Refusal(
                413,
                f"The request has {count:,} images, past the limit of {self.batch:,}. Split it, or raise --max-batch.",
            )

    def check_pixels(self, count: int) -> None:
        if count > self.pixels:
            raise Refusal(
                413,
                f"The request has {count:,} pixels as sent or once resized, past the limit of {self.pixels:,}. Scale "
                "it down, crop it, or raise --max-pixels.",
            )

    def check_streams(self, count: int) -> None:
        if count > self.streams:
            raise Refusal(
                429,
                f"There is no room for another stream: the limit is {self.streams:,}. Drop one that has ended with "
                "DELETE /streams/NAME, or raise --max-streams.",
            )


def stream_name(given: str) -> str:
    """The name under which a stream is kept. An accent counts the same whether it is composed or not."""
    name = unicodedata.normalize("NFC", given)
    # U+FFFD stands for any bytes of a URL that are not UTF-8, so it would merge different names.
    if not name.isprintable() or "\ufffd" in name or not 0 < len(name.encode()) <= LONGEST_NAME:
        raise Refusal(
            400, f"A stream cannot be called {given[:80]!r}. Give printable text of 1 to {LONGEST_NAME} bytes in UTF-8."
        )
    return name
