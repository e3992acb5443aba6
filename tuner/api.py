"""Each command as a function. They raise `BadInput` for invalid input, and `Unfinished` otherwise.

Heavy libraries are imported inside the functions, so that each call loads only what it needs.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.config.overrides import Overrides, format_overrides
from tuner.core.progress import Progress
from tuner.core.watcher import Watcher
from tuner.errors import BadInput, Unfinished
from tuner.tracking.reader import list_study_names, read_study
from tuner.tracking.store import Store
from tuner.workflows.status import StatusList, StudyStatus, get_study_status

if TYPE_CHECKING:
    from pandas import DataFrame

    from tuner.evaluation.loaded_model import LoadedModel
    from tuner.jobs.client import Job
    from tuner.jobs.submission import Submitter
    from tuner.tracking.ui import UiServer
    from tuner.workflows.deletion import Deletion
    from tuner.workflows.estimate import Estimate
    from tuner.workflows.scoring import Scores

__all__ = [
    "BadInput",
    "Unfinished",
    "Watcher",
    "catalogue",
    "check",
    "debug",
    "delete",
    "export",
    "init",
    "load_model",
    "logs",
    "report",
    "results",
    "score",
    "search",
    "status",
    "stop",
    "submit",
    "submit_sweep",
    "submit_train",
    "sweep",
    "train",
    "trials",
    "ui",
]

type StrPath = str | Path
type StudyInput = StrPath | Mapping[str, Any]


def init(
    in_distribution: StrPath | None = None, *ood: StrPath, output: StrPath = "study.yaml"
) -> Path:
    """Write a commented study file. All of `ood` are test sets, and the first is the outliers."""
    from tuner.config.template import write_template

    sources = [str(source) for source in (in_distribution, *ood) if source is not None]
    path = Path(output).expanduser()
    write_template(path, sources)
    return path


def check(
    study: StudyInput,
    overrides: Overrides = (),
    *,
    run_code: bool = False,
    watcher: Watcher | None = None,
) -> "Estimate":
    """Read a study and its data, time a few steps, and estimate the cost of its search.

    The study's `code` files are executed only with `run_code`.
    """
    from tuner.workflows.study_input import open_study

    watcher = watcher or Watcher()
    with open_study(study, overrides, run_code=run_code) as config:
        from tuner.workflows.estimate import check_study

        return check_study(config, run_code, watcher)


def search(
    study: StudyInput,
    overrides: Overrides = (),
    *,
    store: StrPath | None = None,
    watcher: Watcher | None = None,
) -> "DataFrame":
    """Run, resume or extend the search of a study. Returns its trials."""
    start_time = time.monotonic()  # `search.budget` includes the imports.

    from tuner.workflows.study_input import open_study

    watcher, opened_store = watcher or Watcher(), Store(store)
    with open_study(study, overrides, store=opened_store) as config:
        for warning in config.get_warnings():
            watcher.on_message(warning)

        from tuner.workflows.search import run_search

        progress = run_search(config, opened_store, watcher, start_time)
        return _finish_command([progress], watcher)


def debug(
    study: StudyInput,
    target: str,
    overrides: Overrides = (),
    *,
    epochs: int | None = None,
    store: StrPath | None = None,
    watcher: Watcher | None = None,
) -> "DataFrame":
    """Train an objective's published values, or a trial's values, in this process.

    Nothing is stored, and an exception of the loss propagates. Returns one row per epoch.
    """
    from tuner.workflows.debug import run_debug_trial
    from tuner.workflows.study_input import open_study

    with open_study(study, overrides) as config:
        return run_debug_trial(config, target, epochs, Store(store), watcher or Watcher())


def trials(
    name: str,
    *,
    objective: str | None = None,
    sort: str | None = None,
    pareto: bool = False,
    store: StrPath | None = None,
) -> "DataFrame":
    """Return a search's trials. `sort` is a column, with the prefix `-` for descending order."""
    from tuner.tracking.direct_reader import read_study_directly
    from tuner.workflows.trials import list_trials

    return list_trials(read_study_directly(Store(store), name), objective, sort, pareto)


def delete(
    name: str,
    *,
    confirm: Callable[["Deletion"], bool] | None = None,
    store: StrPath | None = None,
) -> "Deletion | None":
    """Delete a study permanently, unless `confirm` returns False; the result is then None."""
    from tuner.workflows.deletion import delete_study

    return delete_study(Store(store), name, confirm or (lambda _: True))


def results(name: str, *, store: StrPath | None = None) -> "DataFrame":
    """Return every tracked run of a study: trials, sweep runs and final runs."""
    from tuner.reports.dataframe import create_runs_dataframe

    study = read_study(Store(store), name)
    return create_runs_dataframe(study.runs, [study.progress])


def status(name: str | None = None, *, store: StrPath | None = None) -> list[StudyStatus]:
    """Return the progress of one study, or of every study."""
    opened_store = Store(store)
    names = [name] if name else list_study_names(opened_store)
    return StatusList(get_study_status(read_study(opened_store, name)) for name in names)


def ui(port: int = 5000, *, store: StrPath | None = None) -> "UiServer":
    """Start the MLflow UI on the loopback interface. The caller must terminate the process."""
    from tuner.tracking.ui import start_server

    return start_server(Store(store), port)


def export(
    name: str,
    output: StrPath,
    *,
    trial: str | None = None,
    register: str | None = None,
    store: StrPath | None = None,
    watcher: Watcher | None = None,
) -> dict[str, Path]:
    """Write each winner's config and model into `output`, and return the configs by objective.

    With `trial`, write that trial's instead, under its name. It is trained if it has no model.
    With `register`, each model also becomes a version of that name in MLflow's model registry.
    """
    from tuner.tracking.registry import check_model_name
    from tuner.workflows.export import export_trial, export_winners

    if register is not None:
        check_model_name(register)
    study, output_directory = read_study(Store(store), name), Path(output).expanduser()
    if trial is None:
        return export_winners(study, output_directory, watcher, register)
    return {trial: export_trial(study, trial, output_directory, watcher or Watcher(), register)}


def train(
    configs: StrPath | Sequence[StrPath],
    seeds: int = 3,
    overrides: Overrides = (),
    *,
    store: StrPath | None = None,
    watcher: Watcher | None = None,
) -> "DataFrame":
    """Train exported configs, or directories of them, with `seeds` new seeds each."""
    from tuner.workflows.final_training import run_final_training

    watcher = watcher or Watcher()
    overrides = format_overrides(overrides)
    batches = run_final_training(_to_paths(configs), seeds, overrides, Store(store), watcher)
    return _finish_command(batches, watcher)


def sweep(
    name: str,
    objective: str,
    parameter: str,
    *,
    points: int = 7,
    seeds: int = 3,
    values: Sequence[float | str] = (),
    store: StrPath | None = None,
    watcher: Watcher | None = None,
) -> "DataFrame":
    """Vary one parameter over its range, or over `values`, with the others at the winner's."""
    from tuner.workflows.sweep import run_sweep

    watcher = watcher or Watcher()
    study = read_study(Store(store), name)
    progress = run_sweep(study, objective, parameter, points, seeds, values, watcher)
    return _finish_command([progress], watcher)


def report(
    names: str | Sequence[str],
    output: StrPath,
    *,
    store: StrPath | None = None,
    watcher: Watcher | None = None,
) -> Path:
    """Write the tables, the figures and the page of the named studies. Returns the page's path."""
    opened_store = Store(store)
    unique_names = [names] if isinstance(names, str) else dict.fromkeys(names)
    studies = [read_study(opened_store, name) for name in unique_names]

    from tuner.reports.report import write_report
    from tuner.tracking.overview.update import link_report

    page_path = write_report(studies, Path(output).expanduser(), watcher)
    for study in studies:
        link_report(study)
    return page_path


def score(
    model: StrPath, images: StrPath | Sequence[StrPath], *, store: StrPath | None = None
) -> "Scores":
    """Score image files, or directories of them. `model` is a run id or a model directory."""
    from tuner.workflows.scoring import score_images

    return score_images(str(model), _to_paths(images), Store(store))


def load_model(model: StrPath, *, store: StrPath | None = None) -> "LoadedModel":
    """Load a model as a torch module with its preprocessing. `model` is as for `score`."""
    from tuner.evaluation.loaded_model import LoadedModel
    from tuner.workflows.scoring import load_exported_model

    return LoadedModel(load_exported_model(str(model), Store(store)))


def submit(
    study: StudyInput,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    store: str | None = None,
    watcher: Watcher | None = None,
) -> "Job":
    """Submit `search` as a job to the dashboard at `address`. `store` is on the head node."""
    from tuner.workflows.study_input import open_study

    with open_study(study, overrides, submitted=True) as config:
        return _create_submitter(address, store, watcher).submit_search(config)


def submit_train(
    configs: StrPath | Sequence[StrPath],
    seeds: int = 3,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    store: str | None = None,
    watcher: Watcher | None = None,
) -> "Job":
    """Submit `train` as a job."""
    return _create_submitter(address, store, watcher).submit_training(
        _to_paths(configs), seeds, format_overrides(overrides)
    )


def submit_sweep(
    name: str,
    objective: str,
    parameter: str,
    *,
    points: int = 7,
    seeds: int = 3,
    values: Sequence[float | str] = (),
    address: str | None = None,
    store: str | None = None,
    watcher: Watcher | None = None,
) -> "Job":
    """Submit `sweep` as a job."""
    submitter = _create_submitter(address, store, watcher)
    return submitter.submit_sweep(name, objective, parameter, points, seeds, values)


def logs(
    name: str | None = None, *, follow: bool = False, address: str | None = None
) -> Iterator[str]:
    """Yield a job's output in chunks. `name` is its id or its study; by default, the latest."""
    from tuner.jobs.client import JobClient

    return JobClient(address).iterate_logs(name, follow)


def stop(name: str | None = None, *, address: str | None = None) -> list["Job"]:
    """Interrupt a job, or a study's jobs. Returns those that were running."""
    from tuner.jobs.client import JobClient

    return JobClient(address).stop_jobs(name)


def catalogue() -> dict[str, dict[str, str]]:
    """Return the shipped studies, objectives, detectors and data sets, with descriptions."""
    from tuner.workflows.catalog import build_catalog

    return build_catalog()


def _finish_command(progresses: Sequence[Progress], watcher: Watcher) -> "DataFrame":
    from tuner.reports.dataframe import create_progress_dataframe

    for progress in progresses:
        watcher.on_finish(progress)
    return create_progress_dataframe(progresses)


def _to_paths(paths: StrPath | Sequence[StrPath]) -> list[Path]:
    if isinstance(paths, str | Path):
        paths = [paths]
    return [Path(path).expanduser() for path in paths]


def _create_submitter(
    address: str | None, store: str | None, watcher: Watcher | None
) -> "Submitter":
    from tuner.jobs.submission import Submitter

    watcher = watcher or Watcher()
    return Submitter(address, store, watcher.on_message)
