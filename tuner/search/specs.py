"""Each objective's `SearchSpec`, from the study file and from what earlier commands stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tuner.config import plugins
from tuner.config.ranges import Space
from tuner.config.search import GRID_SAMPLER
from tuner.config.spaces import is_setup_key
from tuner.config.study import Study
from tuner.core.run import BASELINE
from tuner.core.search_spec import SearchSpec
from tuner.core.trial import Trial
from tuner.data.arrays import TestData, TrainingData
from tuner.data.splits import check_shape
from tuner.evaluation.inference import MC_DROPOUT_PASSES
from tuner.search import compatibility
from tuner.search.schedulers import create_schedule

CHANCE_STANDARD_ERRORS = 2


def create_specs(
    study: Study,
    data: TrainingData,
    test_data: TestData,
    stored_specs: Sequence[SearchSpec],
    trials: Mapping[str, Sequence[Trial]],
    on_message: Callable[[str], None],
) -> dict[str, SearchSpec]:
    """Return them by objective, the baseline first. Raises if `study` cannot extend `trials`."""
    stored = {spec.objective: spec for spec in stored_specs if trials.get(spec.objective)}
    revisions = {spec.objective: spec.revision for spec in stored_specs}
    # An objective that was removed from the study keeps its results, and gets no more work.
    specs = {
        name: replace(spec, trial_count=sum(trial.state.is_final for trial in trials[name]))
        for name, spec in stored.items()
    }
    for name in study.objectives:
        space = study.get_space(name)
        if name in stored:
            space = _merge_space(space, stored[name].space, study.get_configured_space(name))
        _check_model_choices(study, name, space, data)
        trial_count = _count_trials(study, name, space, on_message)
        # Existing trials are finished, even if fewer are requested now.
        trial_count = max(trial_count, len(trials.get(name, ())))
        spec = _create_spec(study, data, test_data, name, trial_count)
        if name in stored:
            spec = replace(spec, space=space)
            if any(trial.epoch_count for trial in trials[name]):
                compatibility.check_spec(stored[name], spec)
            for message in compatibility.check_space(name, stored[name].space, spec.space):
                on_message(message)
            spec = replace(spec, searched_space=stored[name].searched_space)
            spec = _keep_first_rung(spec, trials[name])
        specs[name] = replace(spec, revision=revisions.get(name, 1))
    if study.search.min_accuracy is None and BASELINE not in study.objectives:
        baseline = specs.get(BASELINE) or _create_spec(study, data, test_data, BASELINE, 1)
        specs[BASELINE] = replace(baseline, trial_count=max(1, baseline.trial_count))
    # One with no trial left is dropped, unless its revision number must not be used again.
    for spec in stored_specs:
        if spec.revision > 1:
            specs.setdefault(spec.objective, replace(spec, trial_count=0))
    names = sorted(specs, key=lambda name: name != BASELINE)
    return {name: replace(specs[name], min_accuracy=study.search.min_accuracy) for name in names}


def compute_chance_accuracy(labels: np.ndarray) -> float:
    """The upper confidence limit of a random classifier's balanced accuracy on `labels`."""
    _, class_sizes = np.unique(labels, return_counts=True)
    chance = 1 / len(class_sizes)
    standard_error = chance * np.sqrt(np.sum(chance * (1 - chance) / class_sizes))
    # With very few images the limit would exceed any accuracy.
    return float(min(chance + CHANCE_STANDARD_ERRORS * standard_error, (1 + chance) / 2))


def _count_trials(
    study: Study, objective: str, space: Space, on_message: Callable[[str], None]
) -> int:
    trial_count = study.count_trials(objective, space)
    is_reduced = trial_count < study.search.get_requested_trial_count(objective)
    if is_reduced and trial_count == 1:
        on_message(f"{objective} has nothing to search, so it gets one trial.")
    elif is_reduced or study.search.sampler == GRID_SAMPLER:
        on_message(f"{objective} has a grid of {trial_count} points, and gets one trial for each.")
    return trial_count


def _check_model_choices(study: Study, objective: str, space: Space, data: TrainingData) -> None:
    if "model.name" not in space:
        return
    for name in space["model.name"].boundary_values:
        check_shape(study.create_recipe(objective, {"model.name": name}), data.spec.source.shape)


def _merge_space(current: Space, stored: Space, explicit: Space) -> Space:
    """A search continues with the method that it began with, even if default ranges changed."""
    merged = {}
    omitted_keys = [key for key in stored if is_setup_key(key) and key not in current]
    for name, bounds in current.items():
        if name in explicit:
            merged[name] = bounds
        elif name in stored:
            is_widening = compatibility.can_replace_range(stored[name], bounds)
            merged[name] = bounds if is_widening else stored[name]
    return merged | {key: stored[key] for key in omitted_keys}


def _keep_first_rung(spec: SearchSpec, trials: Sequence[Trial]) -> SearchSpec:
    """Stored trials fix the first rung, where samplers and reports compare them with new ones."""
    forecast_epochs = [
        epoch.number
        for trial in trials
        if trial.recipe.training.own_stage.epochs == spec.epoch_count
        for epoch in trial.history
        if epoch.forecast
    ]
    if not (spec.rungs and forecast_epochs):
        return spec
    first_rung = min(forecast_epochs)
    spec = replace(spec, rungs=(first_rung, *(rung for rung in spec.rungs if rung > first_rung)))
    return replace(spec, epoch_budget=spec.schedule.compute_epoch_budget(spec.trial_count))


def _estimate_evaluation_epochs(
    study: Study, data: TrainingData, test_data: TestData, objective: str
) -> float:
    """By counting forward passes. A training step costs three for each image."""
    pool_count = 2 if plugins.get_objective(objective).uses_outliers else 1
    step_count = study.training.count_steps(len(data.inputs))
    training_count = pool_count * step_count * min(study.training.batch_size, len(data.inputs))
    validation_count = sum(map(len, [data.validation_inputs, *data.validation_ood.values()]))
    test_count = sum(map(len, [test_data.inputs, *test_data.ood.values()]))
    pass_count = 1 + MC_DROPOUT_PASSES if study.model.dropout else 1
    return pass_count * test_count / (3 * training_count + validation_count)


def _create_spec(
    study: Study, data: TrainingData, test_data: TestData, objective: str, trial_count: int
) -> SearchSpec:
    schedule = create_schedule(study, objective, len(data.inputs))
    return SearchSpec(
        objective=objective,
        title=plugins.get_title(objective),
        trial_count=trial_count,
        epoch_count=schedule.epoch_count,
        epoch_budget=schedule.compute_epoch_budget(trial_count),
        space=study.get_space(objective),
        score=study.get_score(objective),
        min_accuracy=study.search.min_accuracy,
        dependency_fingerprint=compatibility.compute_dependency_fingerprint(objective, data),
        searched_space=study.get_space(objective),
        chance_accuracy=compute_chance_accuracy(data.validation_labels),
        rungs=schedule.rungs,
        evaluation_epochs=_estimate_evaluation_epochs(study, data, test_data, objective),
        metric=study.search.metric,
        finalist_count=schedule.finalist_count,
        repeat_seed_count=study.search.repeats.seeds if study.search.repeats else 0,
    )
