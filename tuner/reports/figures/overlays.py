"""The figures that overlay several studies."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tuner.config.metrics import DEFAULT_METRIC
from tuner.reports.analysis.results import StudyResults
from tuner.reports.figures.canvas import (
    RenderedFigure,
    create_panels,
    format_legend_label,
    format_method_title,
    get_line_style,
    render_figure,
)
from tuner.reports.figures.detection import (
    MAX_COLUMN_COUNT,
    draw_roc_curve,
    format_roc_axes,
    load_method_scores,
)
from tuner.reports.figures.search import render_best_so_far
from tuner.reports.figures.series import get_style_index, list_series
from tuner.reports.figures.trade_off import render_trade_off

NAME_PREFIX = "overlay_"


def render_figures(studies: Sequence[StudyResults]) -> Iterator[RenderedFigure]:
    for figure in (*_render_searches(studies), *_render_roc_curves(studies)):
        yield replace(figure, name=NAME_PREFIX + figure.name, title=f"{figure.title}, all studies")


def _render_searches(studies: Sequence[StudyResults]) -> Iterator[RenderedFigure]:
    """Studies that were tuned on different metrics share only AUROC, and no best-so-far curve."""
    series = list_series(studies)
    if len({each.results for each in series}) < 2:
        return
    metrics = {each.results.metric for each in series}
    if len(metrics) > 1:
        yield render_trade_off(series, DEFAULT_METRIC)
        return
    yield render_trade_off(series, metrics.pop())
    yield render_best_so_far(series)


def _render_roc_curves(studies: Sequence[StudyResults]) -> Iterator[RenderedFigure]:
    scores = {results: load_method_scores(results, results.comparisons[0]) for results in studies}
    set_marks = {each: each.comparisons[0].set_marks for each in studies if scores[each]}
    study_counts = Counter(name for marks in set_marks.values() for name in marks)
    set_names = [name for name, count in study_counts.items() if count > 1]
    if not set_names:
        return
    keys = list(dict.fromkeys(method.key for each in scores.values() for method, _ in each))
    column_count = min(len(set_names), MAX_COLUMN_COUNT)
    row_count = math.ceil(len(set_names) / column_count)
    figure, grid = create_panels(row_count, column_count, 3.2, 3.2, sharey=True)
    for axes, name in zip(grid.flat, set_names, strict=False):
        for study_index, results in enumerate(studies):
            if name not in set_marks.get(results, ()):
                continue
            for each in scores[results]:
                label = format_legend_label(f"{results.name}: {format_method_title(each.method)}")
                style = get_line_style(get_style_index(keys, each.method.key, study_index))
                draw_roc_curve(axes, each, name, label=label, **style)
        marks = {mark for each in set_marks.values() for mark in each.get(name, "")}
        format_roc_axes(axes, name + "".join(sorted(marks)))
    for axes in grid.flat[len(set_names) :]:
        axes.set_axis_off()
    for axes in grid[:, 0]:
        axes.set_ylabel("OOD flagged (%)")
    caption = (
        "The test sets whose name several studies share, each against its study's own ID data. "
        "The score that each objective was tuned on, from one seed."
    )
    runs = [method.runs[0] for each in scores.values() for method, _ in each]
    yield render_figure(figure, "roc", "ROC curves", caption, runs)
