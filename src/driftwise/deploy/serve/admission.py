"""Which requests get in: the token, room in the queue, and the size of the body."""

import asyncio
import hmac
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request
from starlette.requests import ClientDisconnect

from driftwise.deploy.serve.limits import UPLOAD_SECONDS, Limits, Refusal


class Admission:
    """Used from the event loop alone, so it needs no lock."""

    def __init__(self, limits: Limits, token: str | None) -> None:
        self._limits, self._token = limits, token
        self.admitted = 0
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
    def place(self) -> Iterator[None]:
        """A place in the queue. It is taken before the body is read, so the queue's limit bounds memory too."""
        if self.admitted >= self._limits.queue:
            raise Refusal(
                503, f"The queue is full, with {self.admitted:,} requests. Try again soon, or skip the frame."
            )
        self.admitted += 1
        try:
            yield
        finally:
            self.admitted -= 1

    async def body(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "The body is compressed. Send it without Content-Encoding.")
        self._limits.check_body(int(request.headers.get("content-length", 0)))
        received = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    received += chunk
                    self._limits.check_body(len(received))
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {UPLOAD_SECONDS:g} seconds. Send it again.") from None
        except ClientDisconnect:
            raise Refusal(400, "The connection closed before the body was whole. Send it again.") from None
        return bytes(received)
