"""Which requests get in: the token, room in the queue, and the size of the body."""

import asyncio
import hmac
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fastapi import Request
from starlette.requests import ClientDisconnect

from driftwise.deploy.serve.limits import STOPPING, UPLOAD_SECONDS, Limits, Refusal

# An upload has stalled if it takes longer than this for so many bytes.
_STALL_SECONDS, _STALL_BYTES = 1.0, 10_000


@dataclass(eq=False)
class Place:
    stream: str | None = None
    upload: asyncio.Timeout | None = None
    """While the body is arriving."""
    stalls_at: float = 0


class Admission:
    """Used from the event loop alone, so it needs no lock."""

    def __init__(self, limits: Limits, token: str | None) -> None:
        self._limits, self._token = limits, token
        self.stopping = False
        self.places: set[Place] = set()
        """Requests that are being received, are waiting or are being answered."""

    async def authorize(self, request: Request) -> None:
        if self._token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self._token.encode()):
                raise Refusal(401, "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'.")
        elif "origin" in request.headers:
            # Any web page that is open on this machine could otherwise post to loopback.
            raise Refusal(403, "A server without a token takes no requests from web pages. Start it with a token.")

    @contextmanager
    def place(self, stream: str | None = None) -> Iterator[Place]:
        """A place in the queue. It is taken before the body is read, so the queue's limit bounds memory too."""
        if self.stopping:
            raise Refusal(503, STOPPING)
        place = Place()
        if stream is not None:
            self.assign(place, stream)
        if not self._has_room(self.places, most := self._limits.queue):
            raise Refusal(503, f"The queue is full, with {most:,} requests. Try again soon, or skip the frame.")
        self.places.add(place)
        try:
            yield place
        finally:
            self.places.discard(place)

    def assign(self, place: Place, stream: str) -> None:
        """One camera that sends too fast must leave room for the others."""
        share = -(-self._limits.queue // 2)
        if not self._has_room({other for other in self.places if other.stream == stream}, share):
            raise Refusal(429, f"The stream {stream!r} has {share:,} requests waiting. Await replies, or skip frames.")
        place.stream = stream

    def stop(self) -> None:
        self.stopping = True
        for place in self.places:
            _end_upload(place)

    async def body(self, request: Request, place: Place) -> bytes:
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "The body is compressed. Send it without Content-Encoding.")
        self._limits.check_body(int(request.headers.get("content-length", 0)))
        received = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS) as place.upload:
                place.stalls_at = time.monotonic() + _STALL_SECONDS
                async for chunk in request.stream():
                    if len(received) % _STALL_BYTES + len(chunk) >= _STALL_BYTES:
                        place.stalls_at = time.monotonic() + _STALL_SECONDS
                    received += chunk
                    self._limits.check_body(len(received))
        except TimeoutError:
            slow = Refusal(408, "The body arrived too slowly. Send it again.")
            raise Refusal(503, STOPPING) if self.stopping else slow from None
        except ClientDisconnect:
            raise Refusal(400, "The connection closed before the body was whole. Send it again.") from None
        finally:
            place.upload = None
        return bytes(received)

    def _has_room(self, places: set[Place], most: int) -> bool:
        """A stalled upload keeps its place only until another request needs it."""
        if len(places) < most:
            return True
        stalled = next((place for place in places if place.upload and place.stalls_at <= time.monotonic()), None)
        if stalled:
            _end_upload(stalled)
            self.places.remove(stalled)
        return stalled is not None


def _end_upload(place: Place) -> None:
    if place.upload and not place.upload.expired():
        place.upload.reschedule(0)
