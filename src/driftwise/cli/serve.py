"""`driftwise serve`."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from driftwise.cli.options import DATA, ModelOptions, check_min_score, names
from driftwise.cli.output import assignments
from driftwise.deploy.serve.limits import Limits
from driftwise.deploy.serve.listening import listen, read_token, url_of
from driftwise.errors import DriftwiseError, require

_SERVER = Group("Server", sort_key=3)
_METHOD = Group("Method", sort_key=4)
_LIMITS = Group("Limits", sort_key=5)
_DAY = 86_400


def serve(
    *,
    model: ModelOptions,
    states: Annotated[Path, Parameter(group=_SERVER)],
    source: Annotated[str | None, Parameter(group=DATA)] = None,
    source_domains: Annotated[str | None, Parameter(group=DATA)] = None,
    columns: Annotated[str | None, Parameter(group=DATA)] = None,
    host: Annotated[str, Parameter(group=_SERVER)] = "127.0.0.1",
    port: Annotated[int, Parameter(group=_SERVER)] = 8000,
    token_file: Annotated[Path | None, Parameter(group=_SERVER)] = None,
    no_token: Annotated[bool, Parameter(group=_SERVER, show_default=False)] = False,
    save_seconds: Annotated[float, Parameter(group=_SERVER)] = 30,
    model_name: Annotated[str, Parameter(group=_SERVER)] = "driftwise",
    method: Annotated[str | None, Parameter(group=_METHOD)] = None,
    settings: Annotated[
        tuple[str, ...], Parameter(name="--set", group=_METHOD, consume_multiple=True, show_default=False)
    ] = (),
    guard: Annotated[bool, Parameter(group=_METHOD, show_default=False)] = False,
    no_monitor: Annotated[bool, Parameter(group=_METHOD, show_default=False)] = False,
    multilabel: Annotated[bool, Parameter(group=_METHOD, show_default=False)] = False,
    min_score: Annotated[float, Parameter(group=_METHOD)] = 0.5,
    features: Annotated[str | None, Parameter(group=_METHOD)] = None,
    seed: Annotated[int | None, Parameter(group=_METHOD)] = None,
    device: Annotated[str, Parameter(group=_METHOD)] = "auto",
    fast: Annotated[bool, Parameter(group=_METHOD, show_default=False)] = False,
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
        source: Images of the kind that the model was trained on, labelled for a classifier. Needed only the first time.
        source_domains: The domains of --source to use, separated by commas.
        columns: The headings of a manifest as --source, if they are not the usual ones: path=photo,label=species.
        host: The address to listen on. Any but loopback needs a token, or --no-token.
        port: 0 takes any free port.
        token_file: A file with the token that clients must send. By default the variable DRIFTWISE_TOKEN, if it is set.
        no_token: Allow an address other than loopback without a token.
        save_seconds: A stream is saved this long after its first unsaved image.
        model_name: The model's name in the /v2 routes.
        method: A name, or your own as file.py:Class. By default that of --states, or else auto.
        settings: The method's settings, as in --set lr=1e-4.
        guard: Roll a stream back to its last healthy state on collapse.
        no_monitor: Do not measure the streams' health.
        multilabel: The model's outputs are independent yes-or-no answers.
        min_score: A detector's boxes with a lower score are left out.
        features: The module whose input is the features, if that is not the last linear layer.
        seed: Of the method's random draws. By default that of --states, or else 0.
        device: cpu, cuda, cuda:1, ...; auto is CUDA where there is one.
        fast: Trade exactness for speed: bfloat16, channels-last and compilation.
        max_megabytes: Of a request's body.
        max_pixels: Of a request's images together.
        max_streams: Streams with a state. None is ever dropped unasked.
        max_queue: Requests that await their reply.
        max_batch: Images in one call of the adapter, and so in one request.
    """
    limits = Limits(megabytes=max_megabytes, pixels=max_pixels, streams=max_streams, queue=max_queue, batch=max_batch)
    check_min_score(min_score)
    if not 0 < save_seconds <= _DAY:
        raise DriftwiseError(f"--save-seconds cannot be {save_seconds:g}. Give a number above 0, up to {_DAY:,}.")
    if not re.fullmatch(r"\w[\w.-]*", model_name):
        raise DriftwiseError(f"--model-name cannot be {model_name!r}. Use letters, digits, dots and dashes.")
    if source_domains and not source:
        raise DriftwiseError("--source-domains chooses among the domains of --source. Give that too.")
    chosen, token = assignments(settings), read_token(token_file)
    if no_token and token is not None:
        raise DriftwiseError("There is a token, and also --no-token. Leave out one of them.")
    for package in ("fastapi", "prometheus_client", "uvicorn"):
        require(package, "serve")

    # The port and the folder are taken before the slow work, so that a clash shows at once.
    with listen(host, port, may_be_remote=no_token or token is not None) as listener:
        from driftwise.deploy.predict import Adaptation
        from driftwise.deploy.serve.server import Server
        from driftwise.deploy.serve.service import Service
        from driftwise.deploy.serve.state_folder import StateFolder
        from driftwise.runs.setup import Loader, find_device

        how = Adaptation(
            method=method,
            settings=chosen,
            source=source,
            source_domains=names(source_domains),
            columns=columns,
            seed=seed,
            features=features,
            multilabel=multilabel,
            monitor=not no_monitor,
            guard=guard,
            fast=fast,
        )
        place, folder = find_device(device), StateFolder(states.expanduser())
        with folder.locked():
            loaded = Loader().model(model.spec())
            loaded.module.to(place)
            service = Service(folder.adapter(loaded, how), loaded, folder, limits, save_seconds, min_score)
            server = Server(service, model_name, token)
            with server.stopped_by_signals():
                where = f"{url_of(listener)}, with {_streams(len(service.records))} from {states}"
                print(f"Serving {service.adapter.name} at {where}. Ctrl-C stops it.", flush=True)
                server.run([listener])
    print(f"Stopped, with {_streams(len(service.records))} saved in {states}.")


def _streams(count: int) -> str:
    return f"{count:,} stream" + "s" * (count != 1)
