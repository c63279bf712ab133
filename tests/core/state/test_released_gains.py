"""States of `auto` that had a gain when 3db9170 (format 1) and d26abe9 (format 2) wrote them. Never write them again.

Each one's `extra` holds the accuracy that its own release reached on the rest of the stream.
"""

from pathlib import Path

import pytest
from released_cases import ADAPTED_FRAMES, ADAPTED_IMAGES, CASES, accuracy

import driftwise

STATES = sorted(Path(__file__).parent.glob("gains_format_*/*.safetensors"))
# Longer than any window, pool or audit reaches back.
MORE_IMAGES, MORE_FRAMES = 2000, 150


@pytest.mark.parametrize("path", STATES, ids=lambda path: f"{path.stem}-{path.parent.name[-1]}")
def test_a_kept_state_has_its_gain_at_once_and_keeps_it(path):
    case = CASES[path.stem]()
    adapter = driftwise.load(path, case.model)
    seen, more = (ADAPTED_FRAMES, MORE_FRAMES) if adapter.task.dense else (ADAPTED_IMAGES, MORE_IMAGES)
    images, labels = (part[seen:] for part in case.shifted(seen + more))
    gain = adapter.extra["accuracy"] - accuracy(case.model, images, labels)
    assert gain > 10

    first = more // 50
    for part, least in ((slice(first), 0.5), (slice(first, more // 2), 0.8), (slice(more // 2, more), 0.8)):
        shown = images[part], labels[part]
        assert accuracy(adapter, *shown) - accuracy(case.model, *shown) > least * gain, part
