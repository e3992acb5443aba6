"""Runs as a DataFrame."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from tuner.config.metrics import DEFAULT_METRIC, METRICS
from tuner.core.progress import Progress
from tuner.core.repeats import SeedMean
from tuner.core.run import Run
from tuner.core.selection import Selection
from tuner.core.state import TrialState


def create_progress_dataframe(progresses: Sequence[Progress]) -> pd.DataFrame:
    runs = [run for progress in progresses for run in progress.runs]
    return create_runs_dataframe(runs, progresses)


def create_runs_dataframe(runs: Iterable[Run], searches: Sequence[Progress]) -> pd.DataFrame:
    """Return one row per run: its attributes, then its parameters, then its test metrics."""
    runs = list(runs)
    selections = {
        progress.winner: progress.selection
        for search in searches
        for progress in search.objectives
        if progress.winner
    }
    attributes = pd.DataFrame([_get_attributes(run, selections.get(run)) for run in runs])
    seed_means = {
        run: mean for each in selections.values() if each for run, mean in each.seed_means.items()
    }
    attributes = attributes.join(
        pd.DataFrame([_get_seed_mean_columns(run, seed_means.get(run)) for run in runs])
    )
    parameters = pd.DataFrame([run.values for run in runs]).sort_index(axis=1)
    parameters = parameters.rename(columns={name: f"{name}_parameter" for name in attributes})
    test_metrics = pd.DataFrame([run.test_metrics for run in runs]).sort_index(axis=1)
    return attributes.join(parameters).join(test_metrics)


def _get_seed_mean_columns(run: Run, mean: SeedMean | None) -> dict[str, float]:
    if not mean:
        return {}
    return {
        f"seed_mean_val_{run.metric}": METRICS[run.metric].convert_utility(mean.utility),
        "seed_mean_val_accuracy": mean.accuracy,
    }


def _get_attributes(run: Run, selection: Selection[Run] | None) -> dict[str, Any]:
    """`selection` is the one that `run` won, if any."""
    has_metrics = run.state in (TrialState.COMPLETED, TrialState.PRUNED)
    tuned_columns = {}
    if run.metric != DEFAULT_METRIC:
        tuned_columns[f"val_{run.metric}"] = run.metric_value if has_metrics else None
        tuned_columns[f"val_{run.metric}_standard_error"] = (
            run.utility_standard_error if has_metrics else None
        )
    return {
        "name": run.name,
        "role": run.role,
        "objective": run.objective,
        "outcome": run.state.value,
        "winner": selection is not None,
        "below_floor": selection is not None and selection.is_below_baseline,
        "published": run.is_published,
        **tuned_columns,
        "val_auroc": run.auroc if has_metrics else None,
        "val_auroc_standard_error": run.auroc_standard_error if has_metrics else None,
        "val_accuracy": run.accuracy if has_metrics else None,
        "best_epoch": run.best_epoch_number,
        "epochs": run.epoch_count,
        "seconds": run.seconds,
        "seed": run.seed,
        "run_id": run.run_id,
    }
