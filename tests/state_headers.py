"""Changing the description in a state file."""

import json

from safetensors import safe_open
from safetensors.torch import load, save


def edit_header(path, change):
    with safe_open(path, "pt") as file:
        ((key, text),) = file.metadata().items()
    change(header := json.loads(text))
    path.write_bytes(save(load(path.read_bytes()), {key: json.dumps(header)}))


def as_released(path):
    """Without what the second release did not write."""

    def strip(header):
        del header["source_digest"], header["checksum"]
        header["extra"].get("predict", {}).pop("content", None)

    edit_header(path, strip)
