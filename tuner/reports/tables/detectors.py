"""The tables that compare objectives with post-hoc detectors, including the paper's Table 3."""

from collections.abc import Sequence

from tuner.config.catalog import DETECTORS
from tuner.config.values import format_values
from tuner.core.run import BASELINE
from tuner.reports.analysis.comparison import Comparison
from tuner.reports.analysis.method import Method, get_score_title
from tuner.reports.analysis.sample import Sample
from tuner.reports.tables.cells import create_auroc_cell
from tuner.reports.tables.table import Cell, Table

# The detectors that the paper compares with, on the baseline's network.
PAPER_DETECTORS = ("mahalanobis", "odin", "dose")


def create_related_work_table(comparisons: Sequence[Comparison]) -> Table:
    baseline_columns = {"confidence": "Maximum softmax"}
    baseline_columns |= {name: DETECTORS[name] for name in PAPER_DETECTORS}
    method_columns: dict[str, tuple[Method, str]] = {}
    for comparison in comparisons:
        for method in comparison.methods:
            title, score = method.title, "confidence"
            if method.tuned_score not in ("entropy", "confidence"):
                score = method.tuned_score
                title += f" ({get_score_title(score).lower()})"
            if (method.objective, method.variation, score) != (BASELINE, "", "confidence"):
                method_columns.setdefault(title, (method, score))
    table = Table(
        "table3_confidence_auroc",
        "Table 3: AUROC beside related work",
        "On test data, in percent, of confidence unless another score is named. The first four are "
        "detectors on the cross-entropy network; all but the first need the study's 'detectors'.",
        ["Study", "OOD set"],
        [*baseline_columns.values(), *method_columns],
    )
    for comparison in comparisons:
        columns = [(comparison.baseline, score) for score in baseline_columns]
        for method, score in method_columns.values():
            columns.append((comparison.find_method(method), score))
        for row in comparison.ood_rows:
            cells = [
                create_auroc_cell(comparison, method, row.set_names, score)
                for method, score in columns
            ]
            table.add_row([comparison.study_name, row.label], cells)
    return table


def create_detector_table(comparisons: Sequence[Comparison]) -> Table:
    methods = [method for comparison in comparisons for method in comparison.methods]
    scores = dict.fromkeys(score for method in methods for score in method.scores)
    table = Table(
        "objective_by_detector",
        "AUROC by objective and detector",
        "On test data, in percent. Confidence is the maximum softmax; MC-Dropout's score is "
        "entropy. Detectors' settings were tuned on validation data.",
        ["Study", "OOD set", "Objective"],
        [*map(get_score_title, scores), "MC-Dropout"],
    )
    for comparison in comparisons:
        for row in comparison.ood_rows:
            for method in comparison.methods:
                columns = [(method, score) for score in scores]
                columns.append((method.select_mc_dropout(), "entropy"))
                cells = [
                    create_auroc_cell(comparison, column_method, row.set_names, score)
                    for column_method, score in columns
                ]
                table.add_row([comparison.study_name, row.label, method.title], cells)
    return table


def create_detector_settings_table(comparisons: Sequence[Comparison]) -> Table:
    table = Table(
        "detector_settings",
        "The detectors' settings",
        "Each run's own, chosen by AUROC on validation data, in percent.",
        ["Study", "Objective", "Detector"],
        ["Settings", "Validation AUROC"],
    )
    for comparison in comparisons:
        for method in comparison.methods:
            for name, title in DETECTORS.items():
                runs = [run for run in method.runs if name in run.detectors]
                if not runs:
                    continue
                settings = dict.fromkeys(format_values(run.detectors[name], 4) for run in runs)
                aurocs = Sample.from_fractions(
                    (run.test_metrics[f"detector_val_auroc/{name}"], run) for run in runs
                )
                cells = [Cell("; ".join(settings), source_runs=runs), Cell(sample=aurocs)]
                table.add_row([comparison.study_name, method.title, title], cells)
    return table
