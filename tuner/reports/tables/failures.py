"""The table of the test inputs that each method ranks worst."""

from collections.abc import Sequence

from tuner.reports.analysis.failures import load_failures
from tuner.reports.analysis.results import StudyResults
from tuner.reports.tables.table import Cell, Table


def create_failures_table(studies: Sequence[StudyResults]) -> Table:
    table = Table(
        "failures",
        "The most confident OOD inputs and the least confident ID inputs",
        "On test data, by each method's tuned score, from one seed. A higher score is more "
        "out-of-distribution. An input that is not a file is named by its split and index.",
        ["Study", "Method", "Set", "Rank"],
        ["Input", "Score", "Predicted class", "True class"],
    )
    for results in studies:
        comparison = results.comparisons[0]
        for method in comparison.methods:
            for failure_set in load_failures(results, comparison, method):
                labels = [results.name, method.title, failure_set.label]
                for rank, failure in enumerate(failure_set.failures, 1):
                    texts = [
                        failure.name,
                        f"{failure.score:.4g}",
                        failure.predicted_class,
                        "OOD" if failure.true_class is None else failure.true_class,
                    ]
                    cells = [Cell(text, source_runs=method.runs[:1]) for text in texts]
                    table.add_row([*labels, str(rank)], cells)
    return table
