"""The report's figures. A figure is omitted if the study has no runs for it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import matplotlib

from tuner.reports.analysis.failures import load_failures
from tuner.reports.analysis.results import StudyResults
from tuner.reports.figures import (
    canvas,
    choices,
    detection,
    failures,
    fonts,
    overlays,
    plane,
    search,
    strength,
    trade_off,
)
from tuner.reports.figures.canvas import RenderedFigure
from tuner.reports.figures.series import list_series


def render_figures(results: StudyResults) -> dict[str, list[RenderedFigure]]:
    """Return the figures of each section of the page."""
    with _apply_style(_join_user_text(results)):
        series = list_series([results])
        return {
            "main": [trade_off.render_trade_off(series, results.metric)] if series else [],
            "search": [search.render_best_so_far(series)] if series else [],
            "test": _render_test_figures(results),
            "failures": list(failures.render_figures(results)),
            "strength": [*strength.render_figures(results), *choices.render_figures(results)],
        }


def render_overlays(studies: Sequence[StudyResults]) -> list[RenderedFigure]:
    if len(studies) < 2:
        return []
    with _apply_style("".join(each.name + _join_user_text(each) for each in studies)):
        return list(overlays.render_figures(studies))


def create_font_notes(results: StudyResults) -> list[str]:
    characters = fonts.list_missing_characters(_join_user_text(results))
    if not characters:
        return []
    return [
        f"No installed font has {' '.join(characters)}, so figures show code points. Install one, "
        "such as Noto Sans CJK, and delete Matplotlib's font cache."
    ]


def _apply_style(user_text: str) -> AbstractContextManager[None]:
    font_families = fonts.find_font_families(user_text)
    return matplotlib.rc_context(canvas.STYLE | {"font.family": font_families})


def _render_test_figures(results: StudyResults) -> list[RenderedFigure]:
    figures = []
    for number, comparison in enumerate(results.comparisons, 1):
        for figure in (
            *plane.render_figures(results, comparison),
            *detection.render_figures(results, comparison),
        ):
            if number > 1:
                name, title = f"{figure.name}_setup{number}", f"{figure.title}, setup {number}"
                figure = replace(figure, name=name, title=title)
            figures.append(figure)
    return figures


def _join_user_text(results: StudyResults) -> str:
    """Return the names that a user can choose and that figures show."""
    names = [strength.symbol for strength in results.strengths]
    names += [progress.spec.title for progress in results.objectives.values()]
    for each in results.choice_comparisons:
        names += [each.symbol, *map(str, each.choices)]
    for comparison in results.comparisons:
        names += [*comparison.set_marks, *(method.title for method in comparison.methods)]
    for method in results.comparisons[0].methods:
        for failure_set in load_failures(results, results.comparisons[0], method):
            names.append(failure_set.label)
            for failure in failure_set.failures:
                names += [failure.name, failure.predicted_class, failure.true_class or ""]
    return "".join(names)
