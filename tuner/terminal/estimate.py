"""The output of `check`."""

from operator import itemgetter
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tuner.terminal.console import create_table
from tuner.terminal.formatting import format_duration, format_size

if TYPE_CHECKING:
    from tuner.workflows.estimate import Estimate

MAX_CLASS_ROW_COUNT = 20


def render_estimate(estimate: "Estimate") -> RenderableType:
    verdict = "is valid apart from its code" if estimate.skipped_objectives else "is valid"
    shape = "×".join(map(str, estimate.shape))
    heading = f"{estimate.study} {verdict}: {len(estimate.classes)} classes, inputs of {shape}."
    sections: list[RenderableType] = [
        Text(heading, "bold"),
        _render_classes(estimate.classes),
        _render_ood_sets(estimate.ood_sets),
    ]
    if estimate.objectives:
        sections += [_render_objectives(estimate), Text(_format_totals(estimate), "bold")]
    if estimate.skipped_objectives:
        names = ", ".join(estimate.skipped_objectives)
        note = f"Not checked, and not in the estimate: {names}. --run-code executes the code files."
        sections.append(Text(note, "yellow"))
    return Group(*sections)


def _render_classes(classes: list[tuple[str, int, int, int]]) -> Table:
    """With many classes, only the largest and the smallest get a row."""
    rows: list[tuple[object, ...]] = list(classes)
    omitted_count = len(classes) - MAX_CLASS_ROW_COUNT
    if omitted_count > 0:
        half = MAX_CLASS_ROW_COUNT // 2
        rows = sorted(classes, key=itemgetter(1), reverse=True)
        rows[half:-half] = [(f"… {omitted_count} more, of intermediate size",)]
    _, *count_columns = zip(*classes, strict=True)
    rows.append(("all", *map(sum, count_columns)))
    table = create_table("class", "training", "validation", "test")
    for row in rows:
        table.add_row(*map(str, row))
    return table


def _render_ood_sets(ood_sets: list[tuple[str, str, int]]) -> Table:
    table = create_table("OOD set", "split", "images")
    for name, split, image_count in ood_sets:
        table.add_row(name, split, str(image_count))
    return table


def _render_objectives(estimate: "Estimate") -> Table:
    table = create_table(
        "objective", "trials", "total epochs", "per epoch", "on one worker", "step mode"
    )
    for name, objective in estimate.objectives.items():
        table.add_row(
            name,
            str(objective.trial_count),
            str(objective.epoch_count),
            format_duration(objective.epoch_seconds),
            format_duration(objective.seconds),
            objective.step_mode,
        )
    return table


def _format_totals(estimate: "Estimate") -> str:
    costs = [format_duration(estimate.seconds), f"{format_size(estimate.memory_bytes)} of memory"]
    if estimate.gpu_bytes:
        costs.append(f"{format_size(estimate.gpu_bytes)} of GPU memory per worker")
    return (
        f"Here, on {estimate.device} and {estimate.parallel_trial_count} at a time, the search "
        f"needs about {', '.join(costs)} and {format_size(estimate.disk_bytes)} of disk for "
        "checkpoints and models."
    )
