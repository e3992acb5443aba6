"""Export each objective's winner as a config, `OBJECTIVE.yaml`, and a model, `OBJECTIVE/`.

Any other trial is exported under its own name, as `OBJECTIVE-003.yaml` and `OBJECTIVE-003/`.
"""

import filecmp
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tuner.atomic_io import TEMPORARY_SUFFIX, write_atomically
from tuner.config.metrics import METRICS
from tuner.config.objective_names import strip_label
from tuner.core.progress import ObjectiveProgress
from tuner.core.run import Run
from tuner.core.watcher import Watcher
from tuner.errors import BadInput, Unfinished
from tuner.reports.output import (
    back_up_paths,
    is_occupied,
    reject_foreign_paths,
    translate_write_errors,
)
from tuner.tracking import pyfunc
from tuner.tracking.reader import TrackedStudy
from tuner.tracking.registry import register_model
from tuner.workflows.trial_model import get_or_train_model_run
from tuner.workflows.trials import find_trial

CONFIG_HEADER = re.compile(rb"# \S+-\d+, the best of \d+ trials\.")


class ExportEntry(NamedTuple):
    """`name` is that of its files. `model_run` is the trial, or the run that retrained it."""

    name: str
    trial: Run
    model_run: Run
    comments: list[str]


def export_winners(
    study: TrackedStudy,
    output_directory: Path,
    watcher: Watcher | None = None,
    registered_name: str | None = None,
) -> dict[str, Path]:
    """Return the path of each objective's config. `watcher` is told of every backup.

    All files are written to a staging directory first and then renamed, so a failed write leaves
    `output_directory` as it was.
    """
    winners = study.progress.winners
    if not winners:
        reasons = {each.selection.reason for each in study.progress.objectives if each.selection}
        reason = "; ".join(sorted(reasons)) or "it has no search"
        raise Unfinished(f"'{study.name}' has no winner: {reason}.")
    entries = [
        ExportEntry(each.spec.objective, each.winner, each.winner, _describe_winner(each))
        for each in study.progress.objectives
        if each.winner
    ]
    unevaluated_names = [winner.name for winner in winners.values() if not winner.test_metrics]
    if registered_name and unevaluated_names:
        raise Unfinished(
            f"--register: there is no model yet of {', '.join(unevaluated_names)}. 'search' saves "
            "each winner's model when it ends."
        )
    watcher = watcher or Watcher()
    _write_entries(study, entries, output_directory, watcher, replaces_winners=True)
    if registered_name:
        _register_entries(study, entries, registered_name, watcher)
    return {objective: output_directory / f"{objective}.yaml" for objective in winners}


def export_trial(
    study: TrackedStudy,
    name: str,
    output_directory: Path,
    watcher: Watcher,
    registered_name: str | None = None,
) -> Path:
    """Return the path of the config. The directory's other configs stay as they are."""
    trial = find_trial(study, name)
    with translate_write_errors(output_directory):  # Before any training.
        output_directory.mkdir(parents=True, exist_ok=True)
        _find_exported_configs(study, output_directory)
    run = get_or_train_model_run(study, trial, watcher)
    metric = METRICS[run.metric]
    comments = [
        f"{trial.name}, {trial.state} in the search.",
        f"Trained in full, it has validation {metric.title} "
        f"{metric.convert_utility(run.utility):.4f} at accuracy {run.accuracy:.4f}.",
    ]
    entry = ExportEntry(trial.name, trial, run, comments)
    _write_entries(study, [entry], output_directory, watcher, replaces_winners=False)
    if registered_name:
        _register_entries(study, [entry], registered_name, watcher)
    return output_directory / f"{trial.name}.yaml"


def _register_entries(
    study: TrackedStudy, entries: list[ExportEntry], name: str, watcher: Watcher
) -> None:
    for entry in entries:
        version, alias = register_model(study.store, name, entry.name, entry.model_run)
        watcher.on_message(
            f"Registered {entry.trial.name} as version {version}: models:/{name}@{alias}"
        )


def _write_entries(
    study: TrackedStudy,
    entries: list[ExportEntry],
    output_directory: Path,
    watcher: Watcher,
    replaces_winners: bool,
) -> None:
    """With `replaces_winners`, an earlier winner that is not in `entries` is backed up."""
    with translate_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
        exported = _find_exported_configs(study, output_directory)
        names = [entry.name for entry in entries]
        if replaces_winners:
            names += [name for name, objective in exported.items() if name == objective]
        with tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".", output_directory) as temporary:
            staging_directory = Path(temporary)
            for entry in entries:
                _stage_entry(study, entry, staging_directory)
            _check_destinations(staging_directory, output_directory, list(exported))
            for name in dict.fromkeys(names):
                _install_entry(name, staging_directory, output_directory, watcher.on_message)


def _find_exported_configs(study: TrackedStudy, directory: Path) -> dict[str, str]:
    """Return each exported config's objective, by the file's stem. All must be of `study`."""
    run_ids = [run.run_id for run in study.runs]
    objectives = {}
    for path in sorted(directory.glob("*.yaml")):
        config = _read_exported_config(path)
        if config is None:
            continue
        study_name = str(config.get("name", study.name))
        if study_name != study.name and config.get("source_run") not in run_ids:
            raise BadInput(
                f"{path} was exported from the study '{study_name}', and 'train' would take it "
                f"together with the configs of '{study.name}'. Choose another output directory."
            )
        objectives[path.stem] = config["objective"]
    return objectives


def _read_exported_config(path: Path) -> dict[str, Any] | None:
    """Return the content of a config that `export` wrote to `path`, edited or not; else None."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    try:
        config = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError):
        return None
    if not isinstance(config, dict) or "objective" not in config:
        return None
    is_trial = content.startswith(f"# {path.stem}, ".encode())
    if config["objective"] != path.stem and not is_trial:
        return None
    if "source_run" in config or CONFIG_HEADER.match(content):
        return config
    return None


def _stage_entry(study: TrackedStudy, entry: ExportEntry, directory: Path) -> None:
    write_atomically(directory / f"{entry.name}.yaml", _format_config(study, entry).encode())
    if entry.model_run.test_metrics:
        _copy_artifact(study, entry.model_run, "model", directory / entry.name)
    if "code" in entry.model_run.tags:
        _copy_artifact(study, entry.model_run, "code", directory / entry.name / "code")


def _copy_artifact(study: TrackedStudy, run: Run, artifact: str, destination: Path) -> None:
    """MLflow does not write to `destination` itself, since its errors would hide a full disk."""
    with tempfile.TemporaryDirectory() as download_directory:
        source = study.download_artifact(run, artifact, Path(download_directory))
        for name in _list_files(source):
            write_atomically(destination / name, (source / name).read_bytes())


def _describe_winner(progress: ObjectiveProgress) -> list[str]:
    winner, selection = progress.winner, progress.selection
    assert winner
    assert selection
    comments = [
        f"{winner.name}, the best of {progress.ended_count} trials.",
        f"Validation {METRICS[winner.metric].title} {winner.metric_value:.4f} at accuracy "
        f"{winner.accuracy:.4f}; the accuracy floor is {selection.accuracy_floor:.4f}.",
    ]
    if selection.seed_count > 1:
        comments.append(f"It was selected on its means over {selection.seed_count} seeds.")
    if selection.caveat:
        comments.append(f"This winner is {selection.caveat}.")
    return comments


def _format_config(study: TrackedStudy, entry: ExportEntry) -> str:
    recipe, objective = study.load_recipe(entry.trial), entry.trial.objective
    changes: dict[str, Any] = {"source_data": study.parent_runs[objective].tags["data"]}
    if recipe.plugin_paths:
        factory_paths = [recipe.factory_path] if recipe.factory_path else []
        filename = Path(recipe.plugin_paths[0]).name
        changes["code"] = [f"{entry.name}/code/{filename}", *factory_paths]
    header = "".join(f"# {comment}\n" for comment in entry.comments)
    return header + recipe.model_copy(update=changes).to_yaml()


def _check_destinations(
    staging_directory: Path, output_directory: Path, exported_stems: list[str]
) -> None:
    foreign_paths = []
    for staged_path in sorted(staging_directory.iterdir()):
        path = output_directory / staged_path.name
        if not is_occupied(path) or _is_current(path, staged_path):
            continue
        if staged_path.is_file():
            is_replaceable = path.stem in exported_stems
        elif path.is_dir() and not any(path.iterdir()):
            is_replaceable = True
        else:
            is_replaceable = _is_exported_model(path, path.name in exported_stems)
        if not is_replaceable:
            foreign_paths.append(path)
    reject_foreign_paths(foreign_paths)


def _install_entry(
    stem: str,
    staging_directory: Path,
    output_directory: Path,
    on_message: Callable[[str], None],
) -> None:
    """Back up the entry's outdated config and model, then rename the staged ones."""
    config_name = f"{stem}.yaml"
    changed_names = [
        name
        for name in (stem, config_name)
        if not _is_current(output_directory / name, staging_directory / name)
    ]
    outdated_paths = []
    config_path, model_path = output_directory / config_name, output_directory / stem
    if config_name in changed_names and config_path.exists():
        outdated_paths.append(config_path)
    if stem in changed_names and _is_exported_model(model_path, config_path.exists()):
        outdated_paths.append(model_path)
    back_up_paths(outdated_paths, on_message)
    for name in changed_names:
        if (staging_directory / name).exists():
            (staging_directory / name).rename(output_directory / name)


def _is_exported_model(directory: Path, has_exported_config: bool) -> bool:
    """Whether `export` wrote `directory`. For an unscored winner, it writes only `code/`."""
    mlmodel_path = directory / "MLmodel"
    if mlmodel_path.is_file():
        return pyfunc.__name__.encode() in mlmodel_path.read_bytes()
    code_path = directory / "code" / f"{strip_label(directory.name)}.py"
    return has_exported_config and code_path.is_file()


def _is_current(path: Path, staged_path: Path) -> bool:
    """Whether `path` has the content of `staged_path`. A directory may hold other files too."""
    if staged_path.is_file():
        return path.is_file() and filecmp.cmp(path, staged_path, shallow=False)
    if (
        not staged_path.exists()
        or (path / "MLmodel").exists() != (staged_path / "MLmodel").exists()
    ):
        return False
    return all(_is_current(path / name, staged_path / name) for name in _list_files(staged_path))


def _list_files(directory: Path) -> list[Path]:
    return [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
