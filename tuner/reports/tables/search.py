"""The tables of what each search found and cost, and of what was retrained."""

from collections.abc import Sequence
from statistics import fmean

from tuner.config.metrics import DEFAULT_METRIC, METRICS
from tuner.config.values import format_values
from tuner.core.run import Run
from tuner.core.selection import get_completed
from tuner.reports.analysis.comparison import format_training
from tuner.reports.analysis.method import get_score_title
from tuner.reports.analysis.results import StudyResults
from tuner.reports.tables.cells import create_metric_cell
from tuner.reports.tables.table import Cell, Table


def create_winners_table(studies: Sequence[StudyResults]) -> Table:
    metric = select_common_metric(studies)
    table = Table(
        "winners",
        "The search's winners",
        "On validation data, in percent, at the best epoch. The standard error is that of the "
        "validation sample; it does not cover seed noise or the optimism of selection.",
        ["Study", "Objective"],
        [
            *("Winner", "Values", "Score", METRICS[metric].title, "Standard error"),
            *("Accuracy", "Floor", "Best epoch"),
        ],
    )
    for results in studies:
        for progress in results.objectives.values():
            spec, winner, selection = progress.spec, progress.winner, progress.selection
            assert selection
            if not winner:
                empty_cells = [Cell()] * (len(table.columns) - 1)
                table.add_row([results.name, spec.title], [Cell(selection.reason), *empty_cells])
                continue
            texts = [
                f"{winner.name} ({selection.caveat})" if selection.caveat else winner.name,
                winner.format_values(spec.space),
                get_score_title(spec.score),
                *map(format_percent, get_validation_metric(winner, metric)),
                format_percent(winner.accuracy),
                format_percent(selection.accuracy_floor),
                _format_best_epochs([winner]),
            ]
            cells = [Cell(text, source_runs=[winner]) for text in texts]
            table.add_row([results.name, spec.title], cells)
    return table


def create_repeats_table(studies: Sequence[StudyResults]) -> Table:
    table = Table(
        "repeats",
        "The top trials over seeds",
        "On validation data, in percent. The means include the search's seed, and the winner was "
        "selected on them. A diverged repeat counts as the worst value.",
        ["Study", "Objective", "Trial"],
        ["Values", "Seeds", "Metric", "With the search's seed", "Mean", "Mean accuracy"],
    )
    for results in studies:
        for progress in results.objectives.values():
            assert progress.selection
            spec, metric = progress.spec, METRICS[progress.spec.metric]
            for trial, mean in progress.selection.seed_means.items():
                texts = [
                    trial.format_values(spec.space),
                    str(mean.seed_count),
                    metric.title,
                    format_percent(trial.metric_value),
                    format_percent(metric.convert_utility(mean.utility)),
                    format_percent(mean.accuracy),
                ]
                label = f"{trial.name} (winner)" if trial is progress.winner else trial.name
                cells = [Cell(text, source_runs=[trial, *trial.repeats]) for text in texts]
                table.add_row([results.name, spec.title, label], cells)
    return table


def create_final_training_table(studies: Sequence[StudyResults]) -> Table:
    table = Table(
        "final_training",
        "Every final training",
        "On test data, in percent. AUROC is of the tuned score, averaged over the test sets. "
        "Recipes in different setups are not comparable.",
        ["Study", "Objective", "Recipe"],
        ["Accuracy", "AUROC", "Best epoch", "In the tables"],
    )
    for results in studies:
        for number, comparison in enumerate(results.comparisons, 1):
            for method in comparison.methods:
                if not method.runs or method.runs[0].role != "final":
                    continue
                run = method.runs[0]
                recipe = f"{format_training(run)}, {format_values(run.values)}"
                if comparison.differences:
                    recipe += f", {comparison.differences}"
                cells = [
                    create_metric_cell(method, "accuracy"),
                    create_metric_cell(method, *list_test_metrics(run, "auroc")),
                    Cell(_format_best_epochs(method.runs), source_runs=method.runs),
                    Cell("yes" if number == 1 else f"of setup {number}"),
                ]
                table.add_row([results.name, method.title, recipe], cells)
    return table


def create_compute_table(studies: Sequence[StudyResults]) -> Table:
    table = Table(
        "compute",
        "The compute that each search used",
        "Minutes are summed over workers, and include validation, repeats and any shared network.",
        ["Study", "Objective"],
        ["Trials", "Epochs", "Minutes", "Minutes for one full trial"],
    )
    for results in studies:
        for objective, progress in results.objectives.items():
            runs = progress.runs
            state_counts = sorted(progress.state_counts.items())
            trained_runs = [*runs, *(repeat for run in runs for repeat in run.repeats)]
            total_seconds = sum(run.seconds for run in trained_runs) + results.warm_start_seconds
            trial_seconds = [run.seconds for run in get_completed(runs)]
            texts = [
                ", ".join(f"{count} {state}" for state, count in state_counts) or "none",
                str(sum(run.epoch_count for run in trained_runs)),
                f"{total_seconds / 60:.1f}",
                f"{fmean(trial_seconds) / 60:.2f}" if trial_seconds else "none",
            ]
            parent_run = results.study.parent_runs[objective]
            cells = [Cell(text, source_runs=[parent_run]) for text in texts]
            table.add_row([results.name, progress.spec.title], cells)
    return table


def select_common_metric(studies: Sequence[StudyResults]) -> str:
    """Every run has an AUROC, so studies that were tuned on different metrics share that."""
    metrics = {results.metric for results in studies}
    return metrics.pop() if len(metrics) == 1 else DEFAULT_METRIC


def get_validation_metric(run: Run, metric: str) -> tuple[float, float | None]:
    """Return the value and its standard error. `metric` is AUROC or the run's own."""
    if metric == DEFAULT_METRIC:
        return run.auroc, run.auroc_standard_error
    return run.metric_value, run.utility_standard_error


def list_test_metrics(run: Run, metric: str) -> list[str]:
    return [f"{METRICS[metric].test_name}/{name}/{run.tags['score']}" for name in run.test_sets]


def format_percent(fraction: float | None, default: str = "not known") -> str:
    return default if fraction is None else f"{100 * fraction:z.2f}"


def _format_best_epochs(runs: Sequence[Run]) -> str:
    numbers = ", ".join(str(run.best_epoch_number or "?") for run in runs)
    return f"{numbers} of {runs[0].epoch_count}"
