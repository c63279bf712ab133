"""From a study and the user's choices to the sweep that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from driftwise.data.text import name_key
from driftwise.errors import DriftwiseError
from driftwise.methods import resolve
from driftwise.runs.compare import plan as plan_runs
from driftwise.runs.setup import Loader
from driftwise.runs.spec import FROZEN, DataSpec, ModelSpec, Run
from driftwise.studies.catalogue import Study, merged
from driftwise.studies.stages import find_stages
from driftwise.studies.study_streams import StreamChoices, StudyStream, choose_streams
from driftwise.sweeps.stream_spec import anchored
from driftwise.sweeps.sweep import Sweep, Variant, variants, with_frozen

_PROBING_VIEWS = ("short_term", "long_term", "batch_gain", "image_grid")


@dataclass(frozen=True)
class Plan:
    study: Study
    streams: dict[str, StudyStream]
    sweep: Sweep
    """Without variants for a study of the data alone."""
    lacking: list[str]
    """What each stream that was left out needs."""


def plan_study(
    study: Study,
    choices: StreamChoices,
    *,
    methods: Sequence[str] = (),
    add: Sequence[str] = (),
    settings: Sequence[str] = (),
    values: Sequence[float] = (),
) -> Plan:
    """Plan a study.

    Args:
        methods: Only these rows, by label or by method. A method that the study lacks becomes a row.
        add: Methods to run beside the study's own.
        settings: As --set takes them. They yield to those that define a row.
        values: For the setting that the study varies.
    """
    rows = _rows(study, methods, add, values) if study.methods else ()
    changes = _settings(rows, settings)
    streams, lacking = choose_streams(study, replace(choices, keys=merged(choices.keys, changes)))
    for name, stream in streams.items():
        spec = stream.spec
        if study.view in _PROBING_VIEWS and not spec.run(spec.seeds[0]).probes:
            raise DriftwiseError(f"{study.name} looks at source images too, so its protocol cannot be {spec.protocol}.")
        if not spec.stages and any("stages" in row.settings for row in rows):
            stages = find_stages(Loader().model(spec.run(spec.seeds[0]).model).module)
            streams[name] = replace(stream, spec=spec.changed({"stages": stages}))
    return Plan(study, streams, Sweep({name: stream.spec for name, stream in streams.items()}, rows), lacking)


def _rows(study: Study, methods: Sequence[str], add: Sequence[str], values: Sequence[float]) -> tuple[Variant, ...]:
    if values and not study.axis:
        raise DriftwiseError(f"{study.name} varies no setting, so it takes no --values. Use --set, or a sweep.")
    grid = (
        {study.axis: [int(value) if float(value).is_integer() else value for value in values]}
        if study.axis and values
        else {}
    )
    tables = {label: table | grid if study.axis in table else table for label, table in study.methods.items()}
    own = variants(tables)
    chosen = {} if methods else {row.label: row for row in own}
    for name in (*methods, *add):
        found = [
            row for row in own if name_key(name) in map(name_key, (row.label, row.family, row.label.split(":")[0]))
        ]
        found = found or [row for row in own if row.method == name.lower()]
        if not found and name.lower() != FROZEN:
            found = list(variants({name.rpartition(":")[2]: _new_row(study, tables, name)}))
        chosen |= {row.label: row for row in found}
    return with_frozen(list(chosen.values()), FROZEN if study.from_data else "Source")


def _new_row(study: Study, tables: dict[str, dict[str, Any]], method: str) -> dict[str, Any]:
    row = anchored({"method": method}, Path())
    # Any method can be run at each batch size, which is not so for the other settings that studies vary.
    return row | {"batch_size": next(iter(tables.values()))["batch_size"]} if study.axis == "batch_size" else row


def _settings(rows: Sequence[Variant], settings: Sequence[str]) -> dict[str, Any]:
    blank = Run(model=ModelSpec(name=""), data=DataSpec(path=""))
    runs = plan_runs(blank, dict.fromkeys(row.method for row in rows), settings)
    return {"settings": {resolve(run.method).name: run.settings for run in runs if run.settings}}
