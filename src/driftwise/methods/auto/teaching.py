"""Taking labelled images from the user to the stage that learns from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from driftwise.core.execution.flow import Flow
from driftwise.errors import DriftwiseError
from driftwise.methods.auto.pieces import Pieces
from driftwise.methods.auto.plan import Plan
from driftwise.methods.auto.taught_labels import MOST_LABELS, TaughtLabels

_BATCH = 10


class Teaching(Pieces):
    def teach(self, images: Tensor | Sequence[Tensor], labels: Any, stream: str | Sequence[str] | None = None) -> None:
        with self._exclusive(), torch.no_grad():
            x = self.intake.convert(images)
            rows_by_name = self.stream_states.rows_by_name(stream, len(x))
            if not len(x):
                _class_numbers(labels, 0, 0)  # Labels without images are refused.
                return
            if not all(finite := self.intake.inspect(x)):
                raise DriftwiseError(f"Image {finite.index(False)} has NaN or infinite values. Leave it out.")
            classes = self.try_input_size(x).classes
            if self.taught is None:
                raise DriftwiseError(f"Only a single-label classifier can be taught, and this is for {self.task.name}.")
            numbers = _class_numbers(labels, len(x), classes).to(x.device)
            for name, rows in rows_by_name.items():
                if name is not None and name not in self.stream_states.named:
                    self.stream_states.start(name)
                # They may come class by class.
                order = np.random.default_rng(0).permutation(rows)[:MOST_LABELS].tolist()
                with self.stream_states.entered(name):
                    self._teach_active(x[order], numbers[order])

    def _teach_active(self, x: Tensor, labels: Tensor) -> None:
        taught: Any = self.taught
        if not self._screen.window.length:
            # The labels are for the correction that such images will get, and a new stream has found none yet.
            for batch in x.split(_BATCH):
                self._watched_step(batch, None)
        for batch, own in zip(x.split(_BATCH), labels.split(_BATCH), strict=True):
            self._add(taught, batch, own)
        if taught.has_only_mistakes:
            self._notices.once(
                "Nearly all taught labels are of mistakes, so they are not used yet. Teach right answers too: label "
                "images at random, or the doubtful ones."
            )

    def _add(self, taught: TaughtLabels, x: Tensor, labels: Tensor) -> None:
        picture = self.overlay(x) if self.overlay and self.overlay.acts else x
        colour, description = self._screen.described(picture)
        found = Plan(self, Flow()).candidate_pass(x, picture, colour, self.candidates.followed)
        logits, features = self.scored(found.logits, found.features)
        for stage in self.answer_stages:
            if stage.acts and not stage.gives_context:
                logits = stage(logits, features, torch.ones_like(labels), torch.zeros_like(labels, dtype=torch.bool))
        conditions = torch.cat([description, (self.candidates.followed > 0).expand(len(x), 1)], 1)
        taught.add(logits, features, labels, conditions, self.label_weights() if taught.count else labels)
        taught.fit(self.label_weights())


def _class_numbers(labels: Any, count: int, classes: int) -> Tensor:
    remedy = f"Give one class number for each image, from 0 to {classes - 1}."
    try:
        numbers = torch.as_tensor(labels).cpu().reshape(-1)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DriftwiseError(f"The labels are not numbers. {remedy}") from error
    if len(numbers) != count:
        raise DriftwiseError(f"There are {count} images and {len(numbers)} labels. {remedy}")
    if (unknown := numbers[(numbers != numbers.long()) | (numbers < 0) | (numbers >= classes)]).numel():
        raise DriftwiseError(f"The model has no class {unknown[0]:g}. {remedy}")
    return numbers.long()
