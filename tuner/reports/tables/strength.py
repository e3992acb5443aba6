"""The regularisation-strength study as tables."""

from collections.abc import Sequence

from tuner.config.metrics import METRICS
from tuner.config.values import format_value
from tuner.core.run import Run
from tuner.reports.analysis import findings
from tuner.reports.analysis.results import StudyResults
from tuner.reports.analysis.strength import ParameterStrength
from tuner.reports.tables.table import Cell, Table

LABEL_COLUMNS = ["Study", "Objective", "Parameter"]
MAX_LINKED_RUNS = 20


def get_utility_title(studies: Sequence[StudyResults]) -> str:
    return " or ".join(dict.fromkeys(METRICS[each.metric].utility_title for each in studies))


def create_strength_table(studies: Sequence[StudyResults]) -> Table:
    title = get_utility_title(studies)
    table = Table(
        "regularisation_strength",
        "Regularisation strength",
        "On validation data. A finding holds only over the values that it names; CI is a 95% "
        "confidence interval, corrected for the comparisons within one curve. Findings from "
        "trials are adjusted for the other parameters, and a sweep replaces them. The best region "
        "spans the completed trials within the accuracy floor and within 1 point of the winner's "
        f"{title}. A trial has collapsed if it diverged, ended under 75% of the baseline's "
        "accuracy, or was stopped with a first forecast under 75% of its objective's best, made no "
        "earlier than 1/8 of the run. "
        f"Importance is Optuna's fANOVA for {title}; 'early' means at the first rung.",
        LABEL_COLUMNS,
        ["Range", "Winner", "Best region", "Accuracy collapses", "Importance", "Finding"],
    )
    for results in studies:
        for strength in results.strengths:
            spec = strength.progress.spec
            cells = _create_strength_cells(strength, results.study.parent_runs[spec.objective])
            table.add_row([results.name, spec.title, strength.symbol], cells)
    return table


def create_sweep_table(studies: Sequence[StudyResults]) -> Table:
    table = Table(
        "sweeps",
        "Sweeps",
        "On validation data, in percent, at full budget, other parameters at the winner's.",
        [*LABEL_COLUMNS, "Value"],
        [get_utility_title(studies), "Accuracy", "Diverged"],
    )
    for results in studies:
        for strength in results.strengths:
            labels = [results.name, strength.progress.spec.title, strength.symbol]
            for point in strength.sweep:
                samples = [Cell(sample=point.utility), Cell(sample=point.accuracy)]
                diverged = Cell(str(point.diverged_count))
                table.add_row([*labels, format_value(point.value, 6)], [*samples, diverged])
    return table


def _create_strength_cells(strength: ParameterStrength, parent_run: Run) -> list[Cell]:
    inaccurate_trials = [*strength.collapsed_trials, *strength.undecided_trials]
    collapse_runs = strength.sweep_runs or inaccurate_trials[:MAX_LINKED_RUNS]
    importance = "not known"
    if strength.importance:
        importance = findings.format_importance(strength.importance, strength.progress.spec)
    return [
        Cell(str(strength.searched_range), source_runs=[parent_run]),
        _create_winner_cell(strength),
        _create_best_region_cell(strength),
        Cell(findings.describe_collapse(strength), source_runs=collapse_runs),
        Cell(importance, source_runs=[parent_run]),
        Cell(findings.describe_finding(strength), source_runs=strength.sweep_runs or [parent_run]),
    ]


def _create_winner_cell(strength: ParameterStrength) -> Cell:
    winner = strength.progress.winner
    if not winner:
        return Cell()
    text = format_value(strength.get_value(winner))
    if strength.edge:
        text += f" ({strength.edge.side} edge)"
    return Cell(text, source_runs=[winner])


def _create_best_region_cell(strength: ParameterStrength) -> Cell:
    runs = strength.best_region
    if not runs:
        return Cell("none" if strength.trials else "not searched")
    interval = findings.format_interval(strength.get_interval(runs))
    count = findings.format_count(len(runs), "trial")
    return Cell(f"{interval} ({count})", source_runs=runs[:MAX_LINKED_RUNS])
