"""`driftwise train`."""

import uuid
import warnings
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from driftwise.cli.options import DataOptions, ModelOptions
from driftwise.cli.output import assignments, new_file
from driftwise.cli.run import progress_bars
from driftwise.errors import DriftwiseWarning

if TYPE_CHECKING:
    from driftwise.models.training import Epoch


def train(
    *,
    model: ModelOptions,
    data: DataOptions,
    out: str,
    recipe: str = "finetune",
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    hold_out: float | None = None,
    settings: Annotated[tuple[str, ...], Parameter(name="--set", consume_multiple=True, show_default=False)] = (),
    from_scratch: bool = False,
    seed: int = 0,
    device: str = "auto",
    fast: bool = False,
    overwrite: bool = False,
) -> None:
    """Train a source model on the chosen domains, or on a benchmark's source data.

    Args:
        out: The .safetensors file to write. It holds the class names and preprocessing too.
        recipe: finetune, artta (CLAD-C and SHIFT-C), core50 or domainnet.
        epochs: The number of passes over the images, in place of the recipe's.
        batch_size: Images in a batch, in place of the recipe's.
        lr: In place of the recipe's learning rate.
        hold_out: The share of images kept for validation, in place of the recipe's.
        settings: Any other setting of the recipe, as in --set augmentation=none. Repeatable.
        from_scratch: Start from random weights, not the published ones.
        seed: Decides the new weights, the order, the augmentation and the held-out images.
        device: cpu, cuda, cuda:1 and so on. auto takes a GPU if there is one.
        fast: Compute in bfloat16, where the hardware has it.
        overwrite: Replace the file if it exists.
    """
    target = new_file(out, (".safetensors",), overwrite)

    from driftwise import models
    from driftwise.data import read, read_class_names
    from driftwise.models.classifier import model_flags
    from driftwise.models.training import training_data
    from driftwise.runs.setup import find_device

    flags = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "hold_out": hold_out}
    chosen = models.make_recipe(recipe, **{k: v for k, v in flags.items() if v is not None} | assignments(settings))
    network, images = model.spec(), data.spec()
    found = training_data(read(images.path, **images.options), images.domains)
    for note in found.notes:
        warnings.warn(note, DriftwiseWarning, stacklevel=1)
    with progress_bars() as progress:
        trained = models.train(
            network.name,
            found,
            chosen,
            weights=network.weights,
            classes=network.classes and read_class_names(network.classes),
            preprocessing=network.preprocessing,
            pretrained=not from_scratch,
            seed=seed,
            device=find_device(device),
            fast=fast,
            on_step=partial(progress, "Training"),
            on_epoch=lambda epoch: print(_line(epoch), flush=True),
        )
    if not overwrite and target.exists():  # Training takes long, and another call may have had the same --out.
        warnings.warn(f"{target} has appeared since training began, and is left as it is.", DriftwiseWarning, 1)
        target = target.with_stem(f"{target.stem}-{uuid.uuid4().hex[:8]}")
    trained.classifier.save(target, {"recipe": asdict(chosen), "seed": seed, "epoch": asdict(trained.kept)})
    print(f"Wrote the weights of epoch {trained.kept.number} to {target}.")
    print(f"Use them with: {model_flags(trained.classifier.spec, target)}")


def _line(epoch: "Epoch") -> str:
    line = f"Epoch {epoch.number}: training loss {epoch.loss:.3f}, accuracy {epoch.accuracy:.1f}%"
    if epoch.validation_loss is None:
        return line
    return f"{line}; held-out loss {epoch.validation_loss:.3f}, accuracy {epoch.validation_accuracy:.1f}%"
