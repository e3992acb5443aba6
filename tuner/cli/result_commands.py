"""`status`, `trials`, `ui`, `export`, `report` and `score`, which read tracked runs and models."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tuner.cli.options import NameArgument, OutputDirectoryOption, StoreOption
from tuner.cli.suggestions import print_next_commands
from tuner.errors import BadInput, Unfinished


def show_status(
    name: Annotated[str | None, Argument(help="A study's name [default: all]")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON")] = False,
    store: StoreOption = None,
) -> None:
    """Show progress, leaders and the time left."""
    from tuner import api
    from tuner.terminal.console import print_message, print_renderable
    from tuner.terminal.progress import render_status

    statuses = api.status(name, store=store)
    if as_json:
        documents = [status.to_json() for status in statuses]
        print(json.dumps(documents[0] if name else documents, indent=2))
        return
    for status in statuses:
        print_renderable(render_status(status))
    if not statuses:
        print_message("No studies yet. Try: ood-tuner search digits")


def list_trials(
    name: NameArgument,
    objective: Annotated[str | None, Option(help="List only this objective's trials")] = None,
    sort: Annotated[
        str | None, Option(metavar="COLUMN", help="A key of --json; -val_auroc is descending")
    ] = None,
    pareto: Annotated[bool, Option("--pareto", help="List only the Pareto front")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON")] = False,
    store: StoreOption = None,
) -> None:
    """List a search's trials, with the kept epoch and the Pareto front."""
    from tuner import api
    from tuner.terminal.trials import format_trials

    table = api.trials(name, objective=objective, sort=sort, pareto=pareto, store=store)
    values = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    rows = [dict(zip(table.columns.tolist(), row, strict=True)) for row in values]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print(format_trials(rows) if rows else "No trials.")


def serve_ui(
    port: Annotated[int, Option(help="The port, on 127.0.0.1")] = 5000, store: StoreOption = None
) -> None:
    """Serve the MLflow UI on this machine, with an access token."""
    from tuner import api

    with api.ui(port, store=store) as server:
        try:
            print("The MLflow UI is at this URL. Keep its token private. Ctrl-C stops it.")
            print(f"  {server.url}", flush=True)
            if server.wait():
                raise Unfinished(f"the MLflow server failed. See {server.log_path}.")
        finally:
            server.terminate()


def export_winners(
    name: NameArgument,
    output: OutputDirectoryOption = Path("configs"),
    trial: Annotated[
        str | None, Option(help="Export this trial instead, and train it if it has no model")
    ] = None,
    register: Annotated[
        str | None,
        Option(metavar="NAME", help="Also add each model to MLflow's registry, under this name"),
    ] = None,
    store: StoreOption = None,
) -> None:
    """Write each winner's config and model, or one trial's."""
    from tuner import api
    from tuner.terminal import Display
    from tuner.terminal.console import print_message, print_renderable
    from tuner.terminal.progress import render_status

    with Display() as display:
        config_paths = api.export(
            name, output, trial=trial, register=register, store=store, watcher=display
        )
    if trial is None:
        (status,) = api.status(name, store=store)
        print_renderable(render_status(status))
    for path in config_paths.values():
        model_directory = path.with_suffix("")
        if (model_directory / "MLmodel").exists():
            print_message(f"Wrote {path} and {model_directory}/")
        else:
            print_message(f"Wrote {path} but no model, which 'search' saves when it ends")
    configs = output if trial is None else config_paths[trial]
    print_next_commands(["train", str(configs), "--seeds", "3"], store=store)


def write_report(
    names: Annotated[list[str], Argument(help="The names of one or more studies")],
    output: OutputDirectoryOption = Path("report"),
    store: StoreOption = None,
) -> None:
    """Write tables, figures and index.html from the tracked runs."""
    from tuner import api
    from tuner.terminal import Display

    page_path = api.report(names, output, store=store, watcher=Display())
    print(f"Wrote {page_path}")


def score_images(
    model: Annotated[str, Argument(help="A run id, or a model directory from 'export'")],
    images: Annotated[
        list[Path], Argument(help="Image files, directories, or any data set that a study can name")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A CSV file [default: standard output]")
    ] = None,
    store: StoreOption = None,
) -> None:
    """Write each image's class, OOD score and verdict, as CSV."""
    from tuner import api
    from tuner.cli.score_output import check_output_path, write_scores

    if output:
        check_output_path(output)
    scores = api.score(model, images, store=store)
    write_scores(scores.rows, output, _print_to_stderr)
    for message in [*scores.unreadable, scores.summary]:
        _print_to_stderr(message)
    if scores.unreadable:
        raise BadInput(f"{len(scores.unreadable)} of {len(scores.rows)} files could not be read.")


def _print_to_stderr(message: str) -> None:
    print(message, file=sys.stderr)
