"""The strength study's results as sentences. Each names its source and the values it covers."""

import math
from collections.abc import Iterable

from tuner.config.values import format_value
from tuner.core.run import BASELINE
from tuner.core.search_spec import SearchSpec
from tuner.reports.analysis.collapse import CollapsedEnd
from tuner.reports.analysis.early_rung import describe_early_rung
from tuner.reports.analysis.evidence import Effect, Interval, Source
from tuner.reports.analysis.shapes import Contrast, Curve, Shape
from tuner.reports.analysis.strength import Importance, ParameterStrength, get_symbol

EARLY_CAVEAT = "That describes early training only; a sweep shows the final effect."


def format_interval(interval: Interval) -> str:
    return " … ".join(dict.fromkeys(map(format_value, interval)))


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_importance(importance: Importance, spec: SearchSpec) -> str:
    share = f"{importance.share:.0%}"
    if importance.source is not Source.FIRST_RUNG:
        return share
    return f"{share} ({describe_early_rung(spec) or 'early'})"


def describe_source(source: Source, spec: SearchSpec) -> str:
    return f"trials {describe_early_rung(spec)}" if is_early_source(source, spec) else source


def is_early_source(source: Source, spec: SearchSpec) -> bool:
    return source is Source.FIRST_RUNG and bool(describe_early_rung(spec))


def describe_finding(strength: ParameterStrength) -> str:
    """A sweep isolates the parameter, so where it has a result the trials are not used."""
    sweep_effect = strength.sweep_effect
    if sweep_effect and sweep_effect.utility:
        description = _describe_effect(sweep_effect, strength)
        return f"{description} {_describe_best_sweep_value(strength)}"
    sentences = []
    if sweep_effect:
        sentences.append(_describe_best_sweep_value(strength))
        sentences.append("It has too few seeds to tell a difference from noise.")
    effects = [effect for effect in strength.search_effects if effect.utility or effect.confounders]
    for effect in effects:
        sentences.append(_describe_effect(effect, strength))
        if is_early_source(effect.source, strength.progress.spec):
            sentences.append(EARLY_CAVEAT)
    if not sentences and not strength.trials:
        return "Not searched; a sweep would show its effect."
    if not sentences:
        sentences.append("Too few trials to estimate its effect; a sweep would show it.")
    if strength.trials:
        sentences.append(_describe_winner(strength))
    return " ".join(filter(None, sentences))


def describe_collapse(strength: ParameterStrength) -> str:
    """Within the span of a sweep, only the sweep counts."""
    if not strength.sweep:
        return _describe_search_collapse(strength)
    span = strength.get_interval(strength.sweep_runs)
    collapses = [
        f"{format_value(point.value)} "
        f"({strength.count_collapsed_runs(point)} of {len(point.runs)} runs)"
        for point in strength.sweep
        if strength.count_collapsed_runs(point)
    ]
    parts = [f"not in the sweep ({format_interval(span)})"]
    if collapses:
        parts = [f"in the sweep at {', '.join(collapses)}"]
    for end in strength.collapsed_ends:
        threshold = strength.get_value(end.trials[-1])
        is_beyond_sweep = threshold > span.high if end.is_upper else threshold < span.low
        if end.is_attributed and is_beyond_sweep:
            parts.append(f"in the search {_describe_collapsed_end(strength, end)}")
    return "; ".join(parts)


def _describe_search_collapse(strength: ParameterStrength) -> str:
    if not strength.trials:
        return "not searched"
    parts = []
    if strength.collapsed_trials:
        parts.append(_describe_collapsed_trials(strength))
    if undecided := strength.undecided_trials:
        parts.append(
            f"not established: {format_count(len(undecided), 'trial')} at "
            f"{format_interval(strength.get_interval(undecided))} had low accuracy "
            f"{describe_early_rung(strength.progress.spec)}, and may recover; a sweep would show it"
        )
    return "; ".join(parts) or "not seen"


def _describe_collapsed_trials(strength: ParameterStrength) -> str:
    attributed = [end for end in strength.collapsed_ends if end.is_attributed]
    if attributed:
        return ", ".join(_describe_collapsed_end(strength, end) for end in attributed)
    count = format_count(len(strength.collapsed_trials), "trial")
    for end in strength.collapsed_ends:
        if end.is_significant:
            return f"in {count}, confounded with {_join_symbols(end.confounders)}"
    return f"in {count}, not attributable to it"


def _describe_collapsed_end(strength: ParameterStrength, end: CollapsedEnd) -> str:
    return f"at {format_interval(strength.get_interval(end.trials))} ({len(end.trials)} trials)"


def _describe_effect(effect: Effect, strength: ParameterStrength) -> str:
    source = describe_source(effect.source, strength.progress.spec)
    scope = f"Over {format_interval(effect.span)} ({effect.run_count} {source})"
    if effect.utility is None:
        return f"{scope} it is confounded with {_join_symbols(effect.confounders)}."
    sentence = f"{scope}, {strength.utility_title} {_describe_curve(effect, effect.utility)}."
    if effect.accuracy and effect.accuracy.changes:
        sentence += f" Accuracy {_describe_curve(effect, effect.accuracy)}."
    return sentence


def _describe_curve(effect: Effect, curve: Curve) -> str:
    if curve.shape is Shape.UNRESOLVED:
        return "shows no significant change"
    text = _describe_changes(effect, curve.changes)
    if curve.extremum:
        location = format_interval(effect.get_interval(*curve.extremum))
        text = f"has a {curve.shape} at {location}: it {text}"
    plateau = curve.plateau
    if plateau is None:
        return text
    # Rounded up, since it is an upper bound.
    tolerance = f"within {math.ceil(10 * plateau.tolerance) / 10:.1f} points"
    if curve.shape is Shape.FLAT:
        return f"is flat, {tolerance}"
    location = format_interval(effect.get_interval(plateau.start, plateau.end))
    return f"{text}, with a plateau at {location} ({tolerance})"


def _describe_changes(effect: Effect, changes: Iterable[Contrast]) -> str:
    texts, previous_end = [], None
    for change in changes:
        verb = "rises" if change.difference > 0 else "falls"
        text = f"{verb} {abs(change.difference):.1f} points"
        text += f" (CI {change.lower_bound:.1f} to {change.upper_bound:.1f})"
        if change.start != previous_end:
            text += f" from {format_interval(effect.levels[change.start])}"
        texts.append(f"{text} to {format_interval(effect.levels[change.end])}")
        previous_end = change.end
    return ", then ".join(texts)


def _describe_best_sweep_value(strength: ParameterStrength) -> str:
    eligible = [
        point
        for point in strength.sweep
        if point.accuracy and point.accuracy.mean >= 100 * strength.accuracy_floor
    ]
    if not eligible:
        return "No value of the sweep keeps accuracy above the floor."
    best = max(eligible, key=lambda point: point.utility.mean)
    return (
        f"Within the accuracy floor, the sweep's highest {strength.utility_title} is at "
        f"{format_value(best.value)}."
    )


def _describe_winner(strength: ParameterStrength) -> str:
    """State the gain once per objective, on its first parameter."""
    winner, baseline = strength.progress.winner, strength.baseline_winner
    is_first_parameter = strength.parameter == next(iter(strength.progress.spec.space))
    if not winner or not baseline or winner.objective == BASELINE or not is_first_parameter:
        return ""
    difference = 100 * (winner.utility - baseline.utility)
    direction = "below" if difference < 0 else "above"
    return (
        f"The winner, at {format_value(strength.get_value(winner))}, is {abs(difference):.1f} "
        f"{strength.utility_title} points {direction} cross-entropy's."
    )


def _join_symbols(parameters: Iterable[str]) -> str:
    return " and ".join(map(get_symbol, parameters))
