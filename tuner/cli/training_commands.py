"""`search`, `debug`, `train` and `sweep`, which train networks."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tuner.cli.options import (
    NameArgument,
    OverridesOption,
    PointsOption,
    SeedsOption,
    StoreOption,
    StudyArgument,
    ValuesOption,
)
from tuner.cli.suggestions import print_next_commands
from tuner.errors import BadInput, Unfinished
from tuner.redaction import redact_secrets


def run_search(
    study: StudyArgument, overrides: OverridesOption = None, store: StoreOption = None
) -> None:
    """Run, resume or extend a study's search."""
    from tuner import api
    from tuner.terminal import Display
    from tuner.terminal.console import print_renderable
    from tuner.terminal.progress import render_progress
    from tuner.terminal.results import render_test_results

    with Display() as display:
        api.search(study, overrides or (), store=store, watcher=display)
    (progress,) = display.finished
    print_renderable(render_progress(progress))
    if not progress.winners:
        raise Unfinished("no objective has a winner.")
    print_renderable(render_test_results(list(progress.winners.values())))
    print_next_commands(
        ["export", progress.study, "-o", "configs"],
        ["report", progress.study, "-o", "report"],
        ["ui"],
        store=store,
    )


def debug_trial(
    study: StudyArgument,
    target: Annotated[str, Argument(help="An objective, or a trial such as contreg-003")],
    overrides: OverridesOption = None,
    epochs: Annotated[int | None, Option(help="Stop after this many epochs")] = None,
    use_pdb: Annotated[bool, Option("--pdb", help="Open pdb where an exception is raised")] = False,
    store: StoreOption = None,
) -> None:
    """Train one trial in this process, where breakpoints work. Nothing is stored."""
    import pdb
    import traceback

    from tuner import api
    from tuner.terminal import Display

    try:
        api.debug(study, target, overrides or (), epochs=epochs, store=store, watcher=Display())
    except (BadInput, Unfinished, BrokenPipeError):
        raise
    except Exception as error:
        print(redact_secrets(traceback.format_exc()), end="", file=sys.stderr)
        if use_pdb:
            pdb.post_mortem(error.__traceback__)
        raise Unfinished(f"{target} raised {type(error).__name__}.") from None


def train_configs(
    configs: Annotated[list[Path], Argument(help="Exported configs, or their directory")],
    seeds: SeedsOption = 3,
    overrides: OverridesOption = None,
    store: StoreOption = None,
) -> None:
    """Train exported configs with new seeds, and test them.

    --set seed=N starts the seeds at N. Data that has changed since the search is refused, unless
    --set data.KEY=VALUE names it.
    """
    from tuner import api
    from tuner.terminal import Display
    from tuner.terminal.console import print_message, print_renderable
    from tuner.terminal.formatting import format_run_result
    from tuner.terminal.results import render_test_results

    with Display() as display:
        api.train(configs, seeds, overrides or (), store=store, watcher=display)
    runs = [run for progress in display.finished for run in progress.runs]
    print_renderable(render_test_results(runs))
    for run in runs:
        print_message(f"{run.run_id}  {format_run_result(run)}")
    if not any(run.test_metrics for run in runs):
        raise Unfinished("every run diverged. Lower the learning rate with --set training.lr=…")
    study_names = dict.fromkeys(run.study for run in runs)
    print_next_commands(["report", *study_names, "-o", "report"], store=store)


def run_sweep(
    name: NameArgument,
    objective: Annotated[str, Argument(help="An objective of the study that has a winner")],
    parameter: Annotated[str, Argument(help="The parameter to vary")],
    points: PointsOption = 7,
    values: ValuesOption = None,
    seeds: SeedsOption = 3,
    store: StoreOption = None,
) -> None:
    """Vary one parameter, with the others at the winner's values."""
    from tuner import api
    from tuner.terminal import Display
    from tuner.terminal.console import print_renderable
    from tuner.terminal.results import render_sweep_results

    with Display() as display:
        api.sweep(
            name,
            objective,
            parameter,
            points=points,
            seeds=seeds,
            values=values or (),
            store=store,
            watcher=display,
        )
    (progress,) = display.finished
    print_renderable(render_sweep_results(progress.runs))
    print_next_commands(["report", name, "-o", "report"], store=store)
