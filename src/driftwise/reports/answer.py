"""The answer in words: which methods beat the frozen model, by how much, where they hurt, and at what cost."""

from collections.abc import Sequence

from driftwise.reports.summary import LOSS, MethodSummary, Summary

_MOST_NAMED = 2


def answer(summary: Summary) -> list[str]:
    """A headline, then the sentences that support it."""
    doubt = "The frozen model is no better than guessing: check the order of the classes, and the preprocessing."
    return _findings(summary) + ([doubt] if summary.frozen_guesses else [])


def _findings(summary: Summary) -> list[str]:
    frozen, images = summary.frozen.accuracy.mean, f"{summary.images:,} images"
    scores = f"The frozen model scores {frozen:.1f}%{f' {summary.metric}' * summary.dense}"
    if not summary.adapted:
        return [scores, f"No method was run beside it on these {images}."]
    better, level, worse = ([m for m in summary.ranked if m.verdict == kind] for kind in ("better", "level", "worse"))
    best = (better or summary.ranked)[0]
    if better:
        lines = [
            f"{best.name} beats the frozen model by {best.gain.mean:.1f} points",
            f"It takes {summary.metric} on {images} from {frozen:.1f}% to {best.accuracy.mean:.1f}%, "
            f"in {best.cost:.1f} times the time.",
        ]
        if len(best.domains) > 1:
            unhurt = f"On no domain does it lose more than {LOSS} points."
            lines.append(f"It loses on {losses_text(best)}." if best.losses else unhurt)
    else:
        lines = [
            "No method clearly beats the frozen model" if level else "Adapting hurts here: keep the model frozen",
            f"{scores} on {images}.",
        ]
    for title, methods in (("Also better", better[1:]), ("Within the margin of error", level), ("Worse", worse)):
        if methods:
            lines.append(f"{title}: {_with_gains([(method.name, method.gain.mean) for method in methods])}.")
    return lines


def gain_text(gain: float) -> str:
    return f"{gain:+.1f}" if round(gain, 1) else "0.0"


def losses_text(method: MethodSummary) -> str:
    if len(method.losses) <= _MOST_NAMED:
        return _with_gains(method.losses)
    return f"{len(method.losses)} of {len(method.domains)} domains, most on {_with_gains(method.losses[:1])}"


def _with_gains(gains: Sequence[tuple[str, float]]) -> str:
    return ", ".join(f"{name} ({gain_text(gain)})" for name, gain in gains)
