"""The test scores of ID and OOD data: the paper's Figures 3 to 5, and ROC curves."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy.special import expit
from sklearn.metrics import roc_curve

from tuner.reports.analysis.comparison import Comparison
from tuner.reports.analysis.method import MC_DROPOUT_SUFFIX, PAPER_SCORE_TITLES, Method
from tuner.reports.analysis.results import ScoreArrays, StudyResults
from tuner.reports.figures.canvas import (
    GRAY,
    RenderedFigure,
    create_panels,
    format_legend_label,
    format_method_title,
    format_panel_title,
    get_color,
    get_line_style,
    render_figure,
)
from tuner.reports.figures.fonts import escape_missing_characters
from tuner.reports.tables.table import BELOW_FLOOR_LEGEND

BIN_COUNT = 40
MAX_COLUMN_COUNT = 4
BAR_HEIGHT = 0.34


class MethodScores(NamedTuple):
    method: Method
    # From the `scores.npz` of its first run.
    arrays: ScoreArrays


def load_method_scores(results: StudyResults, comparison: Comparison) -> list[MethodScores]:
    scored = [method for method in comparison.methods if method.runs]
    loaded = [MethodScores(method, results.load_score_arrays(method.runs[0])) for method in scored]
    return [scores for scores in loaded if scores.arrays]


def render_figures(results: StudyResults, comparison: Comparison) -> Iterator[RenderedFigure]:
    scores = load_method_scores(results, comparison)
    if not scores:
        return
    yield from _render_in_parts(_render_score_histograms, comparison, scores)
    yield _render_auroc_bars(comparison, [method for method, _ in scores])
    yield from _render_in_parts(_render_entropy_histograms, comparison, scores)
    yield _render_roc_curves(comparison, scores)


def convert_to_display_scale(arrays: ScoreArrays, name: str) -> np.ndarray:
    """Return the scores `name`, with confidence as the largest softmax probability p.

    Format 1, which has no array `format`, stores −p. Later formats store log((1 − p) / p).
    """
    if not name.endswith("/confidence"):
        return arrays[name]
    return np.asarray(expit(-arrays[name]) if "format" in arrays else -arrays[name])


def draw_roc_curve(axes: Axes, scores: MethodScores, set_name: str, **style: Any) -> None:
    method, arrays = scores
    id_scores = arrays[f"id/{method.tuned_score}"]
    ood_scores = arrays[f"ood/{set_name}/{method.tuned_score}"]
    is_ood = np.repeat([False, True], [len(id_scores), len(ood_scores)])
    false_rate, true_rate, _ = roc_curve(is_ood, np.concatenate([id_scores, ood_scores]))
    axes.plot(100 * false_rate, 100 * true_rate, linewidth=1.3, **style)


def format_roc_axes(axes: Axes, title: str) -> None:
    axes.plot([0, 100], [0, 100], color=GRAY, linewidth=0.6, linestyle=":")
    axes.set(title=escape_missing_characters(title), xlabel="ID flagged (%)")


def _render_in_parts(
    render: Callable[[Comparison, Sequence[MethodScores]], RenderedFigure],
    comparison: Comparison,
    scores: Sequence[MethodScores],
) -> Iterator[RenderedFigure]:
    for number, part in enumerate(itertools.batched(scores, MAX_COLUMN_COUNT), 1):
        figure = render(comparison, part)
        if number > 1:
            name, title = f"{figure.name}_{number}", f"{figure.title}, part {number}"
            figure = replace(figure, name=name, title=title)
        yield figure


def _format_caption(text: str, methods: Sequence[Method]) -> str:
    if any(method.is_below_floor for method in methods):
        return f"{text} {BELOW_FLOOR_LEGEND}"
    return text


def _draw_histograms(axes: Axes, comparison: Comparison, arrays: ScoreArrays, score: str) -> None:
    style: dict[str, Any] = {"color": GRAY, "fill": True, "alpha": 0.5, "label": "in distribution"}
    series = [(convert_to_display_scale(arrays, f"id/{score}"), style)]
    for index, (name, marks) in enumerate(comparison.set_marks.items()):
        style = {"color": get_color(index), "label": format_legend_label(name + marks)}
        series.append((convert_to_display_scale(arrays, f"ood/{name}/{score}"), style))
    edges = np.histogram_bin_edges(np.concatenate([values for values, _ in series]), BIN_COUNT)
    for values, style in series:
        counts, _ = np.histogram(values, edges)
        axes.stairs(100 * counts / len(values), edges, linewidth=1.2, **style)
    axes.locator_params(nbins=4)


def _render_score_histograms(
    comparison: Comparison, scores: Sequence[MethodScores]
) -> RenderedFigure:
    methods = [method for method, _ in scores]
    figure, grid = create_panels(len(PAPER_SCORE_TITLES), len(scores), height=1.7)
    for row, (score, title) in zip(grid, PAPER_SCORE_TITLES.items(), strict=True):
        for axes, (_, arrays) in zip(row, scores, strict=True):
            _draw_histograms(axes, comparison, arrays, score)
            axes.set_xlabel(title)
        row[0].set_ylabel("% of the set")
    for axes, method in zip(grid[0], methods, strict=True):
        axes.set_title(format_panel_title(method))
    text = "Test scores of ID and OOD data, from one seed of each objective."
    caption, runs = _format_caption(text, methods), [method.runs[0] for method in methods]
    return render_figure(figure, "figure3_scores", "Figure 3: The three scores", caption, runs)


def _render_auroc_bars(comparison: Comparison, methods: Sequence[Method]) -> RenderedFigure:
    offsets = {"one pass": 0.0}
    if any(method.select_mc_dropout().get_sample("accuracy") for method in methods):
        offsets = {"one pass": -0.18, "MC-Dropout": 0.18}
    height = 0.5 * len(methods) + 0.6
    figure, (row,) = create_panels(
        1, len(comparison.set_marks), 3.2, height, sharex=True, sharey=True
    )
    for axes, (name, marks) in zip(row, comparison.set_marks.items(), strict=True):
        for index, (label, offset) in enumerate(offsets.items()):
            for method_index, method in enumerate(methods):
                variant = replace(method, uses_mc_dropout=label == "MC-Dropout")
                sample = variant.get_sample(f"auroc/{name}/{method.tuned_score}")
                if not sample:
                    continue
                y = method_index + offset
                (bar,) = axes.barh(y, sample.mean, BAR_HEIGHT, color=get_color(index))
                bar.set_label(label)
                axes.errorbar(sample.mean, y, xerr=sample.standard_deviation, color="black", lw=1)
                axes.text(2, y, f"{sample.mean:.2f}", va="center", size=7, color="white")
        axes.set(title=escape_missing_characters(name + marks), xlabel="AUROC (%)", xlim=(0, 100))
    row[0].set_yticks(range(len(methods)), map(format_panel_title, methods))
    row[0].invert_yaxis()
    text = "Test AUROC of each tuned score: mean and standard deviation over seeds."
    title = "Figure 4: Objectives with and without MC-Dropout"
    caption = _format_caption(text, methods)
    return render_figure(figure, "figure4_mc_dropout", title, caption, comparison.runs)


def _render_entropy_histograms(
    comparison: Comparison, scores: Sequence[MethodScores]
) -> RenderedFigure:
    methods = [method for method, _ in scores]
    text = "Entropy of ID and OOD test data, from one seed of each objective."
    mc_dropout_modes = [False]
    if any(f"id/entropy{MC_DROPOUT_SUFFIX}" in arrays for _, arrays in scores):
        mc_dropout_modes.append(True)
    else:
        text += " No network has dropout to sample."
    figure, grid = create_panels(len(mc_dropout_modes), len(scores), height=1.8, sharex=True)
    for row, uses_mc_dropout in zip(grid, mc_dropout_modes, strict=True):
        for axes, (method, arrays) in zip(row, scores, strict=True):
            variant = replace(method, uses_mc_dropout=uses_mc_dropout)
            axes.set_title(format_panel_title(variant))
            if f"id/entropy{variant.suffix}" in arrays:
                _draw_histograms(axes, comparison, arrays, f"entropy{variant.suffix}")
            else:
                axes.text(0.5, 0.5, "no dropout", ha="center", transform=axes.transAxes)
        row[0].set_ylabel("% of the set")
    for axes in grid[-1]:
        axes.set_xlabel("Entropy")
    title = "Figure 5: Entropy with and without MC-Dropout"
    caption, runs = _format_caption(text, methods), [method.runs[0] for method in methods]
    return render_figure(figure, "figure5_entropy", title, caption, runs)


def _render_roc_curves(comparison: Comparison, scores: Sequence[MethodScores]) -> RenderedFigure:
    methods = [method for method, _ in scores]
    figure, (row,) = create_panels(1, len(comparison.set_marks), 2.8, 2.8, sharey=True)
    for axes, (name, marks) in zip(row, comparison.set_marks.items(), strict=True):
        for each in scores:
            style = get_line_style(comparison.methods.index(each.method))
            label = format_legend_label(format_method_title(each.method))
            draw_roc_curve(axes, each, name, label=label, **style)
        format_roc_axes(axes, name + marks)
    row[0].set_ylabel("OOD flagged (%)")
    caption = _format_caption("The score that each objective was tuned on, from one seed.", methods)
    runs = [method.runs[0] for method in methods]
    return render_figure(figure, "roc", "ROC curves", caption, runs)
