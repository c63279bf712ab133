"""`driftwise.assess`."""

from itertools import chain, islice
from typing import Any

from torch import nn

from driftwise.core import Adapter
from driftwise.core.input.source import SourceData
from driftwise.data.stream import check_batch_size
from driftwise.deploy.assess.comparison import Comparison
from driftwise.deploy.assess.conclusion import conclude
from driftwise.deploy.assess.field_images import batches_of
from driftwise.deploy.assess.orders import over_orders
from driftwise.deploy.assess.result import Assessment


def assess(
    model: nn.Module,
    *,
    data: Any,
    source: SourceData | None = None,
    method: str | type[Adapter] = "auto",
    batch_size: int = 10,
    label_count: int = 50,
    **options: Any,
) -> Assessment:
    """Estimate, without labels, whether adapting helps on `data`. `model` is left untouched.

    Args:
        model: As for `adapt`. A segmenter or a detector gets a verdict, and no accuracies.
        data: Images from the field as the model takes them, in the order in which they come: a tensor, a Dataset, a
            DataLoader, or an iterable of images or of batches. Labels that come with them are not read.
        source: As for `adapt`. Accuracy is estimated only with it, and best with labelled images that the model was
            not trained on.
        method: As for `adapt`. Accuracy is estimated only for `auto`; labels can measure the gain of any method.
        batch_size: Images in a batch, unless `data` has batches of its own.
        label_count: The length of `to_label`, at most.
        **options: Any other argument of `adapt`.
    """
    check_batch_size(batch_size)
    batches = batches_of(data, batch_size)
    first = list(islice(batches, 1))  # so that data of the wrong form is refused before the slow part
    comparison = Comparison(model, method, source=source, label_count=label_count, **options)
    for batch, positions in chain(first, batches):
        comparison.add(batch, positions)
    return over_orders(conclude(comparison), comparison, batch_size)
