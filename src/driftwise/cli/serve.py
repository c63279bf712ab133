"""`driftwise serve`."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from driftwise.cli.options import METHOD, AdaptationOptions, ModelOptions, check_row_flags
from driftwise.deploy.serve.limits import Limits
from driftwise.deploy.serve.listening import listen, read_token, url_of
from driftwise.errors import DriftwiseError, require

_SERVER = Group("Server", sort_key=3)
_LIMITS = Group("Limits", sort_key=5)
_DAY = 86_400


def serve(
    *,
    model: ModelOptions,
    states: Annotated[Path, Parameter(group=_SERVER)],
    adapting: AdaptationOptions | None = None,
    host: Annotated[str, Parameter(group=_SERVER)] = "127.0.0.1",
    port: Annotated[int, Parameter(group=_SERVER)] = 8000,
    token_file: Annotated[Path | None, Parameter(group=_SERVER)] = None,
    no_token: Annotated[bool, Parameter(group=_SERVER, show_default=False)] = False,
    save_seconds: Annotated[float, Parameter(group=_SERVER)] = 30,
    model_name: Annotated[str, Parameter(group=_SERVER)] = "driftwise",
    min_score: Annotated[float, Parameter(group=METHOD)] = 0.5,
    top: Annotated[int, Parameter(group=METHOD)] = 0,
    device: Annotated[str, Parameter(group=METHOD)] = "auto",
    max_megabytes: Annotated[float, Parameter(group=_LIMITS)] = Limits.megabytes,
    max_pixels: Annotated[int, Parameter(group=_LIMITS)] = Limits.pixels,
    max_streams: Annotated[int, Parameter(group=_LIMITS)] = Limits.streams,
    max_queue: Annotated[int, Parameter(group=_LIMITS)] = Limits.queue,
    max_batch: Annotated[int, Parameter(group=_LIMITS)] = Limits.batch,
) -> None:
    """Serve a model over HTTP, adapting to each camera separately.

    POST an image file to /streams/NAME/predict. Ctrl-C or SIGTERM saves every stream, and the same command goes on.

    Args:
        states: The folder in which the streams' states are kept. One server uses it at a time.
        host: The address to listen on. Any but loopback needs a token, or --no-token.
        port: 0 takes any free port.
        token_file: A file with the token that clients must send. By default the variable DRIFTWISE_TOKEN, if it is set.
        no_token: Allow an address other than loopback without a token.
        save_seconds: A stream is saved this long after its first unsaved image.
        model_name: The model's name in the /v2 routes.
        min_score: A detector's boxes with a lower score are left out.
        top: List this many of a classifier's best classes in each reply, with their probabilities.
        device: cpu, cuda, cuda:1, ...; auto is CUDA where there is one.
        max_megabytes: Of a request's body.
        max_pixels: Of a request's images together.
        max_streams: Streams with a state. None is ever dropped unasked.
        max_queue: Requests that await their reply.
        max_batch: Images in one call of the adapter, and so in one request.
    """
    limits = Limits(megabytes=max_megabytes, pixels=max_pixels, streams=max_streams, queue=max_queue, batch=max_batch)
    check_row_flags(min_score, top)
    if not 0 < save_seconds <= _DAY:
        raise DriftwiseError(f"--save-seconds cannot be {save_seconds:g}. Give a number above 0, up to {_DAY:,}.")
    if not re.fullmatch(r"\w[\w.-]*", model_name):
        raise DriftwiseError(f"--model-name cannot be {model_name!r}. Use letters, digits, dots and dashes.")
    token = read_token(token_file)
    if no_token and token is not None:
        raise DriftwiseError("There is a token, and also --no-token. Leave out one of them.")
    for package in ("fastapi", "prometheus_client", "uvicorn"):
        require(package, "serve")

    # The port and the folder are taken before the slow work, so that a clash shows at once.
    with listen(host, port, may_be_remote=no_token or token is not None) as listener:
        from driftwise.deploy.rows import RowOptions
        from driftwise.deploy.serve.server import Server
        from driftwise.deploy.serve.service import Service
        from driftwise.deploy.serve.state_folder import StateFolder
        from driftwise.runs.setup import find_device

        how = (adapting or AdaptationOptions()).adaptation()
        place, folder = find_device(device), StateFolder(states.expanduser())
        with folder.locked():
            loaded = model.load()
            loaded.module.to(place)
            service = Service(loaded, how, folder, limits, save_seconds, RowOptions(min_score, top))
            server = Server(service, model_name, token)
            with server.stopped_by_signals():
                where = f"{url_of(listener)}, with {_streams(len(service.records))} from {states}"
                print(f"Serving {service.adapter.name} at {where}. Ctrl-C stops it.", flush=True)
                server.run([listener])
    print(f"Stopped, with {_streams(len(service.records))} saved in {states}.")


def _streams(count: int) -> str:
    return f"{count:,} stream" + "s" * (count != 1)
