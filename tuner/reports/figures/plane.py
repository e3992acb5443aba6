"""Two-dimensional data and decision surfaces: the paper's Figures 1 and 2."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from scipy.special import entr

from tuner.reports.analysis.comparison import Comparison
from tuner.reports.analysis.results import ScoreArrays, StudyResults
from tuner.reports.figures.canvas import (
    RenderedFigure,
    create_panels,
    format_panel_title,
    get_color,
    render_figure,
)
from tuner.reports.figures.detection import MethodScores, load_method_scores

OOD_COLOR = "#7B3FA0"
MAX_SATURATION = 0.55


def render_figures(results: StudyResults, comparison: Comparison) -> Iterator[RenderedFigure]:
    scores = load_method_scores(results, comparison)
    if scores and "plane/grid" in scores[0].arrays:
        yield _render_data(scores[0])
        yield _render_surfaces(scores)


def _render_data(scores: MethodScores) -> RenderedFigure:
    method, arrays = scores
    figure, (row,) = create_panels(1, 4, 2.2, 1.7, sharex=True, sharey=True)
    training_axes, test_axes, ood_axes, combined_axes = row
    _draw_id_points(training_axes, arrays["plane/train"], arrays["plane/train_labels"])
    for axes in test_axes, combined_axes:
        _draw_id_points(axes, arrays["plane/test"], arrays["labels"])
    for axes in ood_axes, combined_axes:
        _draw_ood_points(axes, arrays)
    for axes, title in zip(row, ("ID, training", "ID, test", "OOD, test", "Both"), strict=True):
        axes.set(title=title, aspect="equal")
    title = "Figure 1: The data"
    return render_figure(figure, "figure1_data", title, "Every point.", method.runs[:1])


def _render_surfaces(scores: Sequence[MethodScores]) -> RenderedFigure:
    figure, grid = create_panels(2, len(scores), 2.5, 1.85, sharex=True, sharey=True)
    for (class_axes, entropy_axes), (method, arrays) in zip(grid.T, scores, strict=True):
        points = arrays["plane/grid"]
        probabilities = arrays["plane/probabilities"].reshape(*points.shape[:2], -1)
        (left, bottom), (right, top) = points[0, 0], points[-1, -1]
        options = {
            "extent": (left, right, bottom, top),
            "origin": "lower",
            "interpolation": "bilinear",
        }
        class_axes.imshow(_compute_class_colors(probabilities), **options)
        _draw_id_points(class_axes, arrays["plane/test"], arrays["labels"])
        class_axes.set_title(format_panel_title(method))
        entropy, max_entropy = entr(probabilities).sum(2), np.log(probabilities.shape[2])
        image = entropy_axes.imshow(entropy, cmap="Greys_r", vmin=0, vmax=max_entropy, **options)
        _draw_ood_points(entropy_axes, arrays)
    figure.colorbar(image, ax=grid[1], label="Entropy", shrink=0.85)
    caption = (
        "Above, the predicted class, paler where confidence is lower, with ID test points. "
        "Below, entropy, with OOD test points."
    )
    runs = [method.runs[0] for method, _ in scores]
    return render_figure(figure, "figure2_surfaces", "Figure 2: Decision surfaces", caption, runs)


def _compute_class_colors(probabilities: np.ndarray) -> np.ndarray:
    """Return the predicted class's RGB color, fading to white as the prediction nears uniform."""
    class_count = probabilities.shape[2]
    uniform = 1 / class_count
    confidence = (probabilities.max(2, keepdims=True) - uniform) / (1 - uniform)
    palette = np.array([to_rgb(get_color(index)) for index in range(class_count)])
    colors = palette[probabilities.argmax(2)]
    return np.asarray(1 - MAX_SATURATION * confidence * (1 - colors)).clip(0, 1)


def _draw_id_points(axes: Axes, points: np.ndarray, labels: np.ndarray) -> None:
    for label in np.unique(labels):
        _draw_points(axes, points[labels == label], get_color(label), f"class {label}")


def _draw_ood_points(axes: Axes, arrays: ScoreArrays) -> None:
    sets = [arrays[name] for name in arrays if name.startswith("plane/ood/")]
    _draw_points(axes, np.concatenate(sets), OOD_COLOR, "OOD")


def _draw_points(axes: Axes, points: np.ndarray, color: str, label: str) -> None:
    axes.scatter(points[:, 0], points[:, 1], s=1.2, c=color, lw=0, alpha=0.6, rasterized=True)
    # An empty series gives the legend a marker that is large enough to see.
    axes.scatter([], [], s=20, c=color, label=label)
