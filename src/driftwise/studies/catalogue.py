"""The studies, the papers' streams and the published tables, read from the data files beside this one."""

import csv
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field

from driftwise.core.settings import suggestion
from driftwise.errors import DriftwiseError
from driftwise.evaluation.metrics import Spread
from driftwise.sweeps.stream_spec import Checked

_HERE = Path(__file__).parent
_FILES = ("artta", "kerssies", "gauntlet")


class PaperStream(Checked):
    title: str
    benchmark: str
    origin: str = ""
    """Where the weights come from."""
    keys: dict[str, Any]
    """Those of a `StreamSpec`, but for `data`."""


class Study(Checked):
    """A table or a figure: what to run, and the view that shows it."""

    name: str
    title: str
    view: str
    streams: tuple[str, ...] = ()
    changes: dict[str, Any] = Field(default_factory=dict)
    """To each of its streams."""
    from_data: dict[str, dict[str, Any]] = Field(default_factory=dict)
    from_shifted: dict[str, dict[str, Any]] = Field(default_factory=dict)
    methods: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Empty where the study is of the data alone."""
    axis: str | None = None
    """The setting whose values the user may replace."""
    notes: tuple[str, ...] = ()

    average: bool = False
    amca: tuple[str, ...] = ()
    """The paper's streams for which it gives AMCA."""
    day_and_night: bool = False
    window: int = 400

    def published(self) -> dict[str, dict[str, Spread]]:
        """The paper's figures by row and column. Empty for a plot, whose values the papers do not print."""
        path = _HERE / "published" / f"{self.name}.csv"
        if not path.is_file():
            return {}
        (_, *columns), *rows = csv.reader(path.read_text(encoding="utf-8").splitlines())
        return {
            label: {
                name: Spread(*map(float, cell.split("±"))) for name, cell in zip(columns, cells, strict=True) if cell
            }
            for label, *cells in rows
        }


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` laid over `base`. A table in both is merged key by key."""
    both = {
        key: merged(base[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return {**base, **changes, **both}


@cache
def paper_streams() -> dict[str, PaperStream]:
    tables: dict[str, dict[str, Any]] = {}
    for name, table in _definitions("streams").items():
        tables[name] = merged(tables.get(table.pop("like", ""), {}), table)
    about = ("title", "benchmark", "origin")
    return {
        name: PaperStream(**{key: table.pop(key) for key in about if key in table}, keys=table)
        for name, table in tables.items()
    }


@cache
def studies() -> dict[str, Study]:
    """Every study by name."""
    tables = {name: table for file in _FILES for name, table in _definitions(file).items()}
    for table in tables.values():
        if isinstance(table.get("methods"), str):
            table["methods"] = tables[table["methods"]]["methods"]
    return {name: Study(name=name, **table) for name, table in tables.items()}


def find_study(name: str) -> Study:
    """A study by its name, in any letter case and with or without dots and dashes, as in AR-TTA-Table-A.1."""
    for study in studies().values():
        if _letters(study.name) == _letters(name):
            return study
    raise DriftwiseError(
        f"There is no study '{name}'. {suggestion(name, list(studies()))}`driftwise reproduce` lists them all."
    )


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _definitions(file: str) -> dict[str, Any]:
    return tomllib.loads((_HERE / "definitions" / f"{file}.toml").read_text(encoding="utf-8"))
