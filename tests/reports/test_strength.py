"""The strength study, on synthetic searches and sweeps whose true effects are known."""

import numpy as np
import optuna
import pytest
from report_helpers import UNIT_RANGE, create_run, create_study
from scipy.stats import norm

from tuner.config.ranges import Range
from tuner.core.state import TrialState
from tuner.reports.analysis import evidence
from tuner.reports.analysis.collapse import find_collapsed_ends
from tuner.reports.analysis.evidence import Source
from tuner.reports.analysis.findings import describe_collapse, describe_finding
from tuner.reports.analysis.notes import create_notes
from tuner.reports.analysis.results import StudyResults
from tuner.reports.analysis.shapes import Shape
from tuner.reports.analysis.strength import analyze_strengths

BASELINE_SPACE = {"weight_decay": UNIT_RANGE}
TRUE_CURVES = {
    Shape.RISE: lambda x: 0.7 + 0.2 * x,
    Shape.FALL: lambda x: 0.9 - 0.2 * x,
    Shape.PEAK: lambda x: 0.9 - 0.3 * np.abs(x - 0.6),
    Shape.VALLEY: lambda x: 0.7 + 0.3 * np.abs(x - 0.5),
    Shape.FLAT: lambda x: 0.8 + 0 * x,
}


def create_trials(names, points, aurocs, accuracies=0.9):
    rows = zip(points, np.broadcast_to(accuracies, len(points)), aurocs, strict=True)
    return [
        create_run("contreg", number, dict(zip(names, point, strict=True)), accuracy, auroc)
        for number, (point, accuracy, auroc) in enumerate(rows)
    ]


def create_sweep(trials, parameter, values, get_metrics, seed_count=3):
    """`get_metrics` maps a value to the true accuracy and AUROC."""
    source = max(trials, key=lambda trial: trial.auroc)
    generator, runs = np.random.default_rng(0), []
    for value in values:
        for seed in range(seed_count):
            metrics = get_metrics(value) + generator.normal(0, 0.002, 2)
            tags = {"sweep": parameter, "source_run": source.run_id, "seed": str(seed)}
            run_values = source.values | {parameter: value}
            runs.append(create_run("contreg", len(runs), run_values, *metrics, "sweep", tags))
    return runs


def create_search(runs, space, searched_space=None):
    baseline = create_run("cross_entropy", 0, {"weight_decay": 1}, accuracy=0.9, auroc=0.72)
    spaces = {"cross_entropy": BASELINE_SPACE, "contreg": space}
    return create_study([baseline, *runs], spaces, {"contreg": searched_space or space})


def analyze(runs, space=None):
    study = create_search(runs, space or dict.fromkeys(runs[0].values, UNIT_RANGE))
    strengths = analyze_strengths(study)
    return {each.parameter: each for each in strengths if each.progress.spec.objective == "contreg"}


def estimate_auroc_curve(trials):
    """Return the AUROC curve of the parameter `x`."""
    metrics = evidence.collect_trial_metrics(trials)[Source.COMPLETED]
    space = dict.fromkeys(trials[0].values, UNIT_RANGE)
    return evidence.estimate_search_effect(Source.COMPLETED, metrics, "x", space).utility


@pytest.mark.parametrize("shape", TRUE_CURVES)
def test_search_recovers_the_true_shape_despite_a_second_effect(shape):
    generator = np.random.default_rng(1)
    points = generator.uniform(size=(120, 2))
    aurocs = (
        TRUE_CURVES[shape](points[:, 0]) + 0.03 * points[:, 1] + generator.normal(0, 0.003, 120)
    )
    assert estimate_auroc_curve(create_trials("xy", points, aurocs)).shape is shape


def test_a_saturating_effect_is_a_rise_and_a_plateau():
    generator = np.random.default_rng(2)
    points = generator.uniform(size=(80, 1))
    aurocs = 0.7 + 0.5 * np.minimum(points[:, 0], 0.4) + generator.normal(0, 0.004, 80)
    strength = analyze(create_trials("x", points, aurocs))["x"]
    (effect,) = strength.search_effects
    plateau = effect.get_interval(effect.utility.plateau.start, effect.utility.plateau.end)
    assert effect.utility.shape is Shape.RISE
    assert plateau == pytest.approx((0.4, 1), abs=0.12)
    assert "with a plateau at" in describe_finding(strength)


def test_a_peak_is_reported_when_the_completed_trials_lie_on_one_side_of_it():
    generator = np.random.default_rng(3)
    values = np.concatenate([generator.uniform(-2, 0, 100), generator.uniform(-1.6, -1.2, 200)])
    aurocs = np.interp(values, [-2, -1.3, 0], [0.7, 0.9, 0.72]) + generator.normal(0, 0.004, 300)
    trials = create_trials(["lambda"], values[:, None], aurocs)
    for trial in trials:
        trial.first_rung_metrics = 0.8, trial.auroc - 0.02
        if not -1.46 < trial.values["lambda"] < -1.3:
            trial.state = TrialState.PRUNED
    strength = analyze(trials, {"lambda": Range(low=-2, high=0)})["lambda"]

    completed, first_rung = strength.search_effects
    assert completed.utility.shape is Shape.FALL
    assert completed.span == pytest.approx((-1.46, -1.3), abs=0.01)
    peak = first_rung.get_interval(*first_rung.utility.extremum)
    assert first_rung.utility.shape is Shape.PEAK
    assert -1.45 < peak.low < -1.3 < peak.high < -1
    finding = describe_finding(strength)
    assert finding.startswith("Over -1.46 … -1.3 (")
    assert "(300 trials at the first rung), AUROC has a peak at" in finding
    gain = 100 * (strength.progress.winner.auroc - 0.72)
    assert f"is {gain:.1f} AUROC points above cross-entropy's" in finding


def test_confidence_intervals_cover_the_true_difference():
    generator, covered_count = np.random.default_rng(4), 0
    points = np.repeat([0.0, 1.0], 6)[:, None]
    for _ in range(200):
        aurocs = 0.7 + 0.15 * points[:, 0] + generator.normal(0, 0.02, 12)
        (change,) = estimate_auroc_curve(create_trials("x", points, aurocs)).changes
        covered_count += change.lower_bound <= 15 <= change.upper_bound
    assert 180 <= covered_count <= 198


@pytest.mark.parametrize("correlation", [0, 0.6, 0.95])
def test_false_positive_rate_of_null_searches(correlation):
    """`x` has no effect, but is correlated with `y`, which collapses the network above 0.7."""
    generator = np.random.default_rng(5)
    shape_count = collapse_count = 0
    trial_counts = [12, 25, 100] * 50
    for trial_count in trial_counts:
        normal = generator.normal(size=(trial_count, 3))
        normal[:, 0] = correlation * normal[:, 1] + np.sqrt(1 - correlation**2) * normal[:, 0]
        points = norm.cdf(normal)
        has_collapsed = points[:, 1] > 0.7
        aurocs = np.where(has_collapsed, 0.5, 0.72 + 0.25 * points[:, 1])
        aurocs += generator.normal(0, np.where(has_collapsed, 0.06, 0.01))
        trials = create_trials("xyz", points, aurocs)
        curve = estimate_auroc_curve(trials)
        shape_count += bool(curve and curve.changes)
        collapsed = {trial for trial in trials if trial.values["y"] > 0.7}
        ends = find_collapsed_ends(trials, collapsed, "x", "xyz")
        collapse_count += any(end.is_attributed for end in ends)
    assert shape_count <= 0.05 * len(trial_counts)
    assert collapse_count <= 0.02 * len(trial_counts)


def test_false_positive_rate_of_null_sweeps():
    generator, shape_count = np.random.default_rng(6), 0
    for _ in range(200):
        runs = []
        for number in range(21):
            value, seed = divmod(number, 3)
            tags = {"sweep": "x", "source_run": "winner", "seed": str(seed)}
            auroc = generator.normal(0.8, 0.02)
            runs.append(create_run("contreg", number, {"x": value}, 0.9, auroc, "sweep", tags))
        effect = evidence.estimate_sweep_effect(evidence.collect_sweep_points(runs, "x", None))
        shape_count += bool(effect.utility.changes)
    assert shape_count <= 10


@pytest.mark.slow
def test_false_positive_rate_and_power_under_tpe():
    """The sampler concentrates `x`, which has no effect, and `y`, which peaks, at the same time."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = dict.fromkeys("xyz", optuna.distributions.FloatDistribution(0, 1))
    false_count = peak_count = 0
    for seed in range(200):
        generator = np.random.default_rng(seed)
        sampler = optuna.samplers.TPESampler(seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for _ in range(25):
            trial = study.ask(distributions)
            study.tell(
                trial, TRUE_CURVES[Shape.PEAK](trial.params["y"]) + generator.normal(0, 0.01)
            )
        points = [[trial.params[name] for name in "xyz"] for trial in study.trials]
        aurocs = [trial.value for trial in study.trials]
        null_curve = estimate_auroc_curve(create_trials("xyz", points, aurocs))
        peak_curve = estimate_auroc_curve(create_trials("yxz", points, aurocs))
        false_count += bool(null_curve and null_curve.changes)
        peak_count += bool(peak_curve and peak_curve.shape is Shape.PEAK)
    print(f"false shapes: {false_count} of 200; peaks found: {peak_count} of 200")
    assert false_count <= 14
    assert peak_count >= 120


def test_a_real_collapse_and_its_importance_are_attributed_to_one_parameter():
    points = np.random.default_rng(7).uniform(size=(30, 2))
    has_collapsed = points[:, 0] > 0.7
    aurocs, accuracies = 0.9 - 0.2 * points[:, 0], np.where(has_collapsed, 0.3, 0.9)
    strengths = analyze(create_trials("xy", points, aurocs, accuracies))
    values = points[has_collapsed, 0]
    expected = f"at {values.min():.3g} … {values.max():.3g} ({len(values)} trials)"
    assert describe_collapse(strengths["x"]) == expected
    assert describe_collapse(strengths["y"]) == f"in {len(values)} trials, not attributable to it"
    assert strengths["x"].importance.share > 0.8 > 0.2 > strengths["y"].importance.share


def test_pure_noise_has_no_importances():
    generator = np.random.default_rng(8)
    trials = create_trials("xy", generator.uniform(size=(30, 2)), generator.normal(0.8, 0.02, 30))
    assert [strength.importance for strength in analyze(trials).values()] == [None, None]


def create_confounded_trials(collapsed_count):
    """The collapsed trials have the lowest `lambda2`, and by chance the highest weight decay."""
    points = np.random.default_rng(9).uniform(0.2, 0.8, size=(25, 2))
    points[:collapsed_count] = np.linspace([0.01, 0.9], [0.05, 0.99], collapsed_count)
    accuracies = np.where(np.arange(25) < collapsed_count, 0.2, 0.9)
    aurocs = np.linspace(0.8, 0.81, 25)
    return create_trials(["lambda2", "weight_decay"], points, aurocs, accuracies)


@pytest.mark.parametrize(
    ("collapsed_count", "expected"),
    [(2, "in 2 trials, not attributable to it"), (4, "in 4 trials, confounded with λ2")],
)
def test_confounded_collapses_have_no_cause(collapsed_count, expected):
    strength = analyze(create_confounded_trials(collapsed_count))["weight_decay"]
    assert describe_collapse(strength) == expected


def test_correlated_parameters_are_reported_as_confounded():
    points = np.linspace(0, 1, 30)[:, None] + np.random.default_rng(0).uniform(0, 0.1, (30, 2))
    strength = analyze(create_trials("xy", points, 0.7 + 0.2 * points[:, 1]))["x"]
    assert "it is confounded with y." in describe_finding(strength)


def test_a_sweep_overrules_the_trials_within_its_span_only():
    points = np.linspace(0, 1, 30)[:, None]
    accuracies = np.where(points[:, 0] > 0.8, 0.2, 0.9)
    trials = create_trials("x", points, TRUE_CURVES[Shape.FALL](points[:, 0]), accuracies)
    assert "AUROC falls" in describe_finding(analyze(trials)["x"])

    def get_metrics(value):
        return 0.9, TRUE_CURVES[Shape.PEAK](value)

    sweep = create_sweep(trials, "x", [0, 0.3, 0.6, 1], get_metrics)
    strength = analyze(trials + sweep)["x"]
    assert describe_collapse(strength) == "not in the sweep (0 … 1)"
    finding = describe_finding(strength)
    assert finding.startswith("Over 0 … 1 (12 sweep runs), AUROC has a peak at 0.6:")
    assert "trials" not in finding

    strength = analyze(trials + create_sweep(trials, "x", [0, 0.5], get_metrics))["x"]
    expected = "not in the sweep (0 … 0.5); in the search at 0.828 … 1 (6 trials)"
    assert describe_collapse(strength) == expected


def test_a_sweep_with_one_seed_shows_a_collapse_but_no_shape():
    trials = create_confounded_trials(2)
    metrics = {0: (0.2, 0.6), 0.5: (0.9, 0.9), 1: (0.9, 0.8)}
    sweep = create_sweep(trials, "lambda2", metrics, metrics.get, seed_count=1)
    strength = analyze(trials + sweep)["lambda2"]
    assert describe_collapse(strength) == "in the sweep at 0 (1 of 1 runs)"
    assert "highest AUROC is at 0.5. It has too few seeds" in describe_finding(strength)


def get_edge_notes(study):
    return [note for note in create_notes(StudyResults(study)) if " edge " in note]


@pytest.mark.parametrize(
    ("space", "searched_space", "advice"),
    [
        (UNIT_RANGE, UNIT_RANGE, "Widen its range, 0 … 1, if values beyond make sense."),
        (Range(low=0, high=4), UNIT_RANGE, "Its range is 0 … 4: raise search.trials"),
        # A store of format 1 does not record the range that was searched.
        (Range(low=0, high=4), Range(low=0, high=4), "Its range is 0 … 4: raise search.trials"),
    ],
)
def test_the_edge_note_remains_until_values_beyond_are_tried(space, searched_space, advice):
    points = np.linspace(0, 1, 10)[:, None]
    trials = create_trials("x", points, TRUE_CURVES[Shape.RISE](points[:, 0]))
    (note,) = get_edge_notes(create_search(trials, {"x": space}, {"x": searched_space}))
    assert note.startswith(
        "ContReg's winner has x = 1, at the upper edge of the values tried (0 … 1)"
    )
    assert advice in note


def test_a_baseline_with_one_trial_has_no_edge_note():
    study = create_search([], {"x": UNIT_RANGE})
    assert study.progress.winners["cross_entropy"].values["weight_decay"] == UNIT_RANGE.high
    assert get_edge_notes(study) == []
