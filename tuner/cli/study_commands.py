"""`list`, `init` and `check`, which prepare a study, and `delete`, which removes one."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, confirm

from tuner.cli.options import NameArgument, OverridesOption, StoreOption, StudyArgument
from tuner.cli.suggestions import print_next_commands
from tuner.errors import BadInput, Unfinished

if TYPE_CHECKING:
    from tuner.workflows.deletion import Deletion


def list_catalog() -> None:
    """List the shipped studies, objectives, detectors and data sets."""
    from tuner import api
    from tuner.terminal.console import create_table, print_renderable

    for title, descriptions in api.catalogue().items():
        table = create_table(title, "")
        for name, description in descriptions.items():
            table.add_row(name, description)
        print_renderable(table)


def init_study(
    datasets: Annotated[
        list[str] | None,
        Argument(help="The in-distribution set, the outliers, then any unseen test sets"),
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The file to write")] = Path(
        "study.yaml"
    ),
) -> None:
    """Write a commented study file for your data."""
    from tuner import api

    path = api.init(*datasets or (), output=output)
    if datasets:
        print(f"Wrote {path}")
    else:
        print(f"Wrote {path}, for scikit-learn's digits. Edit it to name your own data.")
    print_next_commands(["check", str(path)])


def check_study(
    study: StudyArgument,
    overrides: OverridesOption = None,
    run_code: Annotated[
        bool,
        Option("--run-code", help="Execute the study's code files, to check their objectives too"),
    ] = False,
) -> None:
    """Show a study's data splits, and estimate its search's cost."""
    from tuner import api
    from tuner.terminal import Display
    from tuner.terminal.console import print_renderable
    from tuner.terminal.estimate import render_estimate

    overrides = overrides or []
    estimate = api.check(study, overrides, run_code=run_code, watcher=Display())
    print_renderable(render_estimate(estimate))
    print_next_commands(["search", study, *(f"--set={override}" for override in overrides)])


def delete_study(
    name: NameArgument,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation")] = False,
    store: StoreOption = None,
) -> None:
    """Delete a study's runs, models and checkpoints, and free its name."""
    from tuner import api

    deletion = api.delete(name, confirm=None if yes else _confirm_deletion, store=store)
    if not deletion:
        raise Unfinished("not confirmed, so nothing was deleted.")
    print(f"Deleted '{name}', with {deletion.run_count} runs.")
    if deletion.foreign_run_count:
        print(
            f"Kept {deletion.foreign_run_count} runs that ood-tuner did not create. "
            "Their experiment was renamed."
        )


def _confirm_deletion(deletion: "Deletion") -> bool:
    if not sys.stdin.isatty():
        raise BadInput("standard input is not a terminal. Give --yes to delete without a prompt.")
    return confirm(
        f"Permanently delete '{deletion.study}', with its {deletion.run_count} runs, their models "
        "and its checkpoints?"
    )
