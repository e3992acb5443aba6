"""The table of the settings in which several studies differ."""

from collections.abc import Sequence

from tuner.reports.analysis.results import StudyResults
from tuner.reports.analysis.settings import get_setting_objective, list_settings
from tuner.reports.tables.table import Cell, Table


def create_settings_table(studies: Sequence[StudyResults]) -> Table:
    settings = {each: list_settings(each.study, each.setup) for each in studies if each.setup}
    table = Table(
        "differing_settings",
        "The settings that differ",
        "From each study's latest search, or else its final training. Data sets are compared by "
        "name or path. An objective's settings are compared among the studies that have it.",
        ["Setting"],
        [results.name for results in settings],
    )
    for key in dict.fromkeys(key for each in settings.values() for key in each):
        objective = get_setting_objective(key)
        values = {
            results: each.get(key, "not set")
            for results, each in settings.items()
            if objective is None or objective in results.objectives
        }
        if len(set(values.values())) > 1:
            table.add_row([key], [Cell(values.get(each, "not searched")) for each in settings])
    return table
