"""The `sweep` command: one parameter varied at full budget, the others at the winner's values."""

from collections.abc import Sequence

import numpy as np

from tuner.config import plugins
from tuner.config.ranges import Choices, Domain, Range, parse_domain
from tuner.config.spaces import check_space, normalize_parameter_name
from tuner.config.values import Value, format_values, parse_value
from tuner.core.progress import Progress
from tuner.core.watcher import Watcher
from tuner.data.arrays import TrainingData
from tuner.errors import BadInput, Unfinished, format_choices, prefix_errors
from tuner.execution import tune_runner
from tuner.execution.preparation import prepare_inputs
from tuner.search.compatibility import compute_dependency_fingerprint
from tuner.search.plans.fixed import RunRequest
from tuner.tracking.reader import TrackedStudy
from tuner.workflows.fixed_runs import create_seeded_recipes, run_requests

# For a study that held dropout fixed, as most do.
DROPOUT_RANGE = Range(low=0, high=0.5)


def run_sweep(
    study: TrackedStudy,
    objective: str,
    parameter: str,
    point_count: int,
    seed_count: int,
    values: Sequence[Value],
    watcher: Watcher,
) -> Progress:
    if objective not in study.specs:
        choices = format_choices(objective, study.specs)
        raise BadInput(f"'{study.name}' has no '{objective}'. {choices}")
    space, parameter = study.specs[objective].space, normalize_parameter_name(parameter)
    if parameter not in space:
        choices = format_choices(parameter, space)
        raise BadInput(f"{objective} has no parameter '{parameter}'. {choices}")
    winner = study.progress.winners.get(objective)
    if not winner:
        raise Unfinished(f"{objective} has no winner to sweep around. See 'ood-tuner status'.")
    recipe = study.load_recipe(winner)
    with prefix_errors(winner.name):
        plugins.load_plugins(recipe)
    try:
        values = [parse_value(value) for value in values]
    except ValueError as error:
        raise BadInput(f"--value: {error}") from None
    for value in values:
        check_space(objective, {parameter: parse_domain(value)}, recipe, objective)
    values = values or _create_grid(parameter, space[parameter], point_count)

    with tune_runner.prestart_workers(recipe.resources):
        with prefix_errors(winner.name):
            data, _ = prepare_inputs(
                recipe, stored_fingerprint=study.parent_runs[objective].tags["data"]
            )
            check_inputs_unchanged(study, objective, data)
        tags = {"source_run": str(winner.run_id), "sweep": parameter}
        requests = []
        for value in values:
            varied = recipe.replace_values({parameter: value})
            for seeded in create_seeded_recipes(varied, seed_count, skip_own_seed=True):
                name = f"{objective} sweep {format_values({parameter: value})}, seed {seeded.seed}"
                requests.append(RunRequest(name, seeded, data, None, tags))
        return run_requests("sweep", requests, study.store, watcher)


def check_inputs_unchanged(study: TrackedStudy, objective: str, data: TrainingData) -> None:
    if data.fingerprint != study.parent_runs[objective].tags["data"]:
        raise BadInput(
            "data: the images have changed since the search, or the model's weights or code have. "
            "Restore them."
        )
    expected_fingerprint = study.specs[objective].dependency_fingerprint
    if compute_dependency_fingerprint(objective, data) != expected_fingerprint:
        raise BadInput("its code or label embeddings have changed since the search. Restore them.")


def _create_grid(parameter: str, bounds: Domain, point_count: int) -> list[Value]:
    if point_count < 2:
        raise BadInput("--points: a sweep needs at least 2.")
    if bounds.is_fixed:
        if parameter != "dropout":
            raise BadInput(f"{parameter} was fixed at {bounds}. Give the values with --value.")
        bounds = DROPOUT_RANGE
    if isinstance(bounds, Choices):
        return list(bounds.choices)
    create_points = np.geomspace if bounds.log else np.linspace
    grid = create_points(bounds.low, bounds.high, point_count)
    return list(dict.fromkeys(bounds.clip(float(f"{value:.6g}")) for value in grid))
