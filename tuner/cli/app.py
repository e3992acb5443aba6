"""The Typer application, with the subcommands in the order of `--help`."""

import os

import typer

from tuner.cli import job_commands, result_commands, study_commands, training_commands
from tuner.cli.options import StoreOption

app = typer.Typer(
    help="Hyperparameter search for out-of-distribution detection.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list")(study_commands.list_catalog)
app.command("init")(study_commands.init_study)
app.command("check")(study_commands.check_study)
app.command("search")(training_commands.run_search)
app.command("debug")(training_commands.debug_trial)
app.command("status")(result_commands.show_status)
app.command("trials")(result_commands.list_trials)
app.command("ui")(result_commands.serve_ui)
app.command("export")(result_commands.export_winners)
app.command("train")(training_commands.train_configs)
app.command("sweep")(training_commands.run_sweep)
app.command("report")(result_commands.write_report)
app.command("score")(result_commands.score_images)
app.command("delete")(study_commands.delete_study)
app.command("submit")(job_commands.submit_job)
app.command("logs")(job_commands.show_logs)
app.command("stop")(job_commands.stop_job)


@app.callback()
def set_default_store(store: StoreOption = None) -> None:
    if store:
        os.environ["OOD_TUNER_STORE"] = str(store)


@app.command("job", hidden=True)
def run_submitted_job() -> None:
    """The entrypoint of a submitted job, on the head node."""
    from tuner.jobs.entrypoint import install_bundle

    app(install_bundle())
