"""Training a source model on labelled images."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from driftwise.core.execution import has_bfloat16
from driftwise.core.state import State, snapshot, state_of
from driftwise.data import Batch, Data, Domain, Preprocessing
from driftwise.data.domain import join
from driftwise.data.text import listing
from driftwise.errors import DriftwiseError
from driftwise.models.classifier import Classifier
from driftwise.models.fitting import load_some
from driftwise.models.loading import model_to_train, seeded
from driftwise.models.optimization import make_augmentation, make_optimizer, make_schedule
from driftwise.models.recipes import Recipe, make_recipe
from driftwise.tasks import classification
from driftwise.tasks.outputs import logits_of

MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Epoch:
    """One epoch's mean losses, and accuracies in %. The last two are None if no images were held out."""

    number: int
    loss: float
    accuracy: float
    validation_loss: float | None = None
    validation_accuracy: float | None = None


@dataclass(frozen=True)
class Trained:
    """The model, every epoch's figures, and the epoch whose weights it has."""

    classifier: Classifier
    epochs: tuple[Epoch, ...]
    kept: Epoch


def train(
    spec: str | os.PathLike[str],
    data: Data,
    recipe: str | Recipe = "finetune",
    *,
    weights: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | Mapping[str, Any] | None = None,
    pretrained: bool = True,
    seed: int = 0,
    device: str | torch.device = "cpu",
    fast: bool = False,
    on_step: Callable[[int, int], None] | None = None,
    on_epoch: Callable[[Epoch], None] | None = None,
) -> Trained:
    """Train a model on the source domain of `data` or, if it has none, on all its domains together.

    The model is named as for `load_model`, and starts from its published weights unless `pretrained` is False.
    `classes` sets the order of the outputs. `fast` computes in bfloat16 where the hardware has it. `on_step` is
    given the number of images done, and their total.
    """
    recipe = make_recipe(recipe) if isinstance(recipe, str) else recipe
    if not 0 <= seed < 2**32:
        raise DriftwiseError(f"The seed cannot be {seed}. Give a whole number from 0 to {2**32 - 1}.")
    data = data.for_model(classes, len(classes)) if classes else data
    if not 2 <= (count := data.num_classes) <= MOST_CLASSES:
        raise DriftwiseError(f"The data has {count:,} classes. Give 2 to {MOST_CLASSES:,}, numbered from 0 or named.")
    training, validation = _split(data, recipe, seed)
    model = model_to_train(spec, weights, count, preprocessing=preprocessing, pretrained=pretrained, seed=seed)
    model = replace(model, classes=data.classes)
    place = torch.device(device)
    with seeded(seed, place):
        trainer = _Trainer(model, recipe, training, place, fast)
        epochs, kept = trainer.run(validation, seed, on_step, on_epoch)
    model.module.zero_grad()
    model.module.cpu().eval()
    return Trained(model, epochs, kept)


def training_data(data: Data, domains: Sequence[str] = ()) -> Data:
    """`data` with the domains so named as its source. A benchmark's targets are trained on only if they are named."""
    if domains:
        parts = data.named(domains)
        return replace(data, source=join(parts), validation=data.validation if parts == (data.source,) else None)
    if data.source is not None or (len(data.domains) == 1 and not data.benchmark):
        return data
    names = listing(domain.name for domain in data.domains)
    if data.benchmark:
        raise DriftwiseError(f"This {data.benchmark} has no source data. Name it with --domains, from: {names}.")
    return data.noting(f"Training on all the domains together: {names}. Choose among them with --domains.")


def _split(data: Data, recipe: Recipe, seed: int) -> tuple[Domain, Domain | None]:
    images = data.source or data.joined()
    training, validation = images, data.validation if data.source else None
    if validation is None and recipe.hold_out:
        training, validation = images.split(seed, recipe.hold_out)
    if validation is None and recipe.keep != "last":
        raise DriftwiseError(f"keep={recipe.keep} needs validation images. Hold some out, or set keep=last.")
    if len(training) < 2:
        raise DriftwiseError(f"'{images.name}' leaves only one image to train on. Give more.")
    return training, validation


class _Trainer:
    def __init__(self, model: Classifier, recipe: Recipe, images: Domain, device: torch.device, fast: bool) -> None:
        self.module = model.module.to(device, torch.float32)
        if not any(weight.requires_grad for weight in self.module.parameters()):
            self.module.requires_grad_()
        self.preprocessing, self.recipe, self.images, self.device = model.preprocessing, recipe, images, device
        self.reduced = fast and has_bfloat16(device)
        # BatchNorm cannot train on a last batch of one image, so that is left out.
        self.steps = math.ceil((len(images) - 1) / recipe.batch_size)
        self.optimizer = make_optimizer(self.module, recipe)
        self.schedule = make_schedule(self.optimizer, recipe, self.steps)
        self.loading, self.augment = make_augmentation(recipe, model.preprocessing)

    def run(
        self,
        validation: Domain | None,
        seed: int,
        on_step: Callable[[int, int], None] | None,
        on_epoch: Callable[[Epoch], None] | None,
    ) -> tuple[tuple[Epoch, ...], Epoch]:
        epochs: list[Epoch] = []
        best: State = {}
        for number in range(self.recipe.epochs):
            totals = torch.zeros(3, device=self.device)
            batches = self._batches(self.images, "shuffled", seed << 32 | number, self.loading)
            for step, batch in zip(range(self.steps), batches, strict=False):
                totals += self._learn(batch)
                if on_step:
                    done = len(self.images) * (number * self.steps + step + 1) // self.steps
                    on_step(done, len(self.images) * self.recipe.epochs)
            epoch = Epoch(number + 1, *_means(totals), *(self._validate(validation) if validation else ()))
            if not math.isfinite(epoch.loss):
                raise DriftwiseError(f"The loss became {epoch.loss} in epoch {epoch.number}. Lower the rate with --lr.")
            epochs.append(epoch)
            if self.recipe.keep != "last" and max(epochs, key=self._merit) is epoch:
                best = snapshot(state_of(self.module))
            if on_epoch:
                on_epoch(epoch)
        if best:
            load_some(self.module, best)
        return tuple(epochs), max(epochs, key=self._merit)

    def _merit(self, epoch: Epoch) -> float:
        if self.recipe.keep == "last" or epoch.validation_loss is None or epoch.validation_accuracy is None:
            return epoch.number
        if not math.isfinite(epoch.validation_loss):
            return -math.inf
        return epoch.validation_accuracy if self.recipe.keep == "accuracy" else -epoch.validation_loss

    def _batches(self, images: Domain, order: str, seed: int, loading: Preprocessing) -> Iterator[Batch]:
        return Data((images,)).stream(order, seed).batches(self.recipe.batch_size, loading)

    @torch.enable_grad()
    def _learn(self, batch: Batch) -> Tensor:
        self.module.train()
        images = torch.stack([self.augment(image) for image in batch.images.to(self.device)])
        loss, totals = self._score(images, batch.labels, self.recipe.label_smoothing)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return totals

    @torch.no_grad()
    def _validate(self, images: Domain) -> tuple[float, float]:
        self.module.eval()
        batches = self._batches(images, "given", 0, self.preprocessing)
        return _means(torch.stack([self._score(batch.images, batch.labels, 0.0)[1] for batch in batches]).sum(0))

    def _score(self, images: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        """The mean loss, and the sums of losses, right answers and images."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.reduced):
            logits = logits_of(self.module(self.preprocessing.normalize(images.to(self.device)))).float()
        logits, labels = classification(logits).logits(logits), labels.to(self.device)
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        return losses.mean(), torch.stack([losses.detach(), logits.argmax(1) == labels, torch.ones_like(losses)]).sum(1)


def _means(totals: Tensor) -> tuple[float, float]:
    loss, right, images = totals.tolist()
    return loss / images, 100 * right / images
