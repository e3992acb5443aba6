"""The table of categorical parameters, with one row for each choice."""

from collections.abc import Sequence
from statistics import fmean

from tuner.config.values import Value
from tuner.core.selection import get_completed
from tuner.reports.analysis.choices import ChoiceComparison, format_choice
from tuner.reports.analysis.results import StudyResults
from tuner.reports.tables.strength import LABEL_COLUMNS, MAX_LINKED_RUNS, get_utility_title
from tuner.reports.tables.table import NO_RUN, Cell, Table


def create_choices_table(studies: Sequence[StudyResults]) -> Table:
    title = get_utility_title(studies)
    table = Table(
        "choices",
        "Categorical parameters",
        "On validation data, in percent. The means are over equally trained runs: those of a "
        "sweep, or else the trials that the finding names. Only the finding is adjusted for the "
        "other parameters; CI is a 95% confidence interval, corrected for the number of pairs.",
        [*LABEL_COLUMNS, "Choice"],
        ["Trials", f"Mean {title}", "Mean accuracy", f"Best completed {title}", "Finding"],
    )
    for results in studies:
        for comparison in results.choice_comparisons:
            spec, winner = comparison.progress.spec, comparison.progress.winner
            parent_run = results.study.parent_runs[spec.objective]
            finding = Cell(comparison.describe_finding(), source_runs=[parent_run])
            for choice in comparison.choices:
                label = format_choice(choice)
                if winner and comparison.select_runs([winner], choice):
                    label += " (winner)"
                labels = [results.name, spec.title, comparison.symbol, label]
                table.add_row(labels, [*_create_choice_cells(comparison, choice), finding])
                finding = Cell("")
    return table


def _create_choice_cells(comparison: ChoiceComparison, choice: Value) -> list[Cell]:
    trials = comparison.select_runs(comparison.progress.runs, choice)
    cells = [Cell(str(len(trials)), source_runs=trials[:MAX_LINKED_RUNS])]
    _, metrics = comparison.measurements
    runs = comparison.select_runs(list(metrics), choice)
    accuracies, utilities = [metrics[run][0] for run in runs], [metrics[run][1] for run in runs]
    for fractions in utilities, accuracies:
        text = f"{100 * fmean(fractions):.2f}" if fractions else NO_RUN
        cells.append(Cell(text, source_runs=runs[:MAX_LINKED_RUNS]))
    best = max(get_completed(trials), key=lambda run: run.utility, default=None)
    best_cell = Cell(f"{100 * best.utility:.2f}", source_runs=[best]) if best else Cell(NO_RUN)
    return [*cells, best_cell]
