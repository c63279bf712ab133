"""Bringing the states of earlier releases up to date, one format at a time.

A migration works on stored names alone, never on the code's, so it stays right however the code changes.
"""

import re
from collections.abc import Callable
from typing import Any

import torch

from driftwise.core.state.tensors import State

Header = dict[str, Any]
Groups = dict[str, State]
# For this many images, an `auto` of format 1 learns from each and audits none, and so goes on exactly as it did.
_GRACE_IMAGES = 50


def _to_format_2(header: Header, groups: Groups) -> None:
    """Format 2 has named streams beside the unnamed one, a monitor that sees harm, and an `auto` that audits itself."""
    header |= {"whole": True, "streams": [], "stream_limit": 1000}
    for state in groups.values():
        if "monitor.averages" in state:
            state |= {
                "monitor.harm.averages": torch.zeros(4),
                "monitor.harm.chance": torch.zeros(()),
                "monitor.harm.found": torch.tensor(False),
                "monitor.blackout.has_seen_pictures": torch.zeros(()),
                "monitor.unusable": torch.tensor(False),
                "monitor.accuracy": torch.zeros(2),
                "monitor.estimator.source.centre": torch.zeros(0),
                "monitor.estimator.source.directions": torch.zeros(0, 0),
                "monitor.estimator.source.labels": torch.zeros(0).long(),
                "monitor.estimator.weights": torch.zeros(3),
                "monitor.estimator.threshold": torch.zeros(()),
                "monitor.estimator.softness": torch.zeros(()),
            }
        _join_aligned_layers(state)
        if "window.surprise_chance" in state and "mix.sameness" in state:
            _add_audit(state)


def _join_aligned_layers(state: State) -> None:
    """`auto` kept tensors for each layer. They now lie end to end, BatchNorm layers first."""
    found = [
        match for name in state if (match := re.fullmatch(r"(network.norms|outputs)\.(\d+)\.alignment.floor", name))
    ]
    layers = [f"{kind}.{number}" for kind, number in sorted((match[1], int(match[2])) for match in found)]
    if not layers:
        return

    def taken(name: str) -> list[torch.Tensor]:
        return [state.pop(f"{layer}.alignment.{name}") for layer in layers]

    for name in ("pooled_mean", "pooled_var", "source_mean", "source_std"):
        state[f"alignment.{name}"] = torch.cat(taken(name))
    for old, name in (("spreads", "spreads"), ("distance", "distances"), ("floor", "floors")):
        state[f"alignment.{name}"] = torch.stack(taken(old))
    state["alignment.undone"] = torch.cat([part.view(2, -1) for part in taken("undone")], 1)
    tables = taken("class_differences")
    classes = max(map(len, tables))
    # A layer that could not be calibrated had no rows.
    tables = [table if len(table) else table.new_zeros(classes, table.shape[1]) for table in tables]
    state["alignment.class_differences"] = torch.cat([table.unflatten(1, (2, -1)) for table in tables], 2)
    for layer in layers:
        # These follow from `undone`.
        state.pop(f"{layer}.mean", None)
        state.pop(f"{layer}.var", None)


def _add_audit(state: State) -> None:
    """The whole correction was in use, so it starts with a clear lead. There are no source features to vote with."""
    length, chance = state["window.length"], state["window.chance"]
    zeros = length.new_zeros
    lead = zeros(4, 4)
    lead[3] = 1
    state |= {
        "blackout.has_seen_pictures": zeros(()),
        "window.foreign_run": zeros(()),
        "learnt.length": length.clone(),
        "learnt.chance": chance.clone(),
        "learnt.credit": zeros(()) + _GRACE_IMAGES,
        "audit.sample.length": zeros(()) + 100,
        "audit.sample.chance": zeros(()) + 0.01,
        "audit.sample.credit": zeros(()) - _GRACE_IMAGES,
        "audit.lead": lead,
        "audit.squared_lead": lead.clone(),
        "audit.usual": state["mix.source"].flatten().repeat(4, 1),
        "audit.moved": zeros(4),
        "audit.choice": zeros(()) + 3,
        "audit.source.centre": zeros(0),
        "audit.source.directions": zeros(0, 0),
        "audit.source.labels": zeros(0).long(),
        "class_means.classes": zeros(0).long(),
        "class_means.totals": zeros(6),
    }
    state |= {f"class_means.{name}": zeros(0) for name in ("centre", "counts", "recent_sum")}
    state |= {f"class_means.{name}": zeros(()) for name in ("recent_count", "squared_gain")}
    state |= {f"class_means.{name}": zeros(0, 0) for name in ("whitening", "source_means", "sums")}
    if "memory.trust" in state:
        state |= {f"memory.{name}": torch.zeros_like(state["memory.trust"]) for name in ("margin", "source_margin")}


_RENAMED_IN_3 = {
    r"(monitor\.)?blackout\.": "screen.",
    r"novelty\.": "screen.",
    r"window\.(?=foreign_run)": "screen.",
    r"window\.": "screen.window.",
    r"filter\.(?=offset|log_gain)": "stages.filter.",
    r"filter\.": "input_shift.",
    r"(?=(alignment|class_means|memory)\.)": "stages.",
}


def _to_format_3(header: Header, groups: Groups) -> None:
    """In format 3 one screen judges the frames, and `auto` has stages and audits its candidates in pairs.

    What is new starts as in a new adapter, or is computed from the rest once that has been loaded.
    """
    for state in groups.values():
        if header["input_size"] is None and "alignment.class_differences" in state:
            # Before its first image, an `auto` without source data had only what the model stores.
            _drop(state, "alignment.")
        is_auto = "window.surprise_chance" in state and "audit.choice" in state
        for name in ("intake.last_frame", *(("window.previous", "learnt.credit") if is_auto else ())):
            state.pop(name, None)
        # A user's own method may have parts with the names of auto's.
        for pattern, prefix in (_RENAMED_IN_3 if is_auto else {r"monitor\.blackout\.": "screen."}).items():
            for name in [name for name in state if re.match(pattern, name)]:
                state[re.sub(f"^{pattern}", prefix, name)] = state.pop(name)
        if "screen.has_seen_pictures" in state:
            state["screen.has_seen_pictures"] = state["screen.has_seen_pictures"] > 0
        if is_auto:
            # The window and the source's spectrum were measured on whole frames.
            state["screen.longest_side"] = torch.tensor(2**30)
            _pair_candidates(state)
            _fit_class_means(state)


def _pair_candidates(state: State) -> None:
    """There were always four: frozen, filter, early layers and all. Now there are those that the model allows."""
    filters, aligns = "stages.filter.offset" in state, "stages.alignment.undone" in state
    # Plain colour and contrast is new, and starts without evidence.
    earlier = [0, *[0, 1] * filters, *[2, 3] * aligns]
    is_known = torch.tensor([number == 0 or old > 0 for number, old in enumerate(earlier)])
    lead, squared, usual, moved = (state.pop(f"audit.{n}")[earlier] for n in ("lead", "squared_lead", "usual", "moved"))
    lead, squared = (torch.cat([part, moved[:, None]], 1) for part in (lead, squared))
    leads = lead[:, None] - lead
    leads[..., -1].abs_()
    choice = max(number for number, old in enumerate(earlier) if old <= state["audit.choice"] and is_known[number])
    state |= {
        "audit.counts": state["audit.sample.length"] * (is_known[:, None] & is_known),
        "audit.leads": leads,
        "audit.squares": (squared[:, None] - squared).abs().maximum(leads.square()),
        "audit.usual": usual[:, None].repeat(1, len(earlier), 1),
        "audit.choice": torch.tensor(choice),
    }
    _drop(state, "audit.sample.")


def _fit_class_means(state: State) -> None:
    """They get a discriminant of their size. An adapter that can have none no longer holds empty ones."""
    state["stages.class_means.slopes"] = torch.zeros_like(state["stages.class_means.sums"])
    state["stages.class_means.bias"] = torch.zeros_like(state["stages.class_means.counts"])
    if not state["stages.class_means.sums"].numel():
        _drop(state, "stages.class_means.")


def _drop(state: State, prefix: str) -> None:
    for name in [name for name in state if name.startswith(prefix)]:
        del state[name]


MIGRATIONS: list[Callable[[Header, Groups], None]] = [_to_format_2, _to_format_3]
"""The first turns format 1 into format 2, and so on."""


def latest_format() -> int:
    return len(MIGRATIONS) + 1


def migrate(header: Header, groups: Groups) -> None:
    header["migrated"] = header["version"] < latest_format()
    for migration in MIGRATIONS[header["version"] - 1 :]:
        migration(header, groups)
        header["version"] += 1
