"""A study: one setup, and a search space for each objective."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from tuner.config import plugins
from tuner.config.catalog import DETECTORS, SCORES
from tuner.config.key_locations import describe_locations, find_key_locations
from tuner.config.metrics import DEFAULT_METRIC
from tuner.config.objective_names import has_valid_label, strip_label
from tuner.config.ranges import Space, count_grid_points, parse_domain
from tuner.config.recipe import Recipe, Setup
from tuner.config.search import DEFAULT_KEY, GRID_SAMPLER, Search
from tuner.config.spaces import (
    TRAINING_PARAMETER_KEYS,
    SpaceField,
    check_space,
    create_unknown_parameter_error,
    get_default_domain,
    get_parameters,
    get_setup_value,
    is_setup_key,
    list_setup_keys,
    resolve_domain,
)
from tuner.config.values import Value, format_value, parse_value
from tuner.errors import BadInput, format_choices, truncate_text

MAX_GRID_POINT_COUNT = 100_000


def check_objective(objective: str, setup: Setup, key: str) -> None:
    valid_names = plugins.list_objective_names(setup)
    if strip_label(objective) not in valid_names:
        locations = find_key_locations(type(setup), objective)
        hint = format_choices(strip_label(objective), valid_names)
        if locations:
            hint = describe_locations(locations)
        raise BadInput(f"{key}: unknown objective '{truncate_text(objective)}'. {hint}")
    if not has_valid_label(objective):
        raise BadInput(
            f"{key}: invalid label in '{truncate_text(objective)}'. After @, write up to 40 "
            "lowercase letters, digits, _ and -."
        )
    objective_class = plugins.get_objective(objective)
    if objective_class.uses_outliers and not setup.data.outliers:
        raise BadInput(f"data.outliers: missing, and {objective} trains on outliers. Name a set.")
    if objective_class.uses_label_embeddings and not setup.data.label_embeddings:
        raise BadInput(
            f"data.label_embeddings: missing, and {objective} needs some. Name files, or Hugging "
            "Face models such as sentence-transformers/all-MiniLM-L6-v2."
        )
    if setup.training.warm_start and not objective_class.batch_norm:
        raise BadInput(
            f"training.warm_start: {objective} has no BatchNorm, but the warm start network has. "
            "Search it in a study without a warm start."
        )


def check_score(objective: str, score: str, key: str) -> None:
    valid_scores = [*SCORES, *DETECTORS, *plugins.get_objective(objective).own_scores]
    if score not in valid_scores:
        choices = format_choices(score, valid_scores)
        raise BadInput(f"{key}: {objective} has no score '{truncate_text(score)}'. {choices}")


def check_recipe(recipe: Recipe) -> None:
    plugins.load_plugins(recipe)
    check_objective(recipe.objective, recipe, "objective")
    check_score(recipe.objective, recipe.score, "score")
    setup_keys = list_setup_keys(recipe)
    for name in recipe.parameters:
        if name in TRAINING_PARAMETER_KEYS or name in setup_keys:
            key = TRAINING_PARAMETER_KEYS.get(name, name)
            raise BadInput(f"parameters.{name}: not allowed here. Set {key}.")
    for key, value in (recipe.study_values or {}).items():
        if key not in setup_keys:
            hint = format_choices(key, setup_keys)
            raise BadInput(f"study_values: unknown key '{truncate_text(key)}'. {hint}")
        if value is not None or key != "training.outlier_batch_size":
            domain = parse_domain(str(value))
            check_space(recipe.objective, {key: domain}, recipe, "study_values")
    space = {name: parse_domain(value) for name, value in recipe.values.items()}
    check_space(recipe.objective, space, recipe, "parameters")
    for name, parameter in get_parameters(recipe.objective, recipe).items():
        if name not in space and parameter.fallback is None:
            raise BadInput(
                f"parameters.{name}: missing. Add it; its published value is "
                f"{format_value(parameter.published, 6)}."
            )


class Study(Setup):
    search: Search = Search()
    objectives: Annotated[dict[str, SpaceField], Field(min_length=1, fail_fast=True)]

    @field_validator("objectives", mode="before")
    @classmethod
    def _expand_objective_list(cls, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(name, str) for name in value):
            return {name: {} for name in value}
        return value

    def validate_objectives(self) -> None:
        """The study's plugins must be loaded first."""
        for objective, space in self.objectives.items():
            check_objective(objective, self, "objectives")
            check_space(objective, space, self, f"objectives.{objective}")
            check_space(objective, self._get_shared_space(objective), self, "search.space")
            check_score(objective, self.get_score(objective), "search.score")
            self.count_trials(objective)
        self._check_shared_names()
        self._check_objective_keys(self.search.score, "search.score", [])
        self._check_objective_keys(self.search.trials, "search.trials", [DEFAULT_KEY])

    def remove_plugins(self) -> Self:
        """Return a copy without `code` and its objectives. It may have no objectives left."""
        plugin_names = set(self.plugin_names)

        def remove_entries(setting: Any) -> Any:
            if not isinstance(setting, dict):
                return setting
            names = [name for name in setting if strip_label(name) not in plugin_names]
            return {name: setting[name] for name in names}

        objectives = remove_entries(self.objectives)
        changes = {key: remove_entries(getattr(self.search, key)) for key in ("score", "trials")}
        if objectives != self.objectives:
            changes["space"] = None  # It may name parameters that only a plugin has.
        search = self.search.model_copy(update=changes)
        return self.model_copy(update={"code": None, "objectives": objectives, "search": search})

    @property
    def objective_names(self) -> list[str]:
        return list(self.objectives)

    def get_score(self, objective: str) -> str:
        score = self.search.score
        default_score = plugins.get_objective(objective).score
        if isinstance(score, dict):
            return score.get(objective, default_score)
        # An automatically added baseline may lack the study's score.
        if score and (score in (*SCORES, *DETECTORS) or objective in self.objectives):
            return score
        return default_score

    def get_configured_space(self, objective: str) -> Space:
        """The domains that the file gives, in `search.space` or under the objective."""
        return self._get_shared_space(objective) | self.objectives.get(objective, {})

    def get_space(self, objective: str) -> Space:
        """In a grid, a numeric parameter that the file omits is fixed at its published value."""
        space = {}
        for name, parameter in get_parameters(objective, self).items():
            space[name] = get_default_domain(parameter)
            if self.search.sampler == GRID_SAMPLER and not parameter.choices:
                space[name] = parse_domain(space[name].clip(parameter.published))
        space |= self.get_configured_space(objective)
        return {name: resolve_domain(objective, name, space[name], self) for name in space}

    def count_trials(self, objective: str, space: Space | None = None) -> int:
        """No point of a finite space is tried twice. `space` defaults to the objective's."""
        space = space or self.get_space(objective)
        point_count = count_grid_points(space)
        if self.search.sampler != GRID_SAMPLER:
            requested_count = self.search.get_requested_trial_count(objective)
            return min(requested_count, point_count or requested_count)
        if point_count is None:
            name = next(name for name, domain in space.items() if not domain.value_count)
            raise BadInput(
                f"objectives.{objective}.{name}: {space[name]} is continuous, and search.sampler "
                "is grid. Give it a step, or a list of values."
            )
        if point_count > MAX_GRID_POINT_COUNT:
            raise BadInput(
                f"objectives.{objective}: its grid has more than {MAX_GRID_POINT_COUNT:,} points. "
                "Give fewer values, or choose another search.sampler."
            )
        return point_count

    def get_unclipped_values(self, objective: str, space: Space) -> dict[str, Value]:
        """Each parameter's published value, and the study's own value of each key in `space`."""
        parameters = get_parameters(objective, self)
        values = {name: parse_value(each.published) for name, each in parameters.items()}
        return values | {key: get_setup_value(self, key) for key in space if is_setup_key(key)}

    def get_published_values(self, objective: str) -> dict[str, Value]:
        """Return the published values, each clipped to its domain."""
        space = self.get_space(objective)
        values = self.get_unclipped_values(objective, space)
        return {name: domain.clip(values[name]) for name, domain in space.items()}

    def get_warnings(self) -> list[str]:
        warnings = []
        for objective in self.objectives:
            space = self.get_configured_space(objective)
            for name, parameter in get_parameters(objective, self).items():
                if not parameter.if_positive or name not in space:
                    continue
                if any(float(value) > 0 for value in space[name].boundary_values):
                    key = f"objectives.{objective}.{name}"
                    warnings.append(f"{key} is {space[name]}: {parameter.if_positive}.")
        return warnings

    def create_recipe(self, objective: str, values: Mapping[str, Value]) -> Recipe:
        setup_fields = {name: getattr(self, name) for name in Setup.model_fields}
        code_names = strip_label(objective), self.model.factory_name
        setup_fields["code"] = [path for path in self.code or () if Path(path).stem in code_names]
        recipe = Recipe(
            **setup_fields,
            objective=objective,
            parameters={},
            score=self.get_score(objective),
            metric=None if self.search.metric == DEFAULT_METRIC else self.search.metric,
            seed=self.search.seed,
        )
        return recipe.replace_values(values)

    def create_published_recipe(self, objective: str) -> Recipe:
        return self.create_recipe(objective, self.get_published_values(objective))

    def _get_shared_space(self, objective: str) -> Space:
        names = {*get_parameters(objective, self), *list_setup_keys(self)}
        return {name: each for name, each in (self.search.space or {}).items() if name in names}

    def _check_shared_names(self) -> None:
        names = [name for objective in self.objectives for name in get_parameters(objective, self)]
        for name in self.search.space or ():
            if name not in names and name not in list_setup_keys(self):
                unique_names = list(dict.fromkeys(names))
                raise create_unknown_parameter_error(name, unique_names, self, "search.space")

    def _check_objective_keys(self, setting: object, key: str, other_names: list[str]) -> None:
        if not isinstance(setting, dict):
            return
        valid_names = [*self.objectives, *other_names]
        for name in setting:
            if name not in valid_names:
                choices = format_choices(name, valid_names)
                raise BadInput(f"{key}: no objective '{truncate_text(name)}'. {choices}")
