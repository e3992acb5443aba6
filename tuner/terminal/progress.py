"""The progress of a search, a sweep or final training, as a summary line and a table."""

from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tuner.config.metrics import METRICS
from tuner.core.progress import ObjectiveProgress, Progress
from tuner.core.run import Run
from tuner.core.state import TrialState
from tuner.terminal.console import create_table
from tuner.terminal.formatting import format_duration, format_tuned_metric, has_balanced_accuracy

if TYPE_CHECKING:
    from tuner.workflows.status import StudyStatus

MAX_ACTIVITY_COUNT = 8


def render_status(status: "StudyStatus") -> RenderableType:
    search_label = "search" if status.commands and status.objectives else None
    sections = [render_progress(status.search, search_label)]
    for command, progress in status.commands.items():
        sections.append(render_progress(progress, command))
        if not progress.is_abandoned:
            sections += [Text(activity, "dim") for activity in list_activities(progress)]
    return Group(*sections)


def render_progress(progress: Progress, command: str | None = None) -> RenderableType:
    summary = Text(format_summary(progress, command), "bold")
    if progress.waiting_reason:
        summary = Text.assemble(summary, "\n", (progress.waiting_reason, "yellow"))
    if not progress.objectives:
        return summary
    if not _is_search(progress):
        return Group(summary, _render_run_counts(progress))
    return Group(summary, _render_winners(progress), *_render_notes(progress))


def format_summary(progress: Progress, command: str | None = None) -> str:
    subject = f"{progress.study}, {command}" if command else progress.study
    if not progress.objectives:
        return f"{subject}: no search"
    ended_count = sum(objective.ended_count for objective in progress.objectives)
    total_count = sum(objective.spec.trial_count for objective in progress.objectives)
    unit = "trials" if _is_search(progress) else "runs"
    summary = f"{subject}: {progress.state}, {ended_count} of {total_count} {unit}"
    if progress.have_trials_ended:
        return summary
    remaining_seconds = progress.estimate_remaining_seconds()
    if remaining_seconds:
        summary += f", about {format_duration(remaining_seconds)} left"
    return summary


def list_activities(progress: Progress) -> list[str]:
    """Return one line for each running trial."""
    if progress.have_trials_ended:
        return ["scoring and saving the results"]
    warm_start_runs = [run for run in progress.warm_start_runs if run.state.is_active]
    if warm_start_runs:
        return [f"{run.name} at epoch {run.epoch_count}" for run in warm_start_runs]
    activities = [
        f"{run.name} at epoch {run.epoch_count}/{objective.spec.epoch_count}"
        for objective in progress.objectives
        for run in objective.runs
        if run.state is TrialState.RUNNING
    ]
    return activities[:MAX_ACTIVITY_COUNT]


def _is_search(progress: Progress) -> bool:
    return any(objective.selection for objective in progress.objectives)


def _get_winner_label(progress: Progress) -> str:
    return "winner" if progress.have_trials_ended else "leader"


def _render_run_counts(progress: Progress) -> Table:
    table = create_table("objective", "runs")
    for objective in progress.objectives:
        table.add_row(objective.spec.objective, _format_counts(objective, progress.is_abandoned))
    return table


def _render_winners(progress: Progress) -> Table:
    winner_label = _get_winner_label(progress)
    metric_header = f"val {METRICS[progress.objectives[0].spec.metric].title}"
    table = create_table(
        "objective", "trials", winner_label, metric_header, "val acc.", "epoch", "values"
    )
    for column in table.columns:
        column.no_wrap = column.header in ("objective", metric_header)
    for objective in progress.objectives:
        cells = [objective.spec.objective, _format_counts(objective, progress.is_abandoned)]
        winner = objective.winner
        if winner:
            cells += [f"{winner.number:03}", format_tuned_metric(winner), f"{winner.accuracy:.2%}"]
            cells += [_format_best_epoch(winner), winner.format_values(objective.spec.space)]
        table.add_row(*cells)
    return table


def _format_best_epoch(run: Run) -> str:
    if run.best_epoch_number is None:
        return ""
    return f"{run.best_epoch_number}/{run.epoch_count}"


def _render_notes(progress: Progress) -> list[Text]:
    notes = []
    winners = progress.winners.values()
    if any(map(has_balanced_accuracy, winners)):
        legend = "± standard error; accuracy is balanced over classes; epoch is best/trained"
        notes.append(Text(legend, "dim"))
    elif winners:
        notes.append(Text("Release 0.1.0 began this search, so accuracy is not balanced.", "dim"))
    for objective in progress.objectives:
        notes += [Text(note, "dim") for note in _describe_selection(objective)]
        caveat = objective.selection.caveat if objective.selection else ""
        if not caveat or not objective.ended_count:
            continue
        if objective.winner:
            subject = f"{objective.winner.name} is"
        else:
            subject = f"{objective.spec.objective} has no {_get_winner_label(progress)}:"
        notes.append(Text(f"{subject} {caveat}.", "yellow"))
    return notes


def _describe_selection(objective: ObjectiveProgress) -> list[str]:
    spec, selection, notes = objective.spec, objective.selection, []
    if spec.revision > 1:
        notes.append(f"{spec.objective} is at revision {spec.revision} of its code.")
    if selection and selection.winner in selection.seed_means:
        assert selection.winner
        metric, mean = METRICS[spec.metric], selection.seed_means[selection.winner]
        notes.append(
            f"{selection.winner.name} leads {len(selection.seed_means)} trials over "
            f"{mean.seed_count} seeds, with a mean {metric.title} of "
            f"{metric.convert_utility(mean.utility):.2%}."
        )
    return notes


def _format_counts(objective: ObjectiveProgress, is_abandoned: bool) -> str:
    counts = objective.state_counts
    if is_abandoned:
        active_count = counts.pop(TrialState.RUNNING, 0) + counts.pop(TrialState.WAITING, 0)
        counts[TrialState.INTERRUPTED] += active_count
    parts = [f"{objective.ended_count}/{objective.spec.trial_count}"]
    for state in TrialState:
        if counts[state] and state not in (TrialState.RUNNING, TrialState.COMPLETED):
            parts.append(f"{counts[state]} {state}")
    return ", ".join(parts)
