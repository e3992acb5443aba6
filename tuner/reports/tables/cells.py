"""A method's test metrics as table cells, with the published value where there is one."""

from collections.abc import Sequence
from dataclasses import replace

from tuner.reports.analysis import published
from tuner.reports.analysis.comparison import Comparison
from tuner.reports.analysis.method import Method
from tuner.reports.tables.table import Cell


def create_metric_cell(method: Method, *metrics: str) -> Cell:
    if method.uses_mc_dropout and method.runs and not method.runs[0].values["dropout"]:
        return Cell("no dropout")
    return Cell(sample=method.get_sample(*metrics), is_below_floor=method.is_below_floor)


def create_accuracy_cell(comparison: Comparison, method: Method) -> Cell:
    cell = create_metric_cell(method, "accuracy")
    if not _has_published_pairing(comparison):
        return cell
    in_distribution = comparison.get_tag("in_distribution")
    value = published.get_accuracy(in_distribution, method.objective + method.suffix)
    return replace(cell, published=value)


def create_auroc_cell(
    comparison: Comparison, method: Method, set_names: Sequence[str], score: str
) -> Cell:
    cell = create_metric_cell(method, *(f"auroc/{name}/{score}" for name in set_names))
    if len(set_names) != 1 or not _has_published_pairing(comparison):
        return cell
    in_distribution = comparison.get_tag("in_distribution")
    key = method.objective + method.suffix
    return replace(cell, published=published.get_auroc(in_distribution, set_names[0], score, key))


def _has_published_pairing(comparison: Comparison) -> bool:
    return published.has_pairing(
        comparison.get_tag("in_distribution"), comparison.get_tag("outliers")
    )
