"""The server's HTTP routes."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from driftwise import __version__
from driftwise.deploy.serve import inference_protocol as protocol
from driftwise.deploy.serve.admission import Admission
from driftwise.deploy.serve.batcher import Batcher
from driftwise.deploy.serve.limits import Refusal, stream_name
from driftwise.deploy.serve.metrics import RequestMetrics, ServerMetrics
from driftwise.deploy.serve.service import Record
from driftwise.errors import DriftwiseError

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}


def make_app(batcher: Batcher, admission: Admission, model_name: str) -> FastAPI:
    registry = ServerMetrics(batcher, admission).registry
    # FastAPI's own documentation pages would load scripts from other hosts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(RequestMetrics, registry=registry)
    for kind in (DriftwiseError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_reply)
    guarded = [Depends(admission.authorize)]
    app.include_router(_stream_routes(batcher, admission), dependencies=guarded)
    app.include_router(_protocol_routes(batcher, admission, model_name), dependencies=guarded)

    @app.get("/metrics", dependencies=guarded)
    def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"Content-Type": content_type})

    # These need no token, since a load balancer's probes have none.
    @app.get("/v2/health/live")
    @app.get("/v2/health/ready")
    async def health(request: Request) -> Response:
        state = {"live": batcher.alive, **_readiness(batcher, admission)}
        return JSONResponse(state, 200 if state[request.url.path.rpartition("/")[2]] else 503)

    return app


def _stream_routes(batcher: Batcher, admission: Admission) -> APIRouter:
    routes, service = APIRouter(), batcher.service

    @routes.post("/streams/{name:path}/predict")
    async def predict(name: str, request: Request) -> Response:
        service.check_room(name := stream_name(name))
        with admission.place(name) as place:
            reply = await asyncio.wrap_future(batcher.predict(name, [await admission.body(request, place)]))
        return JSONResponse(reply.rows[0])

    @routes.post("/streams/{name:path}/teach")
    async def teach(name: str, request: Request) -> Response:
        if len(labels := request.query_params.getlist("class")) != 1:
            raise Refusal(400, "Name the image's class once, as in /streams/NAME/teach?class=cat.")
        with admission.place(name := stream_name(name)) as place:
            lesson = partial(service.teach, await admission.body(request, place), labels[0])
            await asyncio.wrap_future(batcher.apply(name, lesson))
        return JSONResponse({"taught": name, "class": labels[0]})

    @routes.get("/streams")
    async def list_streams() -> Response:
        return JSONResponse({"streams": [_described(*entry) for entry in service.records.copy().items()]})

    @routes.get("/streams/{name:path}")
    async def inspect(name: str) -> Response:
        return JSONResponse(_described(name := stream_name(name), service.record(name)))

    @routes.post("/streams/{name:path}/reset")
    async def reset(name: str) -> Response:
        with admission.place(stream := stream_name(name)):
            await asyncio.wrap_future(batcher.apply(stream, service.reset))
        return JSONResponse({"reset": name})

    @routes.delete("/streams/{name:path}")
    async def drop(name: str) -> Response:
        with admission.place(stream := stream_name(name)):
            await asyncio.wrap_future(batcher.apply(stream, service.drop))
        return JSONResponse({"dropped": name})

    return routes


def _protocol_routes(batcher: Batcher, admission: Admission, model_name: str) -> APIRouter:
    routes, service = APIRouter(), batcher.service

    def check_model(request: Request) -> None:
        asked = request.path_params
        if asked["model"] != model_name or asked.get("version", protocol.VERSION) != protocol.VERSION:
            raise Refusal(404, f"This server has only the model {model_name!r}, in version {protocol.VERSION}.")

    @routes.get("/v2")
    async def server_metadata() -> Response:
        extensions = ["binary_tensor_data", "classification", "sequence", "sequence(string_id)"]
        return JSONResponse({"name": "driftwise", "version": __version__, "extensions": extensions})

    async def model_metadata(request: Request) -> Response:
        check_model(request)
        return JSONResponse(protocol.metadata(service, model_name))

    async def model_ready(request: Request) -> Response:
        check_model(request)
        state = {"name": model_name, **_readiness(batcher, admission)}
        return JSONResponse(state, 200 if state["ready"] else 503)

    async def infer(request: Request) -> Response:
        check_model(request)
        with admission.place() as place:
            body = await admission.body(request, place)
            asked = protocol.read_request(body, request.headers.get(protocol.HEADER_LENGTH), service)
            admission.assign(place, asked.stream)
            reply = await asyncio.wrap_future(batcher.predict(asked.stream, asked.payload, asked.starts, asked.ends))
        return protocol.write_response(asked, reply, model_name, service.model.classes)

    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        routes.get(model)(model_metadata)
        routes.get(f"{model}/ready")(model_ready)
        routes.post(f"{model}/infer")(infer)
    return routes


def _readiness(batcher: Batcher, admission: Admission) -> dict[str, Any]:
    if batcher.service.saver.failing:
        return {"ready": False, "error": "Streams cannot be saved. The server's log has the cause."}
    return {"ready": batcher.alive and not admission.stopping}


def _described(name: str, record: Record) -> dict[str, Any]:
    return {"name": name, "images": record.images, **record.health}


async def _error_reply(request: Request, error: Exception) -> Response:
    """Every error is `{"error": cause}`, the form that the Open Inference Protocol prescribes."""
    if isinstance(error, HTTPException):
        message = f"{error.detail}. To label an image, POST it to /streams/NAME/predict."
        return JSONResponse({"error": message}, error.status_code, error.headers)
    if isinstance(error, DriftwiseError):
        status = error.status if isinstance(error, Refusal) else 400
        return JSONResponse({"error": str(error)}, status, _ERROR_HEADERS.get(status))
    return JSONResponse({"error": f"The server failed with {type(error).__name__}. Its log has the cause."}, 500)
