"""The `trials` command: a search's trials as a table, with each objective's Pareto front."""

import pandas as pd

from tuner.config.values import SYMBOLS, get_value_sort_key
from tuner.core.run import Run
from tuner.core.selection import get_pareto_front
from tuner.core.state import TrialState
from tuner.errors import BadInput, format_choices, truncate_text
from tuner.reports.dataframe import create_runs_dataframe
from tuner.tracking.reader import TrackedStudy


def list_trials(
    study: TrackedStudy, objective: str | None, sort: str | None, pareto_only: bool
) -> pd.DataFrame:
    """`sort` is a column, with the prefix `-` for descending order."""
    progress = study.progress
    if objective is not None and objective not in study.specs:
        choices = format_choices(objective, study.specs)
        raise BadInput(f"--objective: '{study.name}' has no '{objective}'. {choices}")
    objectives = [each for each in progress.objectives if objective in (None, each.spec.objective)]
    runs = [run for each in objectives for run in sorted(each.runs, key=lambda run: run.number)]
    if not runs:
        return pd.DataFrame()
    front = {run for each in objectives for run in get_pareto_front(each.runs)}
    table = create_runs_dataframe(runs, [progress])
    table = table.rename(columns={name: f"{name}_parameter" for name in ("pareto", "reason")})
    table.insert(table.columns.get_loc("winner") + 1, "pareto", [run in front for run in runs])
    table.insert(table.columns.get_loc("run_id"), "reason", [run.reason for run in runs])
    if progress.is_abandoned:
        table.loc[[run.state.is_active for run in runs], "outcome"] = TrialState.INTERRUPTED.value
    if pareto_only:
        table = table[table["pareto"]]
    if sort is not None:
        table = _sort_table(table, sort)
    return table.reset_index(drop=True)


def find_trial(study: TrackedStudy, name: str) -> Run:
    for trial in study.get_runs("trial"):
        if trial.name == name:
            return trial
    for trial in study.superseded_runs:
        if trial.name == name:
            raise BadInput(
                f"{name} belongs to revision {trial.revision} of {trial.objective}, whose code has "
                "changed since. Restore that code, and run 'search' to return to that revision."
            )
    raise BadInput(
        f"'{study.name}' has no trial '{truncate_text(name)}'. 'ood-tuner trials' lists the names."
    )


def _sort_table(table: pd.DataFrame, sort: str) -> pd.DataFrame:
    names_by_symbol = {symbol: name for name, symbol in SYMBOLS.items()}
    column = sort.removeprefix("-")
    column = names_by_symbol.get(column, column)
    if column not in table:
        names = [name for name in table if "/" not in name]
        raise BadInput(
            f"--sort: no column '{truncate_text(column)}'. {format_choices(column, names)}"
        )
    is_ascending = not sort.startswith("-")
    return table.sort_values(column, ascending=is_ascending, kind="stable", key=_get_sort_keys)


def _get_sort_keys(column: pd.Series) -> pd.Series:
    """Objectives may have a parameter of one name, with numbers in one and strings in another."""
    if column.dtype != object or len(set(map(type, column.dropna()))) < 2:
        return column
    return column.map(get_value_sort_key, na_action="ignore")
