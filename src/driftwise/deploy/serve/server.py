"""Putting a server together, and stopping it without losing a state."""

import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from driftwise.deploy.serve.batcher import Batcher
from driftwise.deploy.serve.routes import make_app
from driftwise.deploy.serve.service import Service

_GRACE_SECONDS = 20


class Server(uvicorn.Server):
    """`run([listener])` serves until `should_exit` is set, answers what is queued, and saves every stream."""

    def __init__(self, service: Service, model_name: str, token: str | None) -> None:
        self.batcher = Batcher(service)
        config = uvicorn.Config(
            make_app(self.batcher, model_name, token),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            # Longer than a proxy's usual minute, so that the proxy closes an idle connection and loses no request.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        with self.batcher.running():
            super().run(sockets)

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        """uvicorn raises a signal again once it has stopped, which would end the process before the last save."""
        before = {number: signal.signal(number, self.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
