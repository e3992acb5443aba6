"""Durations, sizes and runs as text."""

from tuner.config.metrics import METRICS
from tuner.config.values import format_values
from tuner.core.run import Run
from tuner.core.state import TrialState


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_size(byte_count: int) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:.1f} GB"
    return f"{max(1, byte_count / 1e6):.0f} MB"


def format_tuned_metric(run: Run) -> str:
    """On validation data, with its standard error if the run recorded one."""
    if run.utility_standard_error is None:
        return f"{run.metric_value:.2%}"
    return f"{100 * run.metric_value:.2f} ± {run.utility_standard_error:.2%}"


def has_balanced_accuracy(run: Run) -> bool:
    """Runs under the rules of release 0.1.0 have neither balanced accuracy nor a standard error."""
    return run.auroc_standard_error is not None


def format_run_result(run: Run) -> str:
    prefix = f"{run.name} {run.state} after {run.epoch_count} epochs"
    values = format_values(run.values)
    if run.state not in (TrialState.COMPLETED, TrialState.PRUNED):
        return f"{prefix}: {run.reason} ({values})"
    accuracy_label = "balanced accuracy" if has_balanced_accuracy(run) else "accuracy"
    metrics = f"val {METRICS[run.metric].title} {format_tuned_metric(run)}"
    metrics += f", {accuracy_label} {run.accuracy:.2%}"
    if run.best_epoch_number is not None:
        metrics += f" at epoch {run.best_epoch_number}"
    return f"{prefix}: {metrics} ({values})"
