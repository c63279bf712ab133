"""`driftwise export`."""

from pathlib import Path

from driftwise.cli.options import ModelOptions
from driftwise.cli.output import new_file
from driftwise.errors import DriftwiseError


def export(
    *, model: ModelOptions, out: str, state: str | None = None, method: str | None = None, overwrite: bool = False
) -> None:
    """Write an adapted model as a plain frozen one, and say what that cannot carry over.

    Name the model as it was named when the state was made.

    Args:
        out: The .safetensors or .onnx file to write.
        state: The adapter's file, from predict --state or adapter.save(). Without it, the model is only converted.
        method: file.py:Class, if the state is of a method of your own.
        overwrite: Replace --out if it exists.
    """
    target = new_file(out, (".safetensors", ".onnx"), overwrite)
    if target.resolve() in (Path(path).expanduser().resolve() for path in (state, model.model, model.weights) if path):
        raise DriftwiseError(f"{target} is also read: a state needs its original model. Choose another --out.")

    from driftwise.deploy.export import export_model
    from driftwise.deploy.state_files import load_adapter
    from driftwise.models.classifier import model_flags
    from driftwise.runs.setup import Loader

    classifier = Loader().model(model.spec())
    adapter = None if state is None else load_adapter(Path(state).expanduser(), classifier, method=method)
    exported = export_model(classifier, adapter, target)
    if exported.difference is None:
        print(f"Wrote {target}. Use it with: {model_flags(classifier.spec, target)}")
    else:
        print(
            f"Wrote {target}. On trial images, ONNX Runtime's logits are within {exported.difference:.1e} of torch's."
        )
    for note in exported.notes:
        print(f"- {note}")
