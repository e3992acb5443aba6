"""A gallery for each objective: its most confident OOD images and least confident ID images."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tuner.reports.analysis.failures import Failure, FailureSet, load_failures
from tuner.reports.analysis.method import Method, get_score_title
from tuner.reports.analysis.results import StudyResults
from tuner.reports.figures.canvas import RenderedFigure, Tooltip, render_figure
from tuner.reports.figures.fonts import escape_missing_characters

# The axes' unit is one inch, and their y axis points down.
IMAGE_SIZE, COLUMN_WIDTH, HEADING_HEIGHT, ROW_HEIGHT = 0.7, 1.0, 0.25, 1.32
MAX_LABEL_LENGTH = 19


def render_figures(results: StudyResults) -> Iterator[RenderedFigure]:
    """Of each objective's first row in the main comparison, if the inputs are images."""
    comparison = results.comparisons[0]
    methods: dict[str, Method] = {}
    for method in comparison.methods:
        methods.setdefault(method.objective, method)
    for method in methods.values():
        failure_sets = load_failures(results, comparison, method)
        if failure_sets and failure_sets[0].failures[0].image is not None:
            yield _render_gallery(method, failure_sets)


def _render_gallery(method: Method, failure_sets: Sequence[FailureSet]) -> RenderedFigure:
    width = COLUMN_WIDTH * max(4, *(len(each.failures) for each in failure_sets))
    height = ROW_HEIGHT * len(failure_sets)
    figure = Figure((width, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()
    score_title, tooltips = get_score_title(method.tuned_score), []
    for row, failure_set in enumerate(failure_sets):
        kind = "Most confident OOD" if failure_set.is_ood else "Least confident ID"
        heading = escape_missing_characters(f"{kind}: {failure_set.label}")
        top = row * ROW_HEIGHT + HEADING_HEIGHT
        axes.text(0.02, top - 0.07, heading)
        for column, failure in enumerate(failure_set.failures):
            center = (column + 0.5) * COLUMN_WIDTH
            _draw_failure(axes, failure, center, top)
            lines = [failure.name, _describe_classes(failure), f"{score_title} {failure.score:.4g}"]
            y = top + IMAGE_SIZE / 2
            tooltips.append(Tooltip(axes, center, y, 72 * IMAGE_SIZE, lines, method.runs[0]))
    caption = (
        f"The test images that the tuned score ({score_title}) ranks worst, from one seed, with "
        "their names and predicted classes. Point at an image for its whole name and its score."
    )
    name, title = f"failures_{method.objective}", f"What fails: {method.title}"
    return render_figure(figure, name, title, caption, method.runs[:1], tooltips)


def _draw_failure(axes: Axes, failure: Failure, center: float, top: float) -> None:
    assert failure.image is not None
    image = np.broadcast_to(failure.image, (*failure.image.shape[:2], 3))
    height, width = IMAGE_SIZE * np.array(image.shape[:2]) / max(image.shape[:2])
    extent = center - width / 2, center + width / 2, top + height, top
    axes.imshow(image, extent=extent, interpolation="none", aspect="auto")
    label = "\n".join(map(_shorten_label, [failure.name, _describe_classes(failure)]))
    axes.text(center, top + IMAGE_SIZE + 0.04, label, ha="center", va="top", size=6)


def _describe_classes(failure: Failure) -> str:
    if failure.true_class is None:
        return f"as {failure.predicted_class}"
    return f"{failure.true_class} as {failure.predicted_class}"


def _shorten_label(text: str) -> str:
    """Keep the end, which distinguishes file names."""
    text = escape_missing_characters(text)
    return text if len(text) <= MAX_LABEL_LENGTH else "…" + text[1 - MAX_LABEL_LENGTH :]
