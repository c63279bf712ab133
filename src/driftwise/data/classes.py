"""Matching the data's class names to a model's outputs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from driftwise.data.text import is_number, listing, name_key, tidy, whole_number
from driftwise.errors import DriftwiseError

_REMEDY = "Give the model's class names, in the order of its outputs, with --classes."


@cache
def imagenet_classes() -> dict[str, str]:
    """ImageNet-1k's WordNet ids, in the order of the labels, each with its names ("tench, Tinca tinca")."""
    from timm.data import ImageNetInfo

    return dict(ImageNetInfo().label_descriptions(as_dict=True))


def match_classes(
    names: Sequence[str], model_names: Sequence[str] | None, count: int, *, numbered: bool = False
) -> tuple[dict[str, int], str | None]:
    """Each name's output of a model with `count` classes, and a note if more than the names decided it.

    `numbered` says that the order of `names` is a published numbering, which models of that size follow.
    """
    if model_names and all(re.fullmatch(r"LABEL_\d+", name) for name in model_names):
        model_names = None  # transformers' placeholders
    found = _by_name(names, model_names, count)
    unknown = [name for name in names if not found[name]]
    if not unknown and all(len(outputs) == 1 for outputs in found.values()):
        note = None if model_names else "The model has 1,000 unnamed classes, which are taken to be ImageNet's."
        return {name: found[name][0] for name in names}, note
    if numbered and len(names) == count:
        return {name: index for index, name in enumerate(names)}, None
    if not unknown:
        name = next(name for name in names if len(found[name]) > 1)
        raise DriftwiseError(
            f"The class '{name}' could be the model's class {' or '.join(map(str, found[name]))}. "
            "Use its full name or, for ImageNet, its WordNet id."
        )
    if all(map(is_number, names)) and not (model_names and all(map(is_number, model_names))):
        if (largest := max(map(int, names))) >= count:
            raise DriftwiseError(
                f"The class {largest} is out of range: the model's classes are 0 to {count - 1}. "
                f"Number the classes from 0. Or, if these numbers are names: {_REMEDY}"
            )
        return {name: int(name) for name in names}, "The classes' names are numbers, and are taken as the model's."
    if model_names:
        raise DriftwiseError(
            f"The model has no class called {listing(map(repr, unknown), 8)}; it has {listing(model_names, 12)}. "
            f"Rename the data's classes. Or, if the model's names are wrong: {_REMEDY}"
        )
    if len(names) != count:
        raise DriftwiseError(
            f"The data has {len(names)} classes ({listing(names, 8)}) and the model {count}, without names, "
            f"so they cannot be matched. {_REMEDY}"
        )
    order = listing((f"{index} {name}" for index, name in enumerate(names)), 8)
    note = f"The model names no classes, so they are matched by position: {order}. Give --classes if that is wrong."
    return {name: index for index, name in enumerate(names)}, note


def class_number(label: str, classes: Sequence[str]) -> int:
    """For a label that a person typed. A number is a class's position only if its name could mean several classes."""
    whole = whole_number(label)
    # A spreadsheet keeps or drops the apostrophe that marks a cell as text.
    spellings = {label, label.removeprefix("'")} | ({str(whole)} if whole is not None else set())
    for key in (tidy, name_key, lambda name: name_key(name.split(",")[0]) if "," not in label else name):
        if matches := [number for number, name in enumerate(classes) if key(name) in set(map(key, spellings))]:
            if len(matches) > 1:
                raise DriftwiseError(
                    f"{label!r} could be the model's class {' or '.join(map(str, matches))}. Write the whole name, or "
                    "that number."
                )
            return matches[0]
    keys = [name_key(name) for name in classes]
    if whole is not None and whole < len(keys) and keys.count(keys[whole]) > 1 and not any(map(is_number, classes)):
        return whole
    raise DriftwiseError(f"The model has no class called {label[:80]!r}. Write one of {listing(classes, 12)}.")


def _by_name(names: Sequence[str], model_names: Sequence[str] | None, count: int) -> dict[str, list[int]]:
    """The outputs that each name could mean, from the closest kind of match that finds any."""
    own = list(model_names or ())
    exact = _index([[name] for name in own], keyed=False)
    if all(name in exact for name in names):
        return {name: exact[name] for name in names}
    whole, synonyms = [_index([[name] for name in own])], [_index([name.split(",") for name in own])]
    if count == 1000:
        imagenet = [[wnid, words, *words.split(",")] for wnid, words in imagenet_classes().items()]
        known = _index(imagenet)
        # Libraries word a few of ImageNet's names differently, so most of them agreeing is enough.
        agreeing = sum(index in known.get(name_key(name.split(",")[0]), ()) for index, name in enumerate(own))
        if not own or agreeing > 500:
            # A class's id and first name count for more than another's synonym.
            whole.append(_index([aliases[:3] for aliases in imagenet]))
            synonyms.append(known)
    tiers = whole + synonyms
    return {
        name: exact.get(name) or next((tier[name_key(name)] for tier in tiers if name_key(name) in tier), [])
        for name in names
    }


def _index(aliases: Sequence[Sequence[str]], keyed: bool = True) -> dict[str, list[int]]:
    outputs = defaultdict(list)
    for output, names in enumerate(aliases):
        for name in set(map(name_key, names) if keyed else names):
            outputs[name].append(output)
    return dict(outputs)
