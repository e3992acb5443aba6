"""Replay search strategies on the learning curves in `benchmarks/curves`, over many seeds.

The product's own scheduler and samplers run, and a trial's metrics come from the nearest recorded
setting. Work is in trainings of the recipe, without the baseline. Regret is in points of test
AUROC, plus any points of validation accuracy by which the winner misses the floor.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
from scipy.stats import sem, spearmanr

from benchmarks.record_curves import EPOCH_COUNT, PREFIX_EPOCH_COUNTS, SETTING_COUNTS
from tuner.config.ranges import get_searched_ranges
from tuner.config.study import Study
from tuner.core.epoch import EpochMetrics
from tuner.core.halving import HalvingSchedule
from tuner.core.run import BASELINE, PUBLISHED_TAG
from tuner.core.search_spec import SearchSpec
from tuner.core.selection import FLOOR_FRACTION, select_winner
from tuner.core.state import TrialState
from tuner.core.trial import Trial
from tuner.search.paused_trials import PausedTrials
from tuner.search.samplers.optuna_sampler import SAMPLER_FACTORIES
from tuner.search.samplers.policy import SAMPLER_TAG, select_sampler
from tuner.search.schedulers import MIN_RUNG_STEP_COUNT, select_rungs
from tuner.search.schedulers.base import Decision

CURVES_DIRECTORY = Path(__file__).with_name("curves")
TRIAL_COUNT = 25
ALL_RUNGS = select_rungs(EPOCH_COUNT, min_epoch=0)
# Each strategy's stage in the tables, and its rungs. None means those that the product selects.
STRATEGIES = {
    "default": ("scratch", None),
    "five rungs": ("scratch", ALL_RUNGS),
    "first rung at 1/16": ("scratch", (8, 16, 32)),
    "last rung at 1/8": ("scratch", (2, 4, 8, 16)),
    "last rung at 1/2": ("scratch", (*ALL_RUNGS, 64)),
    "prefix of 1/4, five rungs": ("prefix_quarter", select_rungs(96, min_epoch=0)),
}


@dataclass
class Curves:
    """One objective's settings in one stage. `metrics` has accuracy and AUROC, by setting."""

    objective: str
    settings: list[dict[str, float]]
    metrics: dict[tuple[str, int], np.ndarray]
    epoch_count: int
    baseline_accuracy: float
    default_rungs: tuple[int, ...]
    # By epoch.
    baseline_forecasts: pd.Series

    @classmethod
    def from_table(cls, table: pd.DataFrame, objective: str, stage: str) -> "Curves":
        """A run that diverged has no later rows, and counts as zero there."""
        rows = table[table.objective == objective]
        settings = rows.groupby("setting")["values"].first()
        metrics = {
            key: group.set_index("setting")[["accuracy", "auroc"]]
            .reindex(settings.index, fill_value=0)
            .to_numpy()
            for key, group in rows[rows.stage == stage].groupby(["split", "epoch"])
        }
        baseline_rows = table[(table.objective == BASELINE) & (table.stage == stage)]
        baseline = baseline_rows[baseline_rows.split == "validation"]
        epoch_count = max(epoch for _, epoch in metrics)
        values = list(map(json.loads, settings))
        steps_per_epoch = baseline.step.item() / baseline.epoch.item()
        rungs = select_rungs(epoch_count, MIN_RUNG_STEP_COUNT / steps_per_epoch)
        forecasts = baseline_rows[baseline_rows.split == "forecast"].set_index("epoch").accuracy
        accuracy = baseline.accuracy.item()
        return cls(objective, values, metrics, epoch_count, accuracy, rungs, forecasts)

    def get_final(self, split: str) -> np.ndarray:
        return self.metrics[split, self.epoch_count]

    def select_best(self, settings: list[int]) -> int:
        """The product's rule for a winner, had these settings all been trained in full."""
        trials = [create_trial(self.objective, setting, {}, None) for setting in settings]
        for trial in trials:
            trial.state = TrialState.COMPLETED
            trial.accuracy, trial.auroc = self.get_final("validation")[trial.number]
        winner = select_winner(trials, self.baseline_accuracy, None).winner
        return (winner or max(trials, key=lambda trial: trial.accuracy)).number

    def compute_regret(self, setting: int, best: int) -> float:
        accuracies, aurocs = self.get_final("validation")[:, 0], self.get_final("test")[:, 1]
        floor = min(FLOOR_FRACTION * self.baseline_accuracy, accuracies[best])
        return 100 * (aurocs[best] - aurocs[setting] + max(0, floor - accuracies[setting]))


def create_trial(objective: str, number: int, values: dict[str, float], recipe) -> Trial:
    names = dict.fromkeys(["study", "name", "role", "key"], "")
    return Trial(
        **names, objective=objective, number=number, values=values, recipe=recipe, start_time=0
    )


class SearchReplay:
    """One search on one worker. Without `sampler_name`, recorded settings are drawn uniformly."""

    def __init__(self, curves: Curves, rungs: tuple[int, ...], sampler_name: str | None) -> None:
        self._curves, self._sampler_name, objective = curves, sampler_name, curves.objective
        data = {"in_distribution": "cifar10", "outliers": "cifar100"}
        training = {"epochs": curves.epoch_count}
        study = Study(name="replay", data=data, training=training, objectives=[objective])
        self._recipe = study.create_recipe(objective, curves.settings[0])
        budget = HalvingSchedule(curves.epoch_count, rungs).compute_epoch_budget(TRIAL_COUNT)
        self._spec = SearchSpec(
            *(objective, objective, TRIAL_COUNT, curves.epoch_count, budget),
            space=study.get_space(objective),
            score="entropy",
            min_accuracy=None,
            rungs=rungs,
        )
        self._baseline = create_trial(BASELINE, 0, {}, None)
        self._baseline.state = TrialState.COMPLETED
        self._baseline.accuracy = curves.baseline_accuracy
        self._baseline.first_rung_metrics = curves.baseline_forecasts[rungs[0]], 0
        self._points = np.array([self._to_point(values) for values in curves.settings])

    def run_search(self, seed: int) -> tuple[list[int], list[int], int]:
        """Return the settings that were tried, those that completed, and the epochs trained."""
        rng, objective = np.random.default_rng(seed), self._spec.objective
        settings: dict[Trial, int] = {}
        trials: list[Trial] = []
        specs = {objective: self._spec, BASELINE: replace(self._spec, trial_count=1)}
        paused = PausedTrials(specs, {objective: trials, BASELINE: [self._baseline]})
        while True:
            while stopped := paused.take_trial(Decision.STOP):
                stopped.set_state(TrialState.PRUNED)
            trial = paused.take_trial(Decision.CONTINUE) or paused.take_trial(Decision.DEFER)
            if not trial and len(trials) == TRIAL_COUNT:
                break
            if not trial:
                trial = self._sample_trial(trials, rng)
                distances = np.linalg.norm(self._points - self._to_point(trial.values), axis=1)
                settings[trial] = int(distances.argmin())
                trials.append(trial)
            self._train_to_next_rung(trial, settings[trial])
            if trial.state.is_active:
                paused.trials.append(trial)
        completed = [settings[each] for each in trials if each.state is TrialState.COMPLETED]
        return list(settings.values()), completed, sum(each.epoch_count for each in trials)

    def _sample_trial(self, trials: list[Trial], rng: np.random.Generator) -> Trial:
        spec, settings = self._spec, self._curves.settings
        if not trials:
            values, tags = settings[0], {PUBLISHED_TAG: "true"}
        elif self._sampler_name:
            sampler = select_sampler(self._sampler_name, spec, trials, [self._baseline])
            seed = int(rng.integers(2**32))
            floor = FLOOR_FRACTION * self._baseline.accuracy
            values = sampler.suggest_values(spec.space, trials, floor, seed)
            tags = {SAMPLER_TAG: sampler.name}
        else:
            values, tags = settings[rng.integers(1, len(settings))], {}
        trial = create_trial(spec.objective, len(trials), values, self._recipe)
        trial.tags = tags
        return trial

    def _train_to_next_rung(self, trial: Trial, setting: int) -> None:
        curves = self._curves
        stops = [*self._spec.rungs, curves.epoch_count]
        end = next(epoch for epoch in stops if epoch > trial.epoch_count)
        for number in range(trial.epoch_count + 1, end):
            trial.add_epoch(EpochMetrics(number, 0, 0, 0, 0, 0))
        if end < curves.epoch_count:
            forecast = curves.metrics["forecast", end][setting].tolist()
            trial.add_epoch(EpochMetrics(end, 0, 0, 0, 0, 0, forecast))
            return
        trial.add_epoch(EpochMetrics(end, 0, *curves.get_final("validation")[setting], 0, 0))
        trial.state = TrialState.RUNNING
        trial.set_state(TrialState.COMPLETED, best_epoch=trial.history[-1])

    def _to_point(self, values: dict[str, float]) -> list[float]:
        """Weight decay's default range is too narrow to matter, so it is left out."""
        ranges = get_searched_ranges(self._spec.space)
        return [ranges[name].to_unit(values[name]) for name in ranges if name != "weight_decay"]


def describe_stages(table: pd.DataFrame, objective: str) -> dict[str, float]:
    """Spearman correlations with the final AUROC from scratch, and each recipe's best setting."""
    scratch = Curves.from_table(table, objective, "scratch")
    final_aurocs = scratch.get_final("validation")[:, 1]
    row = {}
    for epoch in 2, 8, 16:
        forecasts = scratch.metrics["forecast", epoch][:, 1]
        row[f"scratch 1/{EPOCH_COUNT // epoch}"] = spearmanr(forecasts, final_aurocs).statistic
    for stage in table.stage.unique():
        curves = Curves.from_table(table, objective, stage)
        if stage == "scratch" or stage in PREFIX_EPOCH_COUNTS:
            best = curves.select_best(list(range(len(curves.settings))))
            row[f"{stage} accuracy"], row[f"{stage} AUROC"] = 100 * curves.get_final("test")[best]
        else:
            row[stage] = spearmanr(curves.get_final("validation")[:, 1], final_aurocs).statistic
    return row


def replay_strategies(table: pd.DataFrame, objective: str, seed_count: int) -> dict[str, float]:
    """Regret is against training the same trials in full, on the same recipe."""
    row = {}
    for name, (stage, rungs) in STRATEGIES.items():
        curves = Curves.from_table(table, objective, stage)
        replay, results = SearchReplay(curves, rungs or curves.default_rungs, None), []
        for tried, completed, epoch_count in map(replay.run_search, range(seed_count)):
            regret = curves.compute_regret(curves.select_best(completed), curves.select_best(tried))
            results.append((epoch_count / curves.epoch_count, regret))
        row[f"{name}: work"], row[f"{name}: regret"] = np.mean(results, 0)
    return row


def replay_samplers(
    table: pd.DataFrame, objective: str, seed_count: int, names: list[str]
) -> dict[str, float]:
    """Regret is against the best recorded setting."""
    curves = Curves.from_table(table, objective, "scratch")
    best = curves.select_best(list(range(len(curves.settings))))
    row = {}
    for name in names:
        replay = SearchReplay(curves, curves.default_rungs, name)
        searches = map(replay.run_search, range(seed_count))
        winners = [curves.select_best(completed) for _, completed, _ in searches]
        regrets = [curves.compute_regret(winner, best) for winner in winners]
        row[name], row[f"{name}: standard error"] = np.mean(regrets), sem(regrets)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, help="by default, all recorded ones")
    parser.add_argument("--objectives", nargs="+", default=list(SETTING_COUNTS))
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument(
        "--samplers", nargs="+", choices=SAMPLER_FACTORIES, help="compare these, not the rungs"
    )
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    reports = defaultdict(dict)
    for path in options.tables or sorted(CURVES_DIRECTORY.glob("*.csv.gz")):
        table = pd.read_csv(path)
        recorded_objectives = set(table.objective) - {BASELINE}
        for objective in sorted(recorded_objectives & set(options.objectives)):
            key = path.name.removesuffix(".csv.gz"), objective
            if options.samplers:
                reports["Samplers"][key] = replay_samplers(
                    table, objective, options.seeds, options.samplers
                )
            else:
                reports["Stages"][key] = describe_stages(table, objective)
                reports["Strategies"][key] = replay_strategies(table, objective, options.seeds)
    for title, rows in reports.items():
        frame = pd.DataFrame(rows)
        frame["mean", ""] = frame.mean(axis=1)
        print(f"{title}\n{frame.round(2).to_string()}\n")


if __name__ == "__main__":
    main()
