"""The studies that show the images themselves, or count them."""

from collections import Counter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from driftwise.data import Data, Domain, Preprocessing
from driftwise.evaluation.metrics import Spread
from driftwise.reports.charts import shortened
from driftwise.reports.tables import Cell
from driftwise.runs.results import RunResult
from driftwise.runs.setup import Loader
from driftwise.studies.views.stream_results import StreamResults
from driftwise.studies.views.study_tables import Rows

GRID_CLASSES = 10
_SAMPLES = 8
_MOST_DOMAINS = 30
_THUMBNAIL = Preprocessing(size=(96, 96), mode="squash")


def domain_counts(data: Data) -> Rows:
    counts = {name: len(domain) for name, domain in _with_source(data).items()}
    total = "Sum" if "Sum" not in counts else "Sum of all domains"
    return {name: {"Images": _count(count)} for name, count in (counts | {total: sum(counts.values())}).items()}


def class_counts(data: Data) -> Rows:
    counts = {name: Counter(domain.labels.tolist()) for name, domain in _with_source(data).items()}
    names = _class_names(data.classes, sorted({label for count in counts.values() for label in count}))
    return {domain: {name: _count(count[label]) for label, name in names.items()} for domain, count in counts.items()}


def samples(data: Data) -> Figure:
    """A row of evenly spaced images for each domain."""
    domains = list(_with_source(data).items())[:_MOST_DOMAINS]
    figure = Figure(figsize=(2 + 1.1 * _SAMPLES, 0.3 + 1.1 * len(domains)))
    for axes, (name, domain) in zip(figure.subplots(len(domains), squeeze=False)[:, 0], domains, strict=True):
        places = np.linspace(0, len(domain) - 1, min(_SAMPLES, len(domain))).astype(int).tolist()
        axes.imshow(np.concatenate([_picture(domain, place, _THUMBNAIL) for place in places], axis=1))
        _bare(axes, name)
    return figure


def image_grid(stream: StreamResults) -> tuple[Figure, Rows]:
    """Kerssies' Figure 1, and each confidence in the true class. It shows the last image of each class."""
    setup = Loader().setup(stream.first.run)
    targets = _last_of_each_class(stream.first, probe=False)
    labels = sorted(targets)
    labels = [labels[i] for i in np.linspace(0, len(labels) - 1, min(GRID_CLASSES, len(labels))).astype(int)]
    names = _class_names(stream.first.classes, labels)
    sources = _last_of_each_class(stream.first, probe=True)
    predicted = {f"{stream.summary.frozen.name}, on source": sources} | {
        method.name: _last_of_each_class(method.results[0], probe=False) for method in stream.summary.methods
    }
    domains = {domain.name: domain for domain in setup.data.domains}
    first, *rest = predicted.items()
    strips = [("Source images", sources, True), (*first, False), ("Target images", targets, True)]
    strips += [(*each, False) for each in rest]

    figure = Figure(figsize=(2.2 + 1.15 * len(labels), 0.5 + 1.05 * len(strips)))
    panels = figure.subplots(len(strips), len(labels), squeeze=False)
    for row, (title, found, is_image) in zip(panels, strips, strict=True):
        for axes, label in zip(row, labels, strict=True):
            if (shown := found.get(label)) and is_image:
                domain = setup.probe if shown["probe"] and setup.probe else domains[shown["domain"]]
                axes.imshow(_picture(domain, list(domain.items).index(shown["item"]), setup.preprocessing))
            elif shown:
                _confidence_bars(axes, shown["probabilities"], label)
            _bare(axes, "")
        right = sum(found[label]["prediction"] == label for label in labels if label in found)
        _bare(row[0], title, "" if is_image else f"\n{right} of {len(found.keys() & set(labels))} right")
    for axes, label in zip(panels[0], labels, strict=True):
        axes.set_title(shortened(names[label]), fontsize=8)
    confidences = {
        title: {
            names[label]: Cell(Spread(100 * found[label]["probabilities"][label])) for label in labels if label in found
        }
        for title, found in predicted.items()
    }
    return figure, confidences


def _last_of_each_class(result: RunResult, probe: bool) -> dict[int, dict[str, Any]]:
    """The row of each class's last image among the targets, or in the probe before any adaptation."""
    table = result.predictions(["epoch", "probe", "domain", "item", "label", "prediction", "probabilities"])
    wanted = table["epoch"].to_numpy() == 0 if probe else ~table["probe"].to_numpy()
    last = dict(zip(table["label"].to_numpy()[wanted].tolist(), np.flatnonzero(wanted).tolist(), strict=True))
    return {label: table.slice(row, 1).to_pylist()[0] for label, row in last.items()}


def _confidence_bars(axes: Axes, probabilities: list[float], label: int) -> None:
    colours = ["#0f9670" if each == label else "#c43d2f" for each in range(len(probabilities))]
    width = max(1, 55 / len(probabilities))
    axes.vlines(range(len(probabilities)), 0, probabilities, colors=colours, linewidth=width)
    axes.set(xlim=(-1, len(probabilities)), ylim=(0, 1), facecolor="#f3f4f6")


def _picture(domain: Domain, index: int, preprocessing: Preprocessing) -> np.ndarray:
    return domain.image(index, preprocessing).clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0).numpy()


def _bare(axes: Axes, name: str, more: str = "") -> None:
    axes.set(xticks=[], yticks=[], frame_on=bool(axes.collections))
    axes.set_ylabel(shortened(name) + more, rotation=0, ha="right", va="center")


def _with_source(data: Data) -> dict[str, Domain]:
    source = {f"{data.source.name} (source)": data.source} if data.source is not None else {}
    return source | {domain.name: domain for domain in data.domains}


def _class_names(classes: Any, labels: list[int]) -> dict[int, str]:
    """ImageNet has two classes called crane, so a repeated name gets its number."""
    names = {label: classes[label] if classes else str(label) for label in labels}
    uses = Counter(names.values())
    return {label: name if uses[name] == 1 else f"{name} ({label})" for label, name in names.items()}


def _count(images: int) -> Cell:
    return Cell(Spread(images), digits=0)
