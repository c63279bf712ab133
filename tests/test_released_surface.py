"""What 3db9170 and d26abe9 released, as released_surface*.json list it. Add a list, but never take from one.

A signature is its parameters' names in order, with = after those that have a default.
"""

import importlib
import inspect
import json
from dataclasses import fields
from functools import reduce
from pathlib import Path

import pytest

from driftwise.cli.app import app
from driftwise.methods import METHODS

FIRST, SECOND = (
    json.loads(Path(__file__).with_name(f"{name}.json").read_text(encoding="utf-8"))
    for name in ("released_surface", "released_surface_2")
)


def find(place):
    module, path = place.split(":")
    return reduce(getattr, path.split("."), importlib.import_module(module))


def test_every_name_takes_the_calls_that_it_took():
    for place, released in (*FIRST["names"].items(), *SECOND["names"].items()):
        found = find(place)
        if released is None:
            continue
        now = [each for each in inspect.signature(found).parameters.values() if each.name != "self"]
        signature, words = inspect.Signature(now), released.split()
        named = [word for word in words if not word.startswith("*")]
        positional = next((words[:at] for at, word in enumerate(words) if word.startswith("*")), words)
        assert [each.name for each in now[: len(positional)]] == [word.rstrip("=") for word in positional], place
        signature.bind(*positional, **{word.rstrip("="): None for word in named[len(positional) :]})
        required = {each.name for each in now if each.default is each.empty and "*" not in str(each)[0]}
        assert required <= set(named), place


@pytest.mark.parametrize("command", SECOND["flags"])
def test_every_flag_is_still_there(command):
    arguments = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
    assert set(SECOND["flags"][command].split()) <= {name for argument in arguments for name in argument.names}


def test_every_method_has_its_presets():
    assert all(set(names.split()) <= METHODS[method].presets.keys() for method, names in SECOND["presets"].items())


def test_every_module_can_be_imported_where_it_was():
    assert all(map(importlib.import_module, FIRST["modules"]))


def test_every_record_has_its_fields():
    for place, names in SECOND["fields"].items():
        assert set(names.split()) <= {field.name for field in fields(find(place))}, place
