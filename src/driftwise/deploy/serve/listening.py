"""Where a server listens, and the token that guards it."""

import ipaddress
import os
import re
import socket
from pathlib import Path

from driftwise.errors import DriftwiseError

TOKEN_VARIABLE = "DRIFTWISE_TOKEN"
_SHORTEST_TOKEN = 16


def read_token(file: Path | None) -> str | None:
    """From the file, or else from the environment. A flag's value would show in the list of processes."""
    try:
        token = os.environ.get(TOKEN_VARIABLE) if file is None else file.expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise DriftwiseError(f"Cannot read a token from {file}: {error}. Give a text file in UTF-8.") from error
    if token is not None and not re.fullmatch(rf"[!-~]{{{_SHORTEST_TOKEN},}}", token := token.strip()):
        raise DriftwiseError(
            f"The token in {file or TOKEN_VARIABLE} must be {_SHORTEST_TOKEN} or more ASCII characters, without "
            "spaces. Make one with: openssl rand -hex 16"
        )
    return token


def listen(host: str, port: int, *, may_be_remote: bool) -> socket.socket:
    if not 0 <= port < 2**16:
        raise DriftwiseError(f"--port cannot be {port}. Give 1 to 65535, or 0 for any free port.")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_remote or ipaddress.ip_address(address[0]).is_loopback):
            raise DriftwiseError(
                f"On {host}, other machines could steer and reset every stream. Give a token in {TOKEN_VARIABLE} or "
                "--token-file, or pass --no-token if the network keeps strangers out."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise DriftwiseError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from error
    # Connections inherit this. asyncio sets it only on sockets of its own making, and without it a reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
