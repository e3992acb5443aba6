"""The main table: each method's accuracy, and its AUROC and FPR95 on each group of OOD sets."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tuner.config.catalog import DETECTORS
from tuner.config.metrics import METRICS
from tuner.reports.analysis.comparison import Comparison
from tuner.reports.analysis.groups import UNGROUPED, OodGroup, get_group_sort_key
from tuner.reports.analysis.method import Method, get_score_title
from tuner.reports.analysis.sample import select_best_samples
from tuner.reports.tables.cells import create_metric_cell
from tuner.reports.tables.table import Cell, Table

GROUP_METRICS = (METRICS["auroc"], METRICS["fpr95"])
POST_HOC_TITLES = {"confidence": "Maximum softmax", **DETECTORS}
CAPTION = (
    "On test data, in percent. FPR95 is the share of OOD images accepted when 95% of ID images "
    "are. Bold: the best, and the next best until one is significantly worse (Welch's t-test, "
    "p < 0.05; it needs two seeds)."
)


class Entry(NamedTuple):
    title: str
    method: Method
    score: str


def create_main_table(comparisons: Sequence[Comparison]) -> Table:
    comparisons = [comparison for comparison in comparisons if comparison.runs]
    groups = [group for comparison in comparisons for group in comparison.ood_groups]
    has_named_group = any(group.name != UNGROUPED for group in groups)

    def format_group(group: OodGroup) -> str:
        name = group.name if has_named_group else "OOD"
        return name[0].upper() + name[1:] + group.marks

    labels = list(dict.fromkeys(map(format_group, sorted(groups, key=get_group_sort_key))))
    columns = [f"{label} {metric.title}" for label in labels for metric in GROUP_METRICS]
    table = Table("main", "Main results", CAPTION, ["Study", "Method"], ["Accuracy", *columns])
    table.column_group_size = len(GROUP_METRICS)
    for comparison in comparisons:
        groups_by_label = {format_group(group): group for group in comparison.ood_groups}
        _add_rows(table, comparison, [groups_by_label.get(label) for label in labels])
        sentences = [_describe_scores(comparison)]
        for label, group in groups_by_label.items():
            set_labels = [name + comparison.set_marks[name] for name in group.set_names]
            sentences.append(f"{label}: {', '.join(set_labels)}.")
        if len(comparisons) > 1:
            sentences.insert(0, f"In {comparison.study_name}:")
        table.caption += " " + " ".join(sentences)
    return table


def _add_rows(table: Table, comparison: Comparison, groups: Sequence[OodGroup | None]) -> None:
    """`groups` has None where only another study has that group."""
    entries = [Entry(method.title, method, method.tuned_score) for method in comparison.methods]
    post_hoc_entries = _list_post_hoc_entries(comparison)
    if post_hoc_entries:
        table.section_starts.add(len(table.rows) + len(entries))
    entries += post_hoc_entries
    accuracy_cells = [create_metric_cell(entry.method, "accuracy") for entry in entries]
    columns = [_mark_best_cells(accuracy_cells, is_minimized=False)]
    for group in groups:
        for metric in GROUP_METRICS:
            cells = [_create_group_cell(entry, group, metric.test_name) for entry in entries]
            columns.append(_mark_best_cells(cells, metric.is_minimized))
    for entry, *cells in zip(entries, *columns, strict=True):
        table.add_row([comparison.study_name, entry.title], cells)


def _mark_best_cells(cells: Sequence[Cell], is_minimized: bool) -> list[Cell]:
    best_samples = select_best_samples([cell.sample for cell in cells], is_minimized)
    return [replace(cell, is_best=cell.sample in best_samples) for cell in cells]


def _create_group_cell(entry: Entry, group: OodGroup | None, metric: str) -> Cell:
    if not group:
        return Cell("no set")
    metrics = [f"{metric}/{name}/{entry.score}" for name in group.set_names]
    return create_metric_cell(entry.method, *metrics)


def _list_post_hoc_entries(comparison: Comparison) -> list[Entry]:
    baseline = comparison.baseline
    scores = set(baseline.scores) - {baseline.tuned_score}
    return [
        Entry(title, baseline, score) for score, title in POST_HOC_TITLES.items() if score in scores
    ]


def _describe_scores(comparison: Comparison) -> str:
    titles_by_score = defaultdict(list)
    for method in comparison.methods:
        if method.runs:
            titles_by_score[get_score_title(method.tuned_score)].append(method.title)
    common_score, *other_scores = sorted(titles_by_score, key=lambda x: -len(titles_by_score[x]))
    exceptions = [f"{score} for {', '.join(titles_by_score[score])}" for score in other_scores]
    description = f"Score: {'; '.join([common_score, *exceptions])}."
    if _list_post_hoc_entries(comparison):
        description += f" The post-hoc detectors use the {comparison.baseline.title} network."
    return description
