"""The table of `trials`, as plain text: Rich takes seconds to lay out thousands of rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from tuner.config.metrics import METRICS
from tuner.config.values import format_values

LEGEND = "epoch is kept/trained; pareto: not beaten in both accuracy and the tuned metric"


def format_trials(rows: Sequence[Mapping[str, Any]]) -> str:
    """`rows` are those of `api.trials`, with None for a missing value."""
    parameter_names = _list_parameter_names(rows)
    titles = {f"val_{name}": f"val {metric.title}" for name, metric in METRICS.items()}
    titles = {column: title for column, title in titles.items() if column in rows[0]}
    titles["val_accuracy"] = "val acc."
    headers = ("trial", "outcome", *titles.values(), "epoch", "seconds", "rank", "values")
    table = [headers, *(_format_row(row, list(titles), parameter_names) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    return "\n".join([*lines, LEGEND])


def _list_parameter_names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """The parameters follow `run_id`. One that has the same value in every row is omitted."""
    columns = list(rows[0])
    names = [name for name in columns[columns.index("run_id") + 1 :] if not _is_metric(name)]
    varying_names = [name for name in names if len({row[name] for row in rows}) > 1]
    return varying_names or names


def _is_metric(name: str) -> bool:
    return name.startswith(("test_", "detector_", "val_", "seed_mean_"))


def _format_row(
    row: Mapping[str, Any], metric_columns: Sequence[str], parameter_names: Sequence[str]
) -> tuple[str, ...]:
    values = format_values({name: row[name] for name in parameter_names if row[name] is not None})
    if row["reason"]:
        values += f"  [{row['reason']}]"
    kept_epoch = "-" if row["best_epoch"] is None else f"{row['best_epoch']:.0f}"
    return (
        row["name"],
        row["outcome"],
        *(_format_fraction(row[column]) for column in metric_columns),
        f"{kept_epoch}/{row['epochs']}",
        f"{row['seconds']:.1f}",
        next((mark for mark in ("winner", "pareto") if row[mark]), ""),
        values,
    )


def _format_fraction(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.2%}"
