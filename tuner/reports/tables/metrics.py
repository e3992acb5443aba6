"""The tables of test metrics by method: the paper's Tables 1, 2, 4 and 5, and further metrics."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from tuner.reports.analysis.comparison import Comparison, OodRow
from tuner.reports.analysis.method import PAPER_SCORE_TITLES, Method, get_score_title
from tuner.reports.analysis.results import StudyResults
from tuner.reports.tables.cells import create_accuracy_cell, create_auroc_cell, create_metric_cell
from tuner.reports.tables.table import Cell, Table, format_gain


def create_auroc_by_score_table(comparisons: Sequence[Comparison]) -> Table:
    table = Table(
        "table1_auroc_by_score",
        "Table 1: Accuracy, and AUROC by score",
        "On test data, in percent.",
        ["Study", "OOD set", "Method"],
        ["Accuracy", *PAPER_SCORE_TITLES.values()],
    )
    for comparison in comparisons:
        for row in comparison.ood_rows:
            for method in comparison.methods_with_mc_dropout:
                cells = [create_accuracy_cell(comparison, method)]
                for score in PAPER_SCORE_TITLES:
                    cells.append(create_auroc_cell(comparison, method, row.set_names, score))
                table.add_row([comparison.study_name, row.label, method.title], cells)
    return table


def create_accuracy_table(comparisons: Sequence[Comparison]) -> Table:
    name, title = "table2_accuracy", "Table 2: Accuracy"
    caption = "On in-distribution test data, in percent."
    return _create_table_by_study(comparisons, name, title, caption, create_accuracy_cell)


def create_balanced_accuracy_table(comparisons: Sequence[Comparison]) -> Table:
    name, title = "balanced_accuracy", "Balanced accuracy"
    caption = "The mean of the classes' accuracies on test data, in percent."
    table = _create_metric_table(comparisons, name, title, caption, "balanced_accuracy")
    # Runs of format 1 do not have this metric.
    if not any(cell.sample for cell in table.cells):
        table.rows.clear()
    return table


def create_calibration_table(comparisons: Sequence[Comparison]) -> Table:
    name, title = "calibration_error", "Calibration error"
    caption = "Expected calibration error on test data, over 15 bins, in percent."
    return _create_metric_table(comparisons, name, title, caption, "ece")


def create_corruption_table(comparisons: Sequence[Comparison]) -> Table:
    name, title = "table4_corruption_error", "Table 4: Mean corruption error"
    caption = (
        "The mean error over 15 corruptions and 5 severities, in percent, for studies that set "
        "data.corruptions. Generated corruptions are not comparable with CIFAR-10-C's."
    )
    table = _create_metric_table(comparisons, name, title, caption, "mce")
    table.columns = [
        f"{comparison.study_name} ({comparison.get_tag('corruptions') or 'no corruptions'})"
        for comparison in comparisons
    ]
    return table


def create_gain_table(comparisons: Sequence[Comparison]) -> Table:
    methods = _list_methods(comparisons)
    table = Table(
        "table5_entropy_gain",
        "Table 5: AUROC of entropy, and gain over the baseline",
        "On test data, in percent. A gain is relative to cross-entropy's AUROC.",
        ["Study", "OOD set"],
        [method.title for method in methods],
    )
    averaged_rows: dict[str, list[list[Cell]]] = {"all sets": [], "unseen sets": []}
    for comparison in comparisons:
        baseline = comparison.baseline
        if baseline.variation:
            table.caption += f" The baseline of {comparison.study_name} is {baseline.title}."
        for row in comparison.ood_rows:
            baseline_cell = create_auroc_cell(comparison, baseline, row.set_names, "entropy")
            cells = []
            for method in map(comparison.find_method, methods):
                cell = create_auroc_cell(comparison, method, row.set_names, "entropy")
                cells.append(cell if method.key == baseline.key else _add_gain(cell, baseline_cell))
            table.add_row([comparison.study_name, row.label], cells)
            if row.set_names and not row.is_average:
                averaged_rows["all sets"].append(cells)
                if row.set_names[0] in comparison.unseen_sets:
                    averaged_rows["unseen sets"].append(cells)
    baseline_keys = {comparison.baseline.key for comparison in comparisons}
    for label, rows in averaged_rows.items():
        if rows:
            averages = [
                Cell("baseline") if method.key in baseline_keys else _average_gains(column)
                for method, column in zip(methods, zip(*rows, strict=True), strict=True)
            ]
            table.add_row(["Average gain", label], averages)
    return table


def create_detection_table(comparisons: Sequence[tuple[StudyResults, Comparison]]) -> Table:
    table = Table(
        "detection_metrics",
        "Every detection metric",
        "On test data, in percent. AUPR takes OOD as positive, so its chance level is the share "
        "of OOD images; it is averaged only over sets with the same chance level. FPR95 with OOD "
        "positive is the share of ID flagged when 95% of OOD is; with ID positive, it is the "
        "share of OOD accepted when 95% of ID is.",
        ["Study", "OOD set", "Score", "Method"],
        [
            *("AUROC", "AUPR", "AUPR by chance", "FPR95, OOD positive", "FPR95, ID positive"),
            *("ID images", "OOD images"),
        ],
    )
    for results, comparison in comparisons:
        scores = dict.fromkeys(score for method in comparison.methods for score in method.scores)
        for row in comparison.ood_rows:
            counts = [results.count_test_images(comparison, name) for name in row.set_names]
            for score in scores:
                for method in comparison.methods_with_mc_dropout:
                    cells = _create_detection_cells(method, row, score, counts)
                    if cells[0].sample:
                        labels = [row.label, get_score_title(score), method.title]
                        table.add_row([comparison.study_name, *labels], cells)
    return table


def _create_detection_cells(
    method: Method, row: OodRow, score: str, counts: Sequence[tuple[int, int] | None]
) -> list[Cell]:
    """`counts` has the numbers of ID and OOD images for each set of `row`."""
    auroc, aupr, *fpr95 = (
        create_metric_cell(method, *(f"{metric}/{name}/{score}" for name in row.set_names))
        for metric in ("auroc", "aupr", "fpr95_ood_positive", "fpr95_id_positive")
    )
    known_counts = [pair for pair in counts if pair]
    chance = id_count = ood_count = Cell("not known")
    if len(known_counts) == len(counts):
        chance_levels = [
            100 * ood / (in_distribution + ood) for in_distribution, ood in known_counts
        ]
        chance_texts = [f"{level:.2f}" for level in (min(chance_levels), max(chance_levels))]
        chance = Cell(" … ".join(dict.fromkeys(chance_texts)))
        id_count = Cell(str(known_counts[0][0]))
        ood_count = Cell(str(sum(ood for _, ood in known_counts)))
    if len(counts) > 1 and (None in counts or len(set(counts)) > 1):
        aupr = Cell("not averaged")
    return [auroc, aupr, chance, *fpr95, id_count, ood_count]


def _create_metric_table(
    comparisons: Sequence[Comparison], name: str, title: str, caption: str, metric: str
) -> Table:
    return _create_table_by_study(
        comparisons, name, title, caption, lambda _, method: create_metric_cell(method, metric)
    )


def _create_table_by_study(
    comparisons: Sequence[Comparison],
    name: str,
    title: str,
    caption: str,
    create_cell: Callable[[Comparison, Method], Cell],
) -> Table:
    table = Table(name, title, caption, ["Method"], [each.study_name for each in comparisons])
    for method in _list_methods(comparisons):
        cells = [create_cell(each, each.find_method(method)) for each in comparisons]
        table.add_row([method.title], cells)
    return table


def _list_methods(comparisons: Sequence[Comparison]) -> list[Method]:
    """Return one method for each key that any of `comparisons` has."""
    methods = {
        method.key: method for each in comparisons for method in each.methods_with_mc_dropout
    }
    return list(methods.values())


def _add_gain(cell: Cell, baseline: Cell) -> Cell:
    if not cell.sample or not baseline.sample or not baseline.sample.mean:
        return cell
    gain = 100 * (cell.sample.mean / baseline.sample.mean - 1)
    is_within_noise = bool(cell.sample.is_within_noise_of(baseline.sample))
    return replace(cell, gain=gain, is_within_noise=is_within_noise)


def _average_gains(cells: Sequence[Cell]) -> Cell:
    gains = [cell.gain for cell in cells if cell.gain is not None]
    if not gains:
        return Cell()
    text = format_gain(fmean(gains))
    if any(cell.is_below_floor for cell in cells):
        text += "‡"
    if len(gains) < len(cells):
        text += f" over {len(gains)} of {len(cells)} sets"
    runs = dict.fromkeys(run for cell in cells for run in cell.runs)
    return Cell(text, source_runs=list(runs))
