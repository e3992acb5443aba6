"""Which of a study's runs form a table row, and which rows may share a table.

A setup is a network, a training recipe, and training and test data. Each setup has its own tables.
In a setup, an objective's unlabelled row has the winner's parameters, and any other parameters
form a labelled row.
"""

import io
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuner.config.metrics import DEFAULT_METRIC
from tuner.config.recipe import Recipe
from tuner.config.values import format_values
from tuner.core.run import Run
from tuner.errors import Unfinished
from tuner.reports.analysis.best_so_far import EpochTime, load_epoch_times
from tuner.reports.analysis.choices import ChoiceComparison, compare_choices
from tuner.reports.analysis.comparison import Comparison
from tuner.reports.analysis.groups import select_default_group
from tuner.reports.analysis.method import Method
from tuner.reports.analysis.settings import StudyFile, load_study_file
from tuner.reports.analysis.strength import ParameterStrength, analyze_strengths
from tuner.tracking.reader import TrackedStudy

ScoreArrays = Mapping[str, np.ndarray]


class Setup(NamedTuple):
    training_digest: str
    test_data_digest: str


def get_setup(run: Run) -> Setup:
    return Setup(run.tags["setup"], run.tags["test_data"])


class StudyResults:
    def __init__(self, study: TrackedStudy) -> None:
        self.study, self.name = study, study.name
        self.objectives = {each.spec.objective: each for each in study.progress.objectives}
        self._winners = study.progress.winners
        # Final runs that are excluded from their row, because they repeat a trial of the search.
        self.excluded_runs: list[Run] = []
        # Why a run's `scores.npz` could not be read.
        self.artifact_errors: dict[Run, str] = {}
        # Why the study file or a recipe could not be read.
        self.config_error: str | None = None
        self._score_arrays: dict[Run, ScoreArrays] = {}
        self._epoch_times: dict[Run, list[EpochTime]] = {}
        self._titles = {name: each.spec.title for name, each in self.objectives.items()}
        for run in study.get_runs("final"):
            if run.test_metrics:
                self._titles.setdefault(run.objective, run.tags["title"])
        # The first is the main comparison.
        self.comparisons = [
            replace(comparison, set_groups=self._load_set_groups(comparison))
            for comparison in self._create_comparisons()
        ]

    @cached_property
    def setup(self) -> StudyFile | Recipe | None:
        """The study file, or without a search, the recipe of a run in the main comparison."""
        return self._study_file or self._load_final_recipe(self.comparisons[0])

    @cached_property
    def strengths(self) -> list[ParameterStrength]:
        return analyze_strengths(self.study)

    @cached_property
    def choice_comparisons(self) -> list[ChoiceComparison]:
        return compare_choices(self.study)

    @property
    def metric(self) -> str:
        """All objectives of a study are tuned on one metric."""
        return next((spec.metric for spec in self.study.specs.values()), DEFAULT_METRIC)

    @property
    def warm_start_seconds(self) -> float:
        """The training time of the search's shared network, which counts for every objective."""
        keys = {trial.tags.get("warm_start") for trial in self.study.get_runs("trial")}
        runs = self.study.progress.warm_start_runs
        return sum(run.seconds for run in runs if run.tags["key"] in keys)

    def repeats_trial(self, run: Run) -> bool:
        """Whether a final run has a trial's parameters and seed, which selection has biased."""
        return any(
            (trial.objective, trial.values, trial.seed) == (run.objective, run.values, run.seed)
            and trial.tags.get("setup") in (None, run.tags["setup"])
            for trial in self.study.get_runs("trial")
        )

    def load_score_arrays(self, run: Run) -> ScoreArrays:
        """Return the arrays of the run's `scores.npz`, or none if it cannot be downloaded."""
        if run not in self._score_arrays:
            try:
                with tempfile.TemporaryDirectory() as directory:
                    path = self.study.download_artifact(run, "scores.npz", Path(directory))
                    self._score_arrays[run] = np.load(io.BytesIO(path.read_bytes()))
            except Unfinished as error:
                self._score_arrays[run] = {}
                self.artifact_errors[run] = str(error)
        return self._score_arrays[run]

    def load_epoch_times(self, run: Run) -> list[EpochTime]:
        if run not in self._epoch_times:
            self._epoch_times[run] = load_epoch_times(self.study, run)
        return self._epoch_times[run]

    def count_test_images(self, comparison: Comparison, set_name: str) -> tuple[int, int] | None:
        """Return the numbers of ID and OOD test images. Format 1 has them only in `scores.npz`."""
        for run in comparison.runs:
            metrics = run.test_metrics
            if f"test_count/{set_name}" in metrics:
                return int(metrics["test_count"]), int(metrics[f"test_count/{set_name}"])
            arrays = self.load_score_arrays(run)
            if f"ood/{set_name}/entropy" in arrays:
                return len(arrays["labels"]), len(arrays[f"ood/{set_name}/entropy"])
        return None

    @cached_property
    def _study_file(self) -> StudyFile | None:
        try:
            return load_study_file(self.study)
        except Unfinished as error:
            self.config_error = str(error)
            return None

    def _load_final_recipe(self, comparison: Comparison) -> Recipe | None:
        """Return that of the latest final run."""
        runs = [run for run in comparison.runs if run.role == "final"]
        if not runs:
            return None
        try:
            return self.study.load_recipe(max(runs, key=lambda run: run.start_time))
        except Unfinished as error:
            self.config_error = str(error)
            return None

    def _load_set_groups(self, comparison: Comparison) -> dict[str, str]:
        """A configured group overrides a default, and the study file overrides a recipe."""
        defaults, configured = {}, {}
        for setup in filter(None, [self._load_final_recipe(comparison), self._study_file]):
            for source in setup.data.test_sets:
                if source.group:
                    configured[source.label] = source.group
                elif group := select_default_group(source, setup.data.in_distribution):
                    defaults[source.label] = group
        return defaults | configured

    def _create_comparisons(self) -> list[Comparison]:
        setups = self._group_methods()
        if not setups:
            return [Comparison(self.name, self._add_missing_objectives([]))]
        main, *others = sorted(setups.values(), key=_rank_setup, reverse=True)
        comparisons = [Comparison(self.name, self._add_missing_objectives(main))]
        main_objectives = {method.objective for method in main}
        for methods in others:
            # The search's own setup is omitted once final training has superseded it.
            is_superseded = all(
                method.runs[0].role == "trial" and method.objective in main_objectives
                for method in methods
            )
            if not is_superseded:
                differences = self._describe_differences(methods[0].runs[0], main[0].runs[0])
                comparisons.append(Comparison(self.name, self._sort_methods(methods), differences))
        return comparisons

    def _group_methods(self) -> dict[Setup, list[Method]]:
        final_runs: dict[tuple[Setup, str, str], dict[int, Run]] = defaultdict(dict)
        for run in sorted(self.study.get_runs("final"), key=lambda run: run.start_time):
            if run.test_metrics:
                final_runs[get_setup(run), run.objective, run.tags["variant"]][run.seed] = run
        setups: dict[Setup, list[Method]] = defaultdict(list)
        for (setup, _, variant), runs_by_seed in final_runs.items():
            method = self._create_method(self._exclude_repeats(list(runs_by_seed.values())))
            if any(other.key == method.key for other in setups[setup]):
                # Its label embeddings differ, or its parameters do beyond the digits shown.
                variation = f"{method.variation} variant {variant[:6]}".strip()
                method = replace(method, variation=variation, is_below_floor=False)
            setups[setup].append(method)
        for winner in self._winners.values():
            if winner.test_metrics:
                method, methods = self._create_method([winner]), setups[get_setup(winner)]
                if all(other.key != method.key for other in methods):
                    methods.append(method)
        return setups

    def _exclude_repeats(self, runs: list[Run]) -> list[Run]:
        repeats = [run for run in runs if self.repeats_trial(run)]
        if len(repeats) == len(runs):
            return runs
        self.excluded_runs += repeats
        return [run for run in runs if run not in repeats]

    def _create_method(self, runs: Sequence[Run]) -> Method:
        objective = runs[0].objective
        variation = self._describe_variation(runs[0])
        progress = self.objectives.get(objective)
        selection = progress.selection if progress else None
        is_below_floor = bool(selection and selection.is_below_baseline and not variation)
        return Method(objective, self._titles[objective], runs, variation, is_below_floor)

    def _describe_variation(self, run: Run) -> str:
        """Describe how `run` differs from the winner, or without one, from other final runs."""
        winner = self._winners.get(run.objective)
        if winner:
            references = [winner]
            scores = {self.objectives[run.objective].spec.score}
        else:
            references = [
                other
                for other in self.study.get_runs("final")
                if other.objective == run.objective and other.test_metrics
            ]
            scores = {other.tags["score"] for other in references}
        changed_values = {
            name: value
            for name, value in run.values.items()
            if any(other.values.get(name) != value for other in references)
        }
        parts = [format_values(changed_values)]
        if scores != {run.tags["score"]}:
            parts.append(f"score={run.tags['score']}")
        code = run.tags.get("code", "")
        if any(other.tags.get("code", "") != code for other in references):
            parts.append(f"code={code[:6]}")
        return " ".join(filter(None, parts))

    def _add_missing_objectives(self, methods: list[Method]) -> list[Method]:
        """Give each searched objective a row, so that a table shows what has no results."""
        present = {method.objective for method in methods}
        missing = [
            Method(name, self._titles[name]) for name in self.objectives if name not in present
        ]
        return self._sort_methods([*methods, *missing])

    def _sort_methods(self, methods: list[Method]) -> list[Method]:
        order = list(self._titles)
        return sorted(methods, key=lambda each: (order.index(each.objective), bool(each.variation)))

    def _describe_differences(self, run: Run, main_run: Run) -> str:
        setup, main_setup = get_setup(run), get_setup(main_run)
        try:
            settings, main_settings = self._load_settings(run), self._load_settings(main_run)
        except Unfinished:
            return f"setup {setup.training_digest[:6]}-{setup.test_data_digest[:6]}"
        parts = [f"{key}={value}" for key, value in settings.items() if value != main_settings[key]]
        if not parts and setup.training_digest != main_setup.training_digest:
            parts.append("other training data")
        if setup.test_data_digest != main_setup.test_data_digest:
            parts.append("other test data")
        return ", ".join(parts)

    def _load_settings(self, run: Run) -> dict[str, Any]:
        """Return the recipe keys of the run's setup. `lr` and `dropout` are parameters instead."""
        recipe = self.study.load_recipe(run).restore_study_values()
        model = recipe.model.model_dump(exclude={"dropout"})
        training = recipe.training.model_dump(exclude={"lr": True, "warm_start": {"lr"}})
        settings = {f"model.{key}": value for key, value in model.items()}
        return settings | {f"training.{key}": value for key, value in training.items()}


def _rank_setup(methods: Sequence[Method]) -> tuple[int, int, int, float]:
    """Rank by objectives, then retrained winners, then retrained objectives, then recency."""
    retrained = [method for method in methods if method.runs[0].role == "final"]
    return (
        len({method.objective for method in methods}),
        sum(not method.variation for method in retrained),
        len({method.objective for method in retrained}),
        max(run.start_time for method in methods for run in method.runs),
    )
