"""`driftwise reproduce`."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from driftwise.cli.options import DATA, DataOptions, ModelOptions, names, numbers
from driftwise.cli.sweep import EXECUTION, ExecutionOptions, show
from driftwise.errors import DriftwiseError, DriftwiseWarning
from driftwise.runs.spec import Protocol

_STUDY = Group("Study", sort_key=0)
_METHODS = Group("Methods", sort_key=3)
_STREAM = Group("Stream (by default, as in the paper)", sort_key=4)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _OtherModel(ModelOptions):
    model: Annotated[str, Parameter(group=DATA, show_default=False)] = ""
    """Instead of the paper's: timm:NAME, torchvision:NAME, hf:NAME, builtin:NAME, file.py:function or a file."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _OtherData(DataOptions):
    data: Annotated[str, Parameter(group=DATA, show_default=False)] = ""
    """The study's benchmark, or any other labelled images to run it on."""


_PAPERS_MODEL, _PAPERS_DATA, _HERE = _OtherModel(), _OtherData(), ExecutionOptions()


def reproduce(
    study: Annotated[str | None, Parameter(group=_STUDY)] = None,
    /,
    *,
    out: Annotated[Path, Parameter(group=_STUDY)] = Path("reproduced"),
    name: Annotated[str | None, Parameter(group=_STUDY)] = None,
    published: Annotated[bool, Parameter(group=_STUDY, show_default=False)] = False,
    root: Annotated[Path | None, Parameter(group=DATA)] = None,
    download: Annotated[bool, Parameter(group=DATA, show_default=False)] = False,
    model: _OtherModel = _PAPERS_MODEL,
    data: _OtherData = _PAPERS_DATA,
    source: Annotated[str | None, Parameter(group=DATA)] = None,
    source_domains: Annotated[str | None, Parameter(group=DATA)] = None,
    probe: Annotated[str | None, Parameter(group=DATA)] = None,
    night: Annotated[str | None, Parameter(group=DATA)] = None,
    shifted: Annotated[str | None, Parameter(group=DATA)] = None,
    streams: Annotated[Path | None, Parameter(group=DATA)] = None,
    on: Annotated[str | None, Parameter(group=DATA)] = None,
    like: Annotated[str | None, Parameter(group=DATA)] = None,
    methods: Annotated[str | None, Parameter(group=_METHODS)] = None,
    add: Annotated[str | None, Parameter(group=_METHODS)] = None,
    settings: Annotated[tuple[str, ...], Parameter(name="--set", group=_METHODS, show_default=False)] = (),
    values: Annotated[str | None, Parameter(group=_METHODS)] = None,
    seeds: Annotated[str | None, Parameter(group=_STREAM, alias="--seed")] = None,
    limit: Annotated[int | None, Parameter(group=_STREAM)] = None,
    order: Annotated[str | None, Parameter(group=_STREAM)] = None,
    corruptions: Annotated[str | None, Parameter(group=_STREAM)] = None,
    batch_size: Annotated[int | None, Parameter(group=_STREAM)] = None,
    protocol: Annotated[Protocol | None, Parameter(group=_STREAM)] = None,
    epochs: Annotated[int | None, Parameter(group=_STREAM)] = None,
    window: Annotated[int | None, Parameter(group=_STREAM)] = None,
    device: Annotated[str | None, Parameter(group=EXECUTION)] = None,
    fast: Annotated[bool, Parameter(group=EXECUTION, show_default=False)] = False,
    execution: ExecutionOptions = _HERE,
) -> int:
    """Rerun a table or figure of the papers, on their data or on any other. Without a study, list them all.

    Args:
        study: Such as artta-table1, kerssies-figure3 or gauntlet.
        out: The folder for the tables, the figures and the runs. Studies in one folder share their runs.
        name: The start of the names of the tables' files, which are written anew each time. By default, the study's.
        published: Print the paper's table, and run nothing.
        root: The folder of the benchmarks, with the source models in models/. By default, the current one.
        download: Fetch the benchmarks that --root lacks.
        source: Labelled images of the kind that the model was trained on.
        source_domains: The domains of --source, or else of --data, that are the source data.
        probe: Held-out source images, on which forgetting is measured. By default, a tenth of the source data.
        night: The domains that count as night in the day and night accuracies.
        shifted: For the gauntlet: labelled images with a real shift, beside the clean ones of --data.
        streams: A TOML file of streams to run on, written as in a sweep.
        on: Only these streams, separated by commas.
        like: The paper's stream whose order, batch size, seeds and settings your own data takes.
        methods: Only these rows, by label or method, separated by commas. Any other method becomes a new row.
        add: Methods to run beside the study's own, such as auto or file.py:Class.
        settings: METHOD.SETTING=VALUE, for every row that does not fix that setting itself.
        values: The values to try for the setting that the study varies, separated by commas.
        seeds: The seeds to run, separated by commas.
        limit: Use only the first images of each domain, after ordering.
        order: As in `driftwise run`.
        corruptions: As in `driftwise run`.
        batch_size: Images in a batch.
        protocol: Such as reset, which starts each domain afresh.
        epochs: The number of passes over the images in a long-term study.
        window: The batches over which accuracy over time is averaged.
        device: cpu, cuda, cuda:1, ... By default CUDA, where there is one.
        fast: Trade exactness for speed.
    """
    from driftwise.studies.catalogue import find_study

    if study is None:
        from driftwise.studies.views.listing import listing

        print(listing())
        return 0
    chosen = find_study(study)
    if name is not None and not re.fullmatch(r"\w[\w.+-]{0,100}", name):
        raise DriftwiseError(f"--name cannot be '{name}'. Use letters, digits, dots and dashes.")
    if window is not None:
        if window < 1 or chosen.view != "over_time":
            raise DriftwiseError("--window takes 1 or more batches, and belongs to the studies of accuracy over time.")
        chosen = chosen.model_copy(update={"window": window})

    from driftwise.studies.planning import plan_study
    from driftwise.studies.study_streams import StreamChoices
    from driftwise.studies.views.study import published_table, write_study
    from driftwise.sweeps.runner import claim

    if published:
        if not chosen.published():
            raise DriftwiseError(f"The papers print no figures for {chosen.name}. Leave out --published to run it.")
        return show([published_table(chosen)])
    own_model, own_data = model.spec(), data.spec()
    keys: dict[str, Any] = {
        "model": own_model.name,
        "weights": own_model.weights,
        "classes": own_model.classes,
        "preprocessing": own_model.preprocessing,
        "data": own_data.path,
        "domains": own_data.domains,
        "options": own_data.options,
        "source": source,
        "source_domains": source_domains,
        "probe": probe,
        "night": night,
        "seeds": numbers("--seeds", seeds, int),
        "limit": limit,
        "order": order,
        "corruptions": corruptions,
        "batch_size": batch_size,
        "protocol": protocol,
        "epochs": epochs,
        "device": device,
        "fast": fast or None,
    }
    keys = {key: value for key, value in keys.items() if value not in (None, "", (), {})}
    choices = StreamChoices(
        root=root, download=download, file=streams, on=names(on), like=like, shifted=shifted, keys=keys
    )
    plan = plan_study(
        chosen, choices, methods=names(methods), add=names(add), settings=settings, values=numbers("--values", values)
    )
    for lack in plan.lacking:
        warnings.warn(f"A stream is left out. {lack}", DriftwiseWarning, stacklevel=1)
    out = out.expanduser()
    if not (chosen.methods or execution.dry_run):
        claim(out)
        return show(*write_study(plan, [], out / (name or chosen.name)))
    result = execution.run(plan.sweep, out)
    if result is None:
        return 0
    return show(*write_study(plan, result.outcomes, out / (name or chosen.name)), result.failures)
