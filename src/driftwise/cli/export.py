"""`driftwise export`."""

from functools import partial
from itertools import islice
from pathlib import Path

from driftwise.cli.options import ModelOptions, SourceOptions
from driftwise.cli.output import new_file
from driftwise.errors import DriftwiseError

_TRIAL_BATCHES, _TRIAL_BATCH = 10, 10


def export(
    *,
    model: ModelOptions,
    out: str,
    state: str | None = None,
    data: str | None = None,
    adaptive: bool = False,
    adapting: SourceOptions | None = None,
    overwrite: bool = False,
) -> None:
    """Write an adapted model as a plain frozen one, or with --adaptive as an ONNX file that goes on adapting.

    Name the model as it was named when the state was made. --source, --multilabel and --features are for --adaptive.

    Args:
        out: The .safetensors or .onnx file to write.
        state: The adapter's file, from predict --state or adapter.save(). Without it, the model is only converted.
        data: Recent images, on the first 100 of which to measure how much of the adaptation a frozen export keeps.
        adaptive: Put auto itself into the ONNX file, which then takes and returns a state.
        overwrite: Replace --out if it exists.
    """
    how = (adapting or SourceOptions()).adaptation()
    if not adaptive and (how.source or how.multilabel or how.features):
        raise DriftwiseError("--source, --multilabel and --features are for --adaptive. A --state has its own.")
    if data and (adaptive or not state):
        raise DriftwiseError("--data measures what a frozen export of a --state loses. Here there is nothing to lose.")
    target = new_file(out, (".onnx",) if adaptive else (".safetensors", ".onnx"), overwrite)
    if target.resolve() in (Path(path).expanduser().resolve() for path in (state, model.model, model.weights) if path):
        raise DriftwiseError(f"{target} is also read: a state needs its original model. Choose another --out.")

    from driftwise.data import Unlabelled
    from driftwise.deploy.adaptation import create, resume
    from driftwise.deploy.adaptive_onnx.export import export_adaptive
    from driftwise.deploy.export import export_model
    from driftwise.deploy.labelling import readable
    from driftwise.deploy.state_files import load_adapter
    from driftwise.models.classifier import model_flags

    classifier = model.load()
    state_file = None if state is None else Path(state).expanduser()
    if adaptive:
        started = resume(classifier, how, state_file) if state_file else create(classifier, how)
        exported = export_adaptive(classifier, started, target, partial(print, flush=True))
    else:
        adapter = load_adapter(state_file, classifier, method=how.method) if state_file else None
        batches = Unlabelled(data).batches(_TRIAL_BATCH, classifier.preprocessing) if data else ()
        trial = (readable(classifier, batch) for batch in islice(batches, _TRIAL_BATCHES))
        exported = export_model(classifier, adapter, target, trial)
    if exported.difference is None:
        print(f"Wrote {target}. Use it with: {model_flags(classifier.spec, target)}")
    else:
        print(
            f"Wrote {target}. On trial images, ONNX Runtime's logits are within {exported.difference:.1e} of torch's."
        )
    for note in exported.notes:
        print(f"- {note}")
