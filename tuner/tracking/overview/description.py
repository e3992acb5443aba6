"""The experiment's description: the standings, with links to the winners, views and report."""

import re
from typing import TYPE_CHECKING

from tuner.config.metrics import DEFAULT_METRIC, METRICS
from tuner.core.progress import ObjectiveProgress
from tuner.tracking.overview.links import format_run_fragment
from tuner.tracking.overview.views import VIEW_NAMES, format_view_fragment, list_view_keys
from tuner.tracking.reader import TrackedStudy
from tuner.tracking.store import Store

if TYPE_CHECKING:
    from mlflow import entities

DESCRIPTION_TAG = "mlflow.note.content"
# The user's own text, before and after these, is kept.
START_MARKER, END_MARKER = "<!-- ood-tuner: generated -->", "<!-- ood-tuner: end -->"
GENERATED_PATTERN = re.compile(f"{START_MARKER}.*?{END_MARKER}", re.DOTALL)
# Older servers allow a tag 5,000 characters.
MAX_TABLE_LENGTH = 4000
REPORT_FILTER = "tags.role = 'report' and attributes.status = 'FINISHED'"
# An underscore between two letters or digits is not markup.
MARKUP_PATTERN = re.compile(r"[^\w =.,'%()+-]|(?<![^\W_])_|_(?![^\W_])")


def update_description(study: TrackedStudy) -> None:
    client = study.store.client
    sections = [START_MARKER, _format_links(study), _format_standings(study), END_MARKER]
    generated = "\n\n".join(filter(None, sections))
    current = client.get_experiment(study.experiment_id).tags.get(DESCRIPTION_TAG, "")
    description, match_count = GENERATED_PATTERN.subn(lambda _: generated, current, count=1)
    if not match_count:
        description = f"{current}\n\n{generated}".lstrip("\n")
    if description != current:
        client.set_experiment_tag(study.experiment_id, DESCRIPTION_TAG, description)


def remove_standings(store: Store, experiment: "entities.Experiment") -> None:
    description, match_count = GENERATED_PATTERN.subn("", experiment.tags.get(DESCRIPTION_TAG, ""))
    if match_count:
        store.client.set_experiment_tag(
            experiment.experiment_id, DESCRIPTION_TAG, description.strip()
        )


def _format_links(study: TrackedStudy) -> str:
    experiment_id = study.experiment_id
    fragments = {}
    for key in list_view_keys(study):
        fragments[VIEW_NAMES[key]] = format_view_fragment(experiment_id, key)
        if key == "winners":
            # A run's own page has its curves last, below a bar for each test metric.
            curves_fragment = format_view_fragment(experiment_id, key, shows_charts=True)
            fragments["Winners' curves"] = curves_fragment
    for run in study.store.client.search_runs([experiment_id], REPORT_FILTER, max_results=1):
        tab = "artifacts/index.html"
        fragments["Report"] = format_run_fragment(experiment_id, run.info.run_id, tab)
    return " · ".join(f"[{name}]({fragment})" for name, fragment in fragments.items())


def _format_standings(study: TrackedStudy) -> str:
    objectives = sorted(study.progress.objectives, key=_get_rank_key)
    if not objectives:
        return ""
    metric_names = list(dict.fromkeys([objectives[0].spec.metric, DEFAULT_METRIC]))
    headers = ["Objective", "Trials", "Winner"]
    headers += [f"Val {METRICS[name].title}" for name in metric_names]
    headers += ["Val accuracy", "Values"]
    table = _format_row(headers) + "|---" * len(headers) + "|\n"
    for index, objective in enumerate(objectives):
        cells = _format_cells(study.experiment_id, objective)
        row = _format_row(cells + [""] * (len(headers) - len(cells)))
        if len(table + row) > MAX_TABLE_LENGTH:
            return f"{table}\nAnd {len(objectives) - index} more objectives."
        table += row
    return table.rstrip()


def _format_cells(experiment_id: str, objective: ObjectiveProgress) -> list[str]:
    spec, winner = objective.spec, objective.winner
    assert objective.selection
    caveat = _escape_text(objective.selection.caveat)
    cells = [_escape_text(spec.title), f"{objective.ended_count}/{spec.trial_count}"]
    if not winner:
        return [*cells, caveat]
    fragment = format_run_fragment(experiment_id, winner.run_id, "model-metrics")
    link = f"[{_escape_text(winner.name)}]({fragment})"
    cells.append(f"{link}, {caveat}" if caveat else link)
    values = {spec.metric: winner.metric_value, "auroc": winner.auroc, "accuracy": winner.accuracy}
    cells += [f"{value:.2%}" for value in values.values()]
    return [*cells, _escape_text(winner.format_values(spec.space))]


def _get_rank_key(objective: ObjectiveProgress) -> float:
    return -objective.winner.utility if objective.winner else 1


def _format_row(cells: list[str]) -> str:
    """MLflow's table cells have no padding, so each ends in an em space."""
    return f"| {'&emsp; | '.join(cells)} |\n"


def _escape_text(text: str) -> str:
    """As character references, since MLflow's Markdown has no escape for `<`."""
    return MARKUP_PATTERN.sub(lambda match: f"&#{ord(match[0])};", text)
