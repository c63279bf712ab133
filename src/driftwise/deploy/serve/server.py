"""Putting a server together, and stopping it without losing a state."""

import asyncio
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from driftwise.deploy.serve.admission import Admission
from driftwise.deploy.serve.batcher import Batcher
from driftwise.deploy.serve.routes import make_app
from driftwise.deploy.serve.service import Service

# With the last batch and its saves, a stop then ends well within the 10 seconds that a container is usually given.
_ANSWER_SECONDS, _SEND_SECONDS = 2, 1


class Server(uvicorn.Server):
    """`run([listener])` serves until `should_exit` is set, and then saves every stream."""

    def __init__(self, service: Service, model_name: str, token: str | None) -> None:
        self.batcher, self._admission = Batcher(service), Admission(service.limits, token)
        config = uvicorn.Config(
            make_app(self.batcher, self._admission, model_name),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            # Longer than a proxy's usual minute, so that the proxy closes an idle connection and loses no request.
            timeout_keep_alive=75,
        )
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        with self.batcher.running():
            super().run(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own time limit would cut off requests that are being learnt from, and answer in plain text."""
        self._admission.stop()
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.to_thread(self.batcher.stop, _ANSWER_SECONDS)
        await asyncio.wait([closing], timeout=_SEND_SECONDS)

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        """uvicorn raises a signal again once it has stopped, which would end the process before the last save."""
        before = {number: signal.signal(number, self.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
