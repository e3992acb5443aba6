"""The tables that `search`, `train` and `sweep` print when they end."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from rich.console import Group, RenderableType
from rich.text import Text

from tuner.config.metrics import METRICS
from tuner.config.values import format_value, format_values, get_value_sort_key
from tuner.core.run import Run
from tuner.core.selection import get_completed
from tuner.terminal.console import create_table
from tuner.terminal.formatting import has_balanced_accuracy


def render_test_results(runs: Sequence[Run]) -> RenderableType:
    """One row for each recipe, with the means over its seeds."""
    runs_by_recipe = defaultdict(list)
    test_set_marks: dict[str, str] = {}
    for run in runs:
        if run.test_metrics:
            runs_by_recipe[run.objective, run.tags.get("variant")].append(run)
            test_set_marks |= run.test_sets
    if not runs_by_recipe:
        return Group()
    recipe_counts = Counter(objective for objective, _ in runs_by_recipe)
    auroc_headers = [f"AUROC {name}{marks}" for name, marks in test_set_marks.items()]
    table = create_table("on test data", "seeds", "accuracy", *auroc_headers)
    for (objective, _), seed_runs in runs_by_recipe.items():
        label = objective
        if recipe_counts[objective] > 1:
            label += f" {format_values(seed_runs[0].values)}"
        score = seed_runs[0].tags["score"]
        metrics = ["test_accuracy", *(f"test_auroc/{name}/{score}" for name in test_set_marks)]
        means = [_format_test_mean(seed_runs, metric) for metric in metrics]
        table.add_row(label, str(len(seed_runs)), *means)
    if not any(test_set_marks.values()):
        return table
    return Group(table, Text("* supplied the training outliers; † was tuned on", "dim"))


def render_sweep_results(runs: Sequence[Run]) -> RenderableType:
    """One row for each swept value, with the means over its completed runs."""
    parameter = runs[0].tags["sweep"]
    completed_runs = get_completed(runs)
    is_balanced = all(map(has_balanced_accuracy, completed_runs))
    accuracy_header = "val balanced accuracy" if is_balanced else "val accuracy"
    table = create_table(
        parameter, "seeds", f"val {METRICS[runs[0].metric].title}", accuracy_header
    )
    for value in sorted({run.values[parameter] for run in runs}, key=get_value_sort_key):
        seed_runs = [run for run in completed_runs if run.values[parameter] == value]
        metric = _format_mean([run.metric_value for run in seed_runs])
        accuracy = _format_mean([run.accuracy for run in seed_runs])
        table.add_row(format_value(value, 6), str(len(seed_runs)), metric, accuracy)
    return table


def _format_test_mean(runs: Sequence[Run], metric: str) -> str:
    return _format_mean([run.test_metrics[metric] for run in runs if metric in run.test_metrics])


def _format_mean(fractions: Sequence[float]) -> str:
    return f"{fmean(fractions):.2%}" if fractions else ""
