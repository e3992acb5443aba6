"""The saved views of a study's run table: their filter, order, columns and charts.

MLflow's UI reads a view from an experiment tag, when the URL has its key in `viewStateShareKey`.
It ignores the view if the URL also has a filter or an order, and takes no columns from the URL.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.config.metrics import DEFAULT_METRIC, METRICS
from tuner.config.ranges import get_searched_ranges
from tuner.core.run import Run
from tuner.tracking.overview.links import format_fragment
from tuner.tracking.overview.winners import WINNER_TAG, get_curve_name
from tuner.tracking.reader import TrackedStudy

VIEW_TAG_PREFIX = "mlflow.sharedViewState.ood-tuner-"
VIEW_NAMES = {
    "winners": "Winners",
    "trials": "Trials",
    "objectives": "Best so far",
    "final": "Final runs",
}
# These keep a view within the 5,000 characters that older servers allow a tag.
MAX_TEST_COLUMNS = 6
MAX_PARAMETER_COLUMNS = 12
CHART_SECTION = "Curves"
# The ids of the checkbox, the run's name and its start time, which MLflow always shows first.
PINNED_COLUMNS = ("0", "attributes.`Run Name`", "runDateAndNestInfo")
# In pixels.
CHARACTER_WIDTH, MIN_COLUMN_WIDTH, ATTRIBUTE_COLUMN_WIDTH = 8, 100, 180


def update_views(study: TrackedStudy) -> None:
    client, tags = study.store.client, study.experiment_tags
    views = _create_views(study)
    for key, name in VIEW_NAMES.items():
        tag = VIEW_TAG_PREFIX + key
        if key in views:
            created_at = round(1000 * min((run.start_time for run in study.runs), default=0))
            state = json.dumps(views[key], separators=(",", ":"))
            value = json.dumps({"name": name, "createdAt": created_at, "state": state})
            if tags.get(tag) != value:
                client.set_experiment_tag(study.experiment_id, tag, value)
        elif tag in tags:
            client.delete_experiment_tag(study.experiment_id, tag)


def list_view_keys(study: TrackedStudy) -> list[str]:
    return list(_create_views(study))


def format_view_fragment(experiment_id: str, key: str, shows_charts: bool = False) -> str:
    mode = "CHART" if shows_charts or key == "objectives" else "TABLE"
    page = f"experiments/{experiment_id}/runs"
    return format_fragment(page, viewStateShareKey=f"ood-tuner-{key}", compareRunsMode=mode)


def format_start_fragment(experiment_id: str, experiment_tags: Mapping[str, str]) -> str:
    """The first of `VIEW_NAMES` that the experiment has."""
    for key in VIEW_NAMES:
        if VIEW_TAG_PREFIX + key in experiment_tags:
            return format_view_fragment(experiment_id, key)
    return format_fragment(f"experiments/{experiment_id}/runs")


def _create_views(study: TrackedStudy) -> dict[str, dict[str, Any]]:
    """A view that would have no rows is left out."""
    winners, final_runs = list(study.progress.winners.values()), study.get_runs("final")
    metrics = [spec.metric for spec in study.specs.values()] + [run.metric for run in final_runs]
    metric = metrics[0] if metrics else DEFAULT_METRIC
    names = dict.fromkeys([metric, "auroc", "accuracy"])
    validation = [_format_column("metrics", f"best_val_{name}") for name in names]
    parameters = _list_parameter_columns(study)
    outcome = [_format_column("tags", "outcome"), _format_column("metrics", "epoch")]
    attributes = [_format_column("attributes", name) for name in ("Models", "Dataset")]
    curves = [f"val_{name}" for name in names] + ["train_loss"]
    views = {}
    if winners:
        columns = [*validation, *attributes, *_list_test_columns(winners), *parameters]
        views["winners"] = _create_view(f"tags.{WINNER_TAG} = 'true'", metric, columns, curves)
    if study.specs:
        columns = [*validation, _format_column("tags", WINNER_TAG), *outcome, *parameters]
        views["trials"] = _create_view("tags.role = 'trial'", metric, columns, curves)
        columns = [*validation, _format_column("tags", "winner"), *_list_test_columns(winners)]
        charts = [get_curve_name(metric)]
        views["objectives"] = _create_view("tags.role = 'search'", metric, columns, charts)
    if final_runs:
        columns = [*validation, *_list_test_columns(final_runs), *outcome]
        views["final"] = _create_view("tags.role = 'final'", metric, columns, curves)
    return views


def _create_view(
    search_filter: str, metric: str, columns: list[str], chart_metrics: list[str]
) -> dict[str, Any]:
    charts = [
        {"uuid": name, "type": "LINE", "metricKey": name, "metricSectionId": CHART_SECTION}
        | {"xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0}
        for name in chart_metrics
    ]
    return {
        "searchFilter": search_filter,
        "orderByKey": _format_column("metrics", f"best_val_{metric}"),
        "orderByAsc": METRICS[metric].is_minimized,
        "selectedColumns": columns,
        "columnOrder": [*PINNED_COLUMNS, *columns],
        "columnWidths": {column: _compute_column_width(column) for column in columns},
        "runsHiddenMode": "FIRST_20_RUNS",
        "compareRunCharts": charts,
        "compareRunSections": [{"uuid": CHART_SECTION, "name": CHART_SECTION, "display": True}],
        "isAccordionReordered": True,
    }


def _list_test_columns(runs: Sequence[Run]) -> list[str]:
    names = dict.fromkeys(
        f"test_auroc/{test_set}/{run.tags['score']}" for run in runs for test_set in run.test_sets
    )
    selected_names = ["test_accuracy", *names][:MAX_TEST_COLUMNS]
    return [_format_column("metrics", name) for name in selected_names]


def _list_parameter_columns(study: TrackedStudy) -> list[str]:
    names = dict.fromkeys(
        name for spec in study.specs.values() for name in get_searched_ranges(spec.space)
    )
    return [_format_column("params", name) for name in names][:MAX_PARAMETER_COLUMNS]


def _compute_column_width(column: str) -> int:
    kind, _, quoted_name = column.partition(".")
    if kind == "attributes":
        return ATTRIBUTE_COLUMN_WIDTH
    return max(MIN_COLUMN_WIDTH, CHARACTER_WIDTH * len(quoted_name))


def _format_column(kind: str, name: str) -> str:
    return f"{kind}.`{name}`"
