"""The shape of a metric along one parameter: rise, fall, peak, valley and plateau.

Observations are grouped into levels: the values of a sweep, or bins of a search's trials. A linear
model estimates each level's mean, adjusted for covariates, and a shape consists only of significant
differences between levels. Binning assumes no functional form, so a cliff cannot cause the
overshoot that would make a fitted curve show a peak.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy import special, stats

from tuner.reports.analysis.sample import SIGNIFICANCE_LEVEL

MIN_BIN_SIZE = 3
MAX_BIN_COUNT = 7
MAX_SEGMENT_COUNT = 8
MIN_DEGREES_OF_FREEDOM = 2
# A smaller change, in points, is not reported even if it is significant.
MIN_CHANGE = 0.5
# A plateau's tolerance is this many points, or this fraction of the largest change if that is more.
PLATEAU_TOLERANCE = 1.0
PLATEAU_FRACTION = 0.25
# A metric of exactly 0 or 1 has no logit.
LOGIT_CLIP = 0.001
NUMERICAL_TOLERANCE = 1e-8


class Shape(StrEnum):
    RISE = "rise"
    FALL = "fall"
    PEAK = "peak"
    VALLEY = "valley"
    IRREGULAR = "irregular"
    FLAT = "flat"
    UNRESOLVED = "unresolved"


@dataclass(frozen=True)
class Contrast:
    """The metric at level `end` minus that at level `start`, in points, with `start` < `end`."""

    start: int
    end: int
    difference: float
    # The confidence interval of the difference's magnitude, Bonferroni-corrected over all pairs of
    # levels. The lower bound is negative if the sign is uncertain.
    lower_bound: float
    upper_bound: float
    # The uncorrected one-sided bound of the magnitude, for equivalence tests.
    equivalence_bound: float

    @property
    def is_significant(self) -> bool:
        return self.lower_bound > 0 and abs(self.difference) >= MIN_CHANGE


@dataclass(frozen=True)
class Plateau:
    """Levels `start` to `end`, inclusive, differ by at most `tolerance`."""

    start: int
    end: int
    tolerance: float


@dataclass(frozen=True)
class Curve:
    shape: Shape
    # The significant contrasts that establish the shape, ordered by level.
    changes: tuple[Contrast, ...] = ()
    plateau: Plateau | None = None
    # For a peak or a valley: the first and last of the levels that do not differ from its extreme.
    extremum: tuple[int, int] | None = None


def scale_to_unit_interval(positions: np.ndarray) -> np.ndarray:
    """Average rank and position, so that both dense and sparse regions of a search are resolved."""
    scaled = [stats.rankdata(positions), positions]
    return np.asarray(np.mean([(each - each.min()) / np.ptp(each) for each in scaled], axis=0))


def assign_bins(positions: np.ndarray) -> np.ndarray:
    """Return each position's bin index. A bin has at least `MIN_BIN_SIZE` positions."""
    bin_count = int(np.clip(np.sqrt(len(positions)), 2, MAX_BIN_COUNT))
    edges = np.linspace(0, 1, bin_count + 1)[1:-1]
    bins = np.digitize(scale_to_unit_interval(positions), edges)
    while True:
        _, bins, sizes = np.unique(bins, return_inverse=True, return_counts=True)
        smallest = int(sizes.argmin())
        if sizes[smallest] >= MIN_BIN_SIZE or len(sizes) == 1:
            return np.asarray(bins)
        neighbours = [index for index in (smallest - 1, smallest + 1) if 0 <= index < len(sizes)]
        bins[bins == smallest] = min(neighbours, key=lambda index: sizes[index])


def estimate_curve(
    levels: np.ndarray, metric: np.ndarray, covariates: Sequence[np.ndarray] = ()
) -> Curve | None:
    """Classify `metric` (fractions) over `levels` (0, 1, …). Return None for too little data."""
    contrasts = estimate_contrasts(levels, metric, covariates)
    if not contrasts:
        return None
    significant = [contrast for contrast in contrasts if contrast.is_significant]
    level_count = int(levels.max()) + 1
    plateau = _find_plateau(contrasts, level_count)
    if not significant:
        is_flat = plateau is not None and (plateau.start, plateau.end) == (0, level_count - 1)
        return Curve(Shape.FLAT if is_flat else Shape.UNRESOLVED, plateau=plateau)
    for shape, sign in (Shape.PEAK, 1), (Shape.VALLEY, -1):
        if changes := _find_reversal(significant, sign):
            return Curve(shape, changes, plateau, _bracket_level(significant, changes[0].end, sign))
    rises = [contrast for contrast in significant if contrast.difference > 0]
    falls = [contrast for contrast in significant if contrast.difference < 0]
    strongest = [max(group, key=lambda each: each.lower_bound) for group in (rises, falls) if group]
    if rises and falls:
        strongest.sort(key=lambda contrast: contrast.start)
        return Curve(Shape.IRREGULAR, tuple(strongest), plateau)
    return Curve(Shape.RISE if rises else Shape.FALL, tuple(strongest), plateau)


def estimate_contrasts(
    levels: np.ndarray, metric: np.ndarray, covariates: Sequence[np.ndarray]
) -> list[Contrast]:
    """Fit ordinary least squares, and return the differences between levels that it identifies.

    The metric's variance shrinks near 1 and is largest in collapsed networks. So the fit is to its
    logit, and the standard errors are heteroscedasticity-consistent (HC2), with Bell and
    McCaffrey's degrees of freedom. A covariate that is correlated with the levels widens the
    intervals, which prevents a confounded claim.
    """
    level_count = int(levels.max()) + 1
    spare_count = len(metric) - level_count
    columns = [np.eye(level_count)[levels]]
    for covariate in covariates:
        segment_count = np.clip(spare_count // (3 * len(covariates)), 1, MAX_SEGMENT_COUNT)
        knots = np.linspace(0, 1, segment_count, endpoint=False)
        hinges = np.maximum(0, scale_to_unit_interval(covariate)[:, None] - knots)
        columns.append(hinges - hinges.mean(axis=0))
    design = np.hstack(columns)
    pseudoinverse = np.linalg.pinv(design, rcond=NUMERICAL_TOLERANCE)
    residual_maker = np.eye(len(metric)) - design @ pseudoinverse
    logits = special.logit(np.clip(metric, LOGIT_CLIP, 1 - LOGIT_CLIP))
    squared_residuals = (residual_maker @ logits) ** 2
    residual_variances = residual_maker.diagonal()
    has_residual = residual_variances > NUMERICAL_TOLERANCE
    squared_residual_maker = residual_maker**2

    pairs = list(itertools.combinations(range(level_count), 2))
    contrasts = []
    for start, end in pairs:
        weights = pseudoinverse[end] - pseudoinverse[start]
        coefficients = np.zeros(design.shape[1])
        coefficients[[start, end]] = -1, 1
        is_identified = np.allclose(weights @ design, coefficients, atol=1e-6)
        if not is_identified or not np.allclose(weights[~has_residual], 0, atol=1e-6):
            continue
        factors = np.zeros(len(metric))
        factors[has_residual] = weights[has_residual] ** 2 / residual_variances[has_residual]
        degrees = (weights @ weights) ** 2 / (factors @ squared_residual_maker @ factors)
        if degrees < MIN_DEGREES_OF_FREEDOM - NUMERICAL_TOLERANCE:
            continue
        difference = weights @ logits
        standard_error = np.sqrt(factors @ squared_residuals)
        tails = SIGNIFICANCE_LEVEL / (2 * len(pairs)), SIGNIFICANCE_LEVEL
        margin, one_sided_margin = standard_error * stats.t.isf(tails, degrees)
        bounds = abs(difference) + np.array([-margin, margin, one_sided_margin])
        midpoint = (pseudoinverse[start] + pseudoinverse[end]) @ logits / 2
        points = [_convert_to_points(each, midpoint) for each in (difference, *bounds)]
        contrasts.append(Contrast(start, end, *points))
    return contrasts


def _convert_to_points(logit_difference: float, midpoint: float) -> float:
    high, low = special.expit([midpoint + logit_difference / 2, midpoint - logit_difference / 2])
    return float(100 * (high - low))


def _find_reversal(significant: Sequence[Contrast], sign: int) -> tuple[Contrast, ...]:
    """Return a change towards one level, with `sign`, and the opposite change away from it."""
    reversals = [
        (before, after)
        for before, after in itertools.product(significant, repeat=2)
        if before.end == after.start and sign * before.difference > 0 > sign * after.difference
    ]
    return max(reversals, key=lambda pair: pair[0].lower_bound + pair[1].lower_bound, default=())


def _bracket_level(significant: Sequence[Contrast], level: int, sign: int) -> tuple[int, int]:
    """Return the levels between the nearest ones that are lower (`sign` 1) than `level`."""
    before = [c.start for c in significant if c.end == level and sign * c.difference > 0]
    after = [c.end for c in significant if c.start == level and sign * c.difference < 0]
    return max(before) + 1, min(after) - 1


def _find_plateau(contrasts: Sequence[Contrast], level_count: int) -> Plateau | None:
    """Return the longest sequence of levels that are shown to be equivalent.

    The absence of a significant difference is not enough: each upper bound must be in tolerance.
    """
    changes = [abs(contrast.difference) for contrast in contrasts if contrast.is_significant]
    tolerance = max(PLATEAU_TOLERANCE, PLATEAU_FRACTION * max(changes, default=0))
    bounds = {
        (contrast.start, contrast.end): contrast.equivalence_bound
        for contrast in contrasts
        if not contrast.is_significant
    }
    plateaus = []
    for start, end in itertools.combinations(range(level_count), 2):
        pairs = itertools.combinations(range(start, end + 1), 2)
        bound = max(bounds.get(pair, np.inf) for pair in pairs)
        # Two adjacent levels also agree on either side of a peak, so a plateau needs three.
        if bound <= tolerance and end - start >= min(2, level_count - 1):
            plateaus.append(Plateau(start, end, bound))
    return max(plateaus, key=lambda each: (each.end - each.start, -each.tolerance), default=None)
