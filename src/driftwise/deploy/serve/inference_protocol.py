"""The messages of the Open Inference Protocol, as KServe and Triton speak it, with its extension for binary tensors."""

import base64
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fastapi import Response
from pydantic import BaseModel, NonNegativeInt, PositiveInt, StrictInt, ValidationError, model_validator

from driftwise.deploy.serve.decoding import Payload, input_shape
from driftwise.deploy.serve.limits import Limits, Refusal, stream_name
from driftwise.deploy.serve.service import Reply, Service

HEADER_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"


class _Message(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Some clients write null for a field that they leave out."""
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class _TensorParameters(_Message):
    classification: NonNegativeInt = 0
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None


class _Input(_Message):
    name: str
    shape: list[PositiveInt]
    datatype: str
    data: list[Any] | None = None
    parameters: _TensorParameters = _TensorParameters()


class _Output(_Message):
    name: str
    parameters: _TensorParameters = _TensorParameters()


class _Parameters(_Message):
    sequence_id: StrictInt | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    binary_data_output: bool = False


class _Request(_Message):
    id: str | None = None
    inputs: list[_Input]
    outputs: list[_Output] = []
    parameters: _Parameters = _Parameters()


@dataclass(frozen=True)
class Inference:
    id: str | None
    stream: str
    payload: Payload
    starts: bool
    ends: bool
    outputs: dict[str, bool]
    """The outputs that are asked for, and whether each is to be binary."""
    class_count: int
    """If not 0, `logits` is to name so many of the best classes."""


def metadata(service: Service, model_name: str) -> dict[str, Any]:
    return {
        "name": model_name,
        "versions": [VERSION],
        "platform": "driftwise",
        "inputs": [{"name": "images", "datatype": "FP32", "shape": input_shape(service.model.preprocessing)}],
        "outputs": _outputs(service),
    }


def read_request(body: bytes, header_length: str | None, service: Service) -> Inference:
    try:
        split = len(body) if header_length is None else int(header_length)
        request = _Request.model_validate_json(body[: max(split, 0)])
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the body"
        raise Refusal(400, f"This is no inference request. In {place}: {problem['msg']}.") from None
    except ValueError:
        raise Refusal(400, f"{HEADER_LENGTH} must be the number of bytes of JSON that begin the body.") from None
    parameters = request.parameters
    if not parameters.sequence_id:
        raise Refusal(400, "The request names no stream. Give the camera's name or number as the sequence_id.")
    if [given.name for given in request.inputs] != ["images"]:
        raise Refusal(400, "The model takes one input, called 'images'.")
    offered = [output["name"] for output in _outputs(service)]
    if unknown := [output.name for output in request.outputs if output.name not in offered]:
        raise Refusal(400, f"There is no output {unknown[0][:80]!r}. Ask for {' or '.join(offered)}.")
    counts = {output.name: output.parameters.classification for output in request.outputs}
    if counts.get("rows"):
        raise Refusal(400, "Only the output 'logits' takes a classification, or class_count. Leave it out for 'rows'.")
    asked = {output.name: output.parameters.binary_data for output in request.outputs} or dict.fromkeys(offered)
    return Inference(
        request.id,
        stream_name(str(parameters.sequence_id)),
        _payload(request.inputs[0], body[split:], service.limits),
        parameters.sequence_start,
        parameters.sequence_end,
        {name: parameters.binary_data_output if binary is None else binary for name, binary in asked.items()},
        counts.get("logits", 0),
    )


def write_response(inference: Inference, reply: Reply, model_name: str, classes: Sequence[str] | None) -> Response:
    outputs, attached = [], []
    for name, binary in inference.outputs.items():
        output: dict[str, Any]
        if name == "logits" and not inference.class_count:
            logits = reply.answer.float().numpy(force=True)
            # JSON has no infinity, which a model may give to a class that it rules out.
            data, raw = np.nan_to_num(logits).ravel().tolist(), logits.astype("<f4").tobytes()
            output = {"name": name, "datatype": "FP32", "shape": logits.shape}
        else:
            texts = np.array([json.dumps(row) for row in reply.rows], object)
            if name == "logits":
                texts = _best_classes(reply.answer, inference.class_count, classes)
            data = texts.ravel().tolist()
            raw = b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, data))
            output = {"name": name, "datatype": "BYTES", "shape": texts.shape}
        outputs.append(output | ({"parameters": {"binary_data_size": len(raw)}} if binary else {"data": data}))
        attached += [raw] if binary else []
    message = {"model_name": model_name, "model_version": VERSION, "outputs": outputs}
    header = json.dumps(message if inference.id is None else {"id": inference.id, **message}).encode()
    if not attached:
        return Response(header, media_type="application/json")
    return Response(b"".join([header, *attached]), 200, {HEADER_LENGTH: str(len(header))}, "application/octet-stream")


def _best_classes(logits: torch.Tensor, count: int, classes: Sequence[str] | None) -> np.ndarray:
    """Triton's form of a classification: value:index:name."""
    values, indices = logits.float().topk(min(count, logits.shape[1]))
    # A single logit stands for two classes, and is named by neither.
    names = [f":{name}" for name in classes] if classes and len(classes) == logits.shape[1] else [""] * logits.shape[1]
    pairs = zip(values.flatten().tolist(), indices.flatten().tolist(), strict=True)
    return np.array([f"{value:f}:{index}{names[index]}" for value, index in pairs], object).reshape(values.shape)


def _outputs(service: Service) -> list[dict[str, Any]]:
    logits = {"name": "logits", "datatype": "FP32", "shape": [-1, service.model.num_classes]}
    rows = {"name": "rows", "datatype": "BYTES", "shape": [-1]}
    return [rows] if service.model.dense else [logits, rows]


def _payload(given: _Input, attached: bytes, limits: Limits) -> Payload:
    if not 1 <= len(given.shape) <= 4:
        raise Refusal(400, "The shape of 'images' must be [images, channels, height, width], or [images] for files.")
    binary = given.parameters.binary_data_size is not None
    if binary and given.parameters.binary_data_size != len(attached):
        raise Refusal(400, f"binary_data_size is not the {len(attached):,} bytes that follow the JSON. Mend it.")
    if given.datatype == "BYTES":
        limits.check_images(count := math.prod(given.shape))
        return _files(attached, count) if binary else _base64_files(given.data or [], count)
    if given.datatype != "FP32":
        raise Refusal(400, "Send 'images' as preprocessed FP32, or as image files in BYTES.")
    limits.check_images(given.shape[0])
    try:
        values = np.frombuffer(attached, "<f4") if binary else np.array(given.data or [])
        batch = torch.from_numpy(values.astype(np.float32, casting="same_kind").reshape(given.shape))
    except (ValueError, TypeError, OverflowError):
        raise Refusal(400, f"The data of 'images' is not the numbers that fill the shape {given.shape}.") from None
    # The innermost lists may be flattened, but the others must be the shape's own.
    outer = values.squeeze().shape[:-1]
    if outer != batch.squeeze().shape[: len(outer)]:
        raise Refusal(400, f"The data is nested as {list(values.shape)}, not {given.shape}. Put the channels first.")
    return batch


def _base64_files(data: list[Any], count: int) -> list[bytes]:
    try:
        return [base64.b64decode(text) for text in np.array(data, object).reshape(count)]
    except (ValueError, TypeError):
        raise Refusal(400, f"The data of 'images' is not {count} files, each as text in base64.") from None


def _files(attached: bytes, count: int) -> list[bytes]:
    """Each file follows its length, which takes four bytes."""
    files, end = [], 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(attached[end:start], "little")
        files.append(attached[start:end])
    if end != len(attached):
        raise Refusal(400, f"The data of 'images' is not {count} files, each after its length in four bytes.")
    return files
