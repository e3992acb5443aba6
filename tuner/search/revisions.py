"""An objective's revisions: one separate search for each version of its code and embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tuner.config.spaces import get_parameters, is_setup_key
from tuner.config.study import Study
from tuner.core.search_spec import SearchSpec
from tuner.core.trial import Trial
from tuner.data.arrays import TrainingData
from tuner.search.compatibility import compute_dependency_fingerprint
from tuner.storage.trial_repository import TrialRepository

# The record's attribute with each revision's spec, as it was when another revision replaced it.
SUPERSEDED_ATTRIBUTE = "superseded_goals"


def select_revisions(
    study: Study,
    data: TrainingData,
    repository: TrialRepository,
    on_message: Callable[[str], None],
) -> list[SearchSpec]:
    """Return each stored objective's spec, for the revision that its current code belongs to."""
    storage = repository.storage
    superseded = dict(storage.attributes.get(SUPERSEDED_ATTRIBUTE, {}))
    selected_specs = []
    for spec in map(SearchSpec.deserialize, storage.attributes.get("goals", [])):
        selected = spec
        if spec.objective in study.objectives:
            earlier_specs = list(map(SearchSpec.deserialize, superseded.values()))
            selected = _select_revision(study, data, spec, earlier_specs, repository.trials)
        if selected.revision != spec.revision:
            is_resumed = _get_revision_key(selected) in superseded
            on_message(_describe_change(spec, selected, is_resumed))
            superseded[_get_revision_key(spec)] = spec.serialize()
            storage.set_attribute(SUPERSEDED_ATTRIBUTE, dict(superseded))
        selected_specs.append(selected)
    return selected_specs


def _select_revision(
    study: Study,
    data: TrainingData,
    spec: SearchSpec,
    earlier_specs: Sequence[SearchSpec],
    trials: Sequence[Trial],
) -> SearchSpec:
    fingerprint = compute_dependency_fingerprint(spec.objective, data)
    revisions = [spec, *(each for each in earlier_specs if each.objective == spec.objective)]
    for revision in revisions:
        if revision.dependency_fingerprint == fingerprint:
            return revision
    own_trials = [trial for trial in trials if spec.has_run(trial)]
    stored_names = {name for name in spec.space if not is_setup_key(name)}
    has_same_parameters = stored_names == set(get_parameters(spec.objective, study))
    has_results = any(trial.epoch_count or trial.state.is_final for trial in own_trials)
    # Trials that failed before their first epoch are retried with the corrected code.
    if not own_trials or (has_same_parameters and not has_results):
        return spec
    return replace(spec, revision=1 + max(each.revision for each in revisions))


def _get_revision_key(spec: SearchSpec) -> str:
    return f"{spec.objective} {spec.revision}"


def _describe_change(previous: SearchSpec, selected: SearchSpec, is_resumed: bool) -> str:
    action = "resumes" if is_resumed else "starts"
    return (
        f"The code or label embeddings of {selected.objective} changed, so it {action} revision "
        f"{selected.revision}. The trials of revision {previous.revision} stay in MLflow, and no "
        "longer count."
    )
