"""What a reader gives: domains, with all that is known about them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from driftwise.data.annotations import ListedObjects
from driftwise.data.classes import match_classes
from driftwise.data.corruptions import corrupt
from driftwise.data.domain import Domain, join
from driftwise.data.orders import arrange
from driftwise.data.preprocessing import Preprocessing
from driftwise.data.stream import Stream
from driftwise.data.text import is_number, listing, name_key, split_names
from driftwise.errors import DriftwiseError


@dataclass(frozen=True, eq=False)
class Data:
    """Labelled domains. Every method returns a new object.

    Attributes:
        classes: The names that the labels index. None where the labels are a model's own class numbers.
        source: The data that the source model was trained on, if it is known and present.
        validation: Held-out source data, where the benchmark fixes it.
        benchmark: The benchmark's name, if the layout is one's.
        preprocessing: What the benchmark's paper uses.
        order: The order to use when none is asked for.
        notes: What the user should be told, such as that this is only a part of a benchmark.
        as_read: The domains' names before any selection. An order's file has a row for each.
    """

    domains: tuple[Domain, ...]
    classes: tuple[str, ...] | None = field(default=None, repr=False)
    source: Domain | None = None
    validation: Domain | None = None
    benchmark: str | None = None
    preprocessing: Preprocessing | None = None
    order: str = "given"
    notes: tuple[str, ...] = ()
    as_read: tuple[str, ...] = field(default=(), repr=False)

    @property
    def num_classes(self) -> int:
        if self.classes is not None:
            return len(self.classes)
        return 1 + max(int(domain.labels.max()) for domain in self._every_domain())

    def noting(self, *notes: str | None) -> "Data":
        return replace(self, notes=(*self.notes, *filter(None, notes)))

    def named(self, names: str | Sequence[str]) -> tuple[Domain, ...]:
        """The domains with these names. The source domain can be named too."""
        known = {domain.name: domain for domain in reversed(self._every_domain())}
        alike = {name_key(name): domain for name, domain in known.items()}
        wanted = [names] if isinstance(names, str) and names in known else split_names(names)
        unknown = [name for name in wanted if name_key(name) not in alike]
        if unknown or not wanted:
            raise DriftwiseError(
                f"There is no domain '{listing(unknown)}'. Choose from: {listing(reversed(known), 40)}."
            )
        chosen = tuple(known[name] if name in known else alike[name_key(name)] for name in wanted)
        if len(set(chosen)) < len(chosen):
            raise DriftwiseError(f"A domain is named twice in {listing(wanted)}. To repeat them, use the order laps:N.")
        return chosen

    def select(self, domains: str | Sequence[str] | None = None, source: str | Sequence[str] | None = None) -> "Data":
        """Choose the target domains and their order, and those that are the source. Targets default to the rest."""
        data = replace(self, as_read=self.as_read or tuple(domain.name for domain in self.domains))
        parts = self.named(source) if source else ()
        if parts:
            rest = tuple(domain for domain in self.domains if domain not in parts)
            validation = self.validation if parts == (self.source,) else None
            data = replace(data, source=join(parts), validation=validation, domains=rest)
        if domains:
            data = replace(data, domains=self.named(domains))
            left_out = [each.name for each in self.domains if each not in (*data.domains, *parts)]
            if self.benchmark and left_out and len(self.domains) > 1:
                data = data.noting(f"This is a part of {self.benchmark}: it leaves out {listing(left_out)}.")
        if not data.domains:
            raise DriftwiseError("Every domain is named as the source, so none is left to adapt to. Name fewer.")
        return data

    def joined(self) -> Domain:
        """All target domains as one."""
        return join(self.domains)

    def corrupted(self, corruptions: str | Sequence[str], seed: int = 0) -> "Data":
        """Each domain under each corruption, such as "all" or "clean,fog,snow:3". The source stays clean."""
        return replace(self, domains=corrupt(self.domains, corruptions, seed), as_read=())

    def for_model(self, names: Sequence[str] | None, count: int) -> "Data":
        """With labels that are the outputs of a model with `count` classes (two, for a one-logit head)."""
        if self.domains[0].annotations is not None:
            return self._annotated_for_model(names, count)
        count = max(count, 2)
        if names and len(names) != count:
            raise DriftwiseError(
                f"The model has {count} classes, but {len(names)} names are given: {listing(names, 8)}."
            )
        used = np.unique(np.concatenate([domain.labels for domain in self._every_domain()])).tolist()
        own = dict(enumerate(self.classes or ()))
        if not own and names and all(map(is_number, names)):
            own = {label: str(label) for label in used}
        if not own:
            self._check_range(count)
            return replace(self, classes=tuple(names) if names else None)
        # Classes without images need no match, but they do count where only the position can decide.
        asked = [own[label] for label in used] if names and len(own) != count else list(own.values())
        outputs, note = match_classes(asked, names, count, numbered=bool(self.benchmark) and len(own) == count)
        table = np.array([outputs.get(own[label], -1) for label in used], dtype=np.int64)

        def relabel(domain: Domain) -> Domain:
            return replace(domain, labels=table[np.searchsorted(used, domain.labels)])

        by_output = {output: name for name, output in outputs.items()}
        return replace(
            self,
            domains=tuple(map(relabel, self.domains)),
            source=self.source and relabel(self.source),
            validation=self.validation and relabel(self.validation),
            classes=tuple(names or (by_output.get(output, str(output)) for output in range(count))),
        ).noting(None if self.benchmark else note)

    def stream(self, order: str | None = None, seed: int = 0) -> Stream:
        """The domains in an order such as "shuffled", "runs:40,first:500" or "laps:3,shuffled"."""
        return arrange(self.domains, order or self.order, seed, self.as_read)

    def _annotated_for_model(self, names: Sequence[str] | None, count: int) -> "Data":
        first = (self.domains[0].annotations or [])[0]
        masks = not isinstance(first, ListedObjects)
        legend, note = first.legend.for_model(names, max(count, 2) if masks else count, masks)

        def relabel(domain: Domain) -> Domain:
            annotations = [replace(each, legend=legend) for each in domain.annotations or ()]
            return replace(domain, annotations=annotations or None)

        domains = tuple(map(relabel, self.domains))
        for domain in domains:
            # An unknown class shows now, and not halfway through a run. Masks would have to be decoded for that.
            boxes = [each.labels() for each in domain.annotations or () if isinstance(each, ListedObjects)]
            if boxes and max(labels.max(initial=-1) for labels in boxes) < 0:
                raise DriftwiseError(
                    f"No image of the domain '{domain.name}' in {first.file} has a box that is scored, so it has no "
                    "mAP. Join it with another domain, or leave it out with --domains."
                )
        source = self.source and relabel(self.source)
        return replace(self, domains=domains, source=source, classes=tuple(names) if names else None).noting(note)

    def _every_domain(self) -> list[Domain]:
        return [domain for domain in (*self.domains, self.source, self.validation) if domain is not None]

    def _check_range(self, count: int) -> None:
        for domain in self._every_domain():
            if domain.labels[worst := int(domain.labels.argmax())] >= count:
                raise DriftwiseError(
                    f"The label {domain.labels[worst]} of {domain.items[worst]} is out of range: the model's classes "
                    f"are 0 to {count - 1}. Number the labels from 0, and check that this is the right model."
                )
