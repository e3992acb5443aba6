"""Each searched parameter's share of the variance of the validation utility."""

import optuna

from tuner.config.ranges import Space, to_optuna_distributions
from tuner.reports.analysis.evidence import RunMetrics, subsample

MAX_TRIAL_COUNT = 300


def compute_importances(metrics: RunMetrics, space: Space) -> dict[str, float]:
    """Apply fANOVA. The shares sum to 1 even for pure noise, so the caller checks that."""
    distributions = to_optuna_distributions(space)
    if len(distributions) < 2:
        return {}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize")
    for run in subsample(list(metrics), MAX_TRIAL_COUNT):
        _, utility = metrics[run]
        params = {name: run.values[name] for name in distributions}
        study.add_trial(
            optuna.trial.create_trial(params=params, distributions=distributions, value=utility)
        )
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=16, max_depth=8, seed=0)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)
