"""The `status` command: a study's search, with any unfinished `train` or `sweep`."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner.config.metrics import METRICS
from tuner.core.progress import Progress
from tuner.core.run import Run
from tuner.tracking.reader import TrackedStudy

COMMANDS_BY_ROLE = {"final": "train", "sweep": "sweep", "export": "export"}
HEADERS = ("objective", "trials", "best trial", "val metric", "val accuracy", "values")


@dataclass(frozen=True)
class StudyStatus(Progress):
    """The inherited fields describe the search. `commands` is keyed by `train` or `sweep`."""

    commands: dict[str, Progress] = field(default_factory=dict)

    @property
    def search(self) -> Progress:
        return Progress(self.study, self.objectives, self.warm_start_runs, self.is_abandoned)

    @property
    def state(self) -> str:
        return "running" if self._get_running_commands() else self.search.state

    def __repr__(self) -> str:
        lines = [self._format_summary()]
        for objective, trials, *winner in self._list_rows():
            details = "{}: val {}, val accuracy {} ({})".format(*winner) if winner else ""
            lines.append(f"  {objective}, {trials} trials. {details}".rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [_format_html_row("th", HEADERS)]
        rows += [_format_html_row("td", cells) for cells in self._list_rows()]
        caption = f"<caption>{html.escape(self._format_summary())}</caption>"
        return f"<table>{caption}{''.join(rows)}</table>"

    def to_json(self) -> dict[str, Any]:
        content = super().to_json()
        remaining_times = [
            each.estimate_remaining_seconds() for each in self._get_running_commands()
        ]
        if remaining_times:
            remaining_times.append(content["seconds_left"])
            content["seconds_left"] = max(filter(None, remaining_times), default=None)
        content["search_state"] = self.search.state
        content["commands"] = {name: progress.to_json() for name, progress in self.commands.items()}
        return content

    def _format_summary(self) -> str:
        commands = [f"{name} {progress.state}" for name, progress in self.commands.items()]
        return f"{self.study}: {', '.join([self.search.state, *commands])}"

    def _list_rows(self) -> list[list[str]]:
        """The cells under `HEADERS`. An objective without a leader has only the first two."""
        rows = []
        for each in self.objectives:
            cells = [each.spec.objective, f"{each.ended_count}/{each.spec.trial_count}"]
            if each.winner:
                cells += [
                    each.winner.name,
                    _format_metric(each.winner),
                    f"{each.winner.accuracy:.2%}",
                ]
                cells.append(each.winner.format_values(each.spec.space))
            rows.append(cells)
        return rows

    def _get_running_commands(self) -> list[Progress]:
        return [progress for progress in self.commands.values() if progress.state != "stopped"]


class StatusList(list[StudyStatus]):
    """A notebook shows it as one table for each study."""

    def _repr_html_(self) -> str:
        return "".join(status._repr_html_() for status in self) or "No studies."


def _format_metric(run: Run) -> str:
    metric = METRICS[run.metric]
    return f"{metric.title} {metric.convert_utility(run.utility):.2%}"


def _format_html_row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"


def get_study_status(study: TrackedStudy) -> StudyStatus:
    search = study.progress
    commands = {COMMANDS_BY_ROLE[role]: each for role, each in study.fixed_progress.items()}
    return StudyStatus(
        search.study, search.objectives, search.warm_start_runs, search.is_abandoned, commands
    )
